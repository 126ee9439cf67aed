"""The sizes at which a transformer is trained to predict bytes, or fine-tuned."""

from dataclasses import dataclass

from gradhook._quality._models import Config

BYTE_VALUES = 256


@dataclass(frozen=True, kw_only=True)
class Size(Config):
    family: str = "plain"
    vocabulary: int = BYTE_VALUES
    lr: float
    held_out_batches: int
    steps: int = 1000
    pretrained: str = ""
    """A model on the Hugging Face hub, which brings its own shapes and tokens."""


SIZES = {
    "tiny": Size(layers=1, width=64, heads=2, batch=4, tokens=16, lr=1e-2, held_out_batches=8),
    "small": Size(layers=2, width=128, heads=4, batch=8, tokens=64, lr=4e-3, held_out_batches=256),
    "wide": Size(layers=2, width=256, heads=4, batch=8, tokens=64, lr=2e-3, held_out_batches=128),
    "larger": Size(
        layers=6, width=384, heads=6, batch=16, tokens=256, lr=1.5e-3, held_out_batches=64
    ),
    "distilgpt2": Size(
        pretrained="distilbert/distilgpt2",
        layers=6,
        width=768,
        heads=12,
        batch=2,
        tokens=32,
        lr=5e-5,
        held_out_batches=32,
        steps=60,
    ),
}
# The others need a download, which a network namespace doesn't allow.
FROM_SCRATCH = [name for name, size in SIZES.items() if not size.pretrained]
