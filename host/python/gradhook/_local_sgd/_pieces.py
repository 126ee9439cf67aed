"""Cuts a model into slices of about equal bytes. A fragment is one or more slices in a row."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from gradhook._local_sgd._replica import is_buffer

Shapes = Mapping[str, tuple[int, ...]]

# Hooks round matrices to about 4 bits, and send vectors as they are.
_VECTOR_COST = 8
# A cut may miss its place by about this share of a slice, to leave no sliver or odd size.
_SLACK = 1 / 8
_LARGEST_TILE = 128


class Piece(NamedTuple):
    """One of the hook's parameters: a tensor, or a range of its longest axis."""

    name: str
    tensor: str
    shape: tuple[int, ...]
    slice: int = 0
    axis: int = 0
    start: int = 0

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        if self.name == self.tensor:
            return whole
        return whole.narrow(self.axis, self.start, self.shape[self.axis])


def cut(shapes: Shapes, slices: int, copies: Sequence[Collection[str]] = ()) -> list[Piece]:
    """Each set of `copies` is cut apart from the rest, so that all ranks that hold it cut it alike.

    Vectors and buffers come last, so that only one fragment needs a message for them.
    """
    if slices == 1:
        return [Piece(name, name, shape) for name, shape in shapes.items()]
    kinds: dict[tuple[bool, ...], dict[str, tuple[int, ...]]] = {}
    for name in sorted(shapes, key=lambda name: (is_buffer(name), len(shapes[name]) < 2)):
        kinds.setdefault(tuple(name in each for each in copies), {})[name] = shapes[name]
    return [piece for _, kind in sorted(kinds.items()) for piece in _cut_evenly(kind, slices)]


def _cut_evenly(shapes: Shapes, slices: int) -> Iterator[Piece]:
    costs = {
        name: math.prod(shape) * (_VECTOR_COST if len(shape) < 2 or is_buffer(name) else 1)
        for name, shape in shapes.items()
    }
    size, before = max(sum(costs.values()), 1) / slices, 0
    for name, shape in shapes.items():
        # Both count slices.
        begin, length = before / size, costs[name] / size
        before += costs[name]
        if is_buffer(name) or not length or not shape:
            yield Piece(name, name, shape, slices - 1)
            continue
        # Along the longest axis, pieces stay near square, which suits tiles and low rank.
        axis = max(range(len(shape)), key=shape.__getitem__)
        rows = shape[axis]
        for start, end in itertools.pairwise([0, *_cuts(begin, length, rows), rows]):
            middle = begin + length * (start + end) / (2 * rows)
            label = name if end - start == rows else f"{name}[{':, ' * axis}{start}:{end}]"
            part = (*shape[:axis], end - start, *shape[axis + 1 :])
            yield Piece(label, name, part, min(int(middle), slices - 1), axis, start)


def _cuts(begin: float, length: float, rows: int) -> list[int]:
    """The rows at which slices end inside a tensor."""
    rows_per_slice = rows / length
    multiple = min(2 ** int(math.log2(max(rows_per_slice * _SLACK, 1))), _LARGEST_TILE)
    inside = range(math.ceil(begin + _SLACK), math.floor(begin + length - _SLACK) + 1)
    places = {round((end - begin) * rows_per_slice / multiple) * multiple for end in inside}
    return sorted(row for row in places if 0 < row < rows)
