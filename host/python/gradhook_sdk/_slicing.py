"""Basic indexing, as in PyTorch: ints, slices, None and `...`."""

import operator
from types import EllipsisType
from typing import Any

from gradhook_sdk._arguments import Shape
from gradhook_sdk._host import tensors

Index = int | slice | EllipsisType | None


def view(handle: int, shape: Shape, key: tuple[Any, ...]) -> tuple[int, Shape]:
    """The handle and the shape of `tensor[key]`."""
    used = sum(part is not None and part is not ... for part in key)
    ellipses = sum(part is ... for part in key)
    if used > len(shape):
        raise IndexError(f"{used} indices are too many for the shape {list(shape)}")
    if ellipses > 1:
        raise IndexError("an index can have only one `...`")

    axis, result, changes_axes = 0, list[int](), False
    for part in key if ellipses else (*key, ...):
        if part is None:
            result.append(1)
            changes_axes = True
        elif part is ...:
            result += shape[axis : axis + len(shape) - used]
            axis += len(shape) - used
        else:
            start, count, step = _positions(part, shape[axis], axis)
            if count != shape[axis]:
                handle = tensors.slice(handle, axis, start, count, step)
            if isinstance(part, slice):
                result.append(count)
            else:
                changes_axes = True
            axis += 1
    return tensors.reshape(handle, result) if changes_axes else handle, tuple(result)


def _positions(part: Any, size: int, axis: int) -> tuple[int, int, int]:
    if isinstance(part, slice):
        start, stop, step = part.indices(size)
        if step < 0:
            raise ValueError(f"a slice's step must be above 0, and is {step}")
        step = min(step, max(size, 1))
        return start, max(0, -((start - stop) // step)), step
    if isinstance(part, bool) or not hasattr(part, "__index__"):
        raise TypeError(
            f"can't index with {part!r}; use ints, slices, None and `...`, gather and scatter_ "
            "for positions, or gradhook_sdk.where for a mask"
        )
    if not -size <= (position := operator.index(part)) < size:
        raise IndexError(f"the index {position} is out of range for dim {axis}, of size {size}")
    return position % size, 1, 1
