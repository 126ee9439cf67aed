"""The text to learn: the Python source of the PyTorch that is installed."""

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from gradhook._quality import _pretrained
from gradhook._quality._sizes import Size

HELD_OUT_EVERY = 20
# Tokenizing all of the text would take minutes, so fine-tuning takes pieces from all over it.
PIECES, PIECE_BYTES = 200, 2000


class Text(NamedTuple):
    training: torch.Tensor
    held_out: torch.Tensor


@functools.cache
def read() -> Text:
    training, held_out = bytearray(), bytearray()
    for number, path in enumerate(sorted(Path(torch.__file__).parent.rglob("*.py"))):
        (training if number % HELD_OUT_EVERY else held_out).extend(path.read_bytes())
    return Text(*(torch.frombuffer(part, dtype=torch.uint8) for part in (training, held_out)))


@functools.cache
def of(size: Size) -> Text:
    if not size.pretrained:
        return read()
    pieces = (part.unfold(0, PIECE_BYTES, len(part) // PIECES).numpy().tobytes() for part in read())
    return Text(*(_pretrained.tokenize(size.pretrained, each) for each in pieces))


def batches(
    text: torch.Tensor, size: Size, seed: int, rank: int, ranks: int
) -> Iterator[torch.Tensor]:
    """This rank's share of sequences that start at random places."""
    generator, offsets = torch.Generator().manual_seed(seed), torch.arange(size.tokens + 1)
    while True:
        starts = torch.randint(len(text) - size.tokens, (ranks, size.batch, 1), generator=generator)
        yield text[starts[rank] + offsets].long()
