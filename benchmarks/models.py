"""The real sizes at which the GPU bundle trains and times transformers."""

from gradhook._quality._models import Config

CONFIGS = {
    "gpt2": Config(
        family="gpt2", vocabulary=50257, layers=12, width=768, heads=12, batch=8, tokens=1024
    ),
    "llama": Config(
        family="llama",
        vocabulary=32000,
        layers=22,
        width=2048,
        heads=32,
        batch=4,
        tokens=2048,
        expansion=2.75,
        queries_per_key=8,
    ),
}
