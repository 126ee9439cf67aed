"""Checks arguments before the bindings see them, since those trap on a wrong type."""

import operator
from collections.abc import Sequence
from typing import Any

Shape = tuple[int, ...]
Sizes = int | Sequence[int]
"""As in PyTorch, sizes come one by one or as one sequence."""


def unsigned(value: Any, what: str, bits: int = 64) -> int:
    try:
        whole = operator.index(value)
    except TypeError:
        raise TypeError(f"{what} must be an int, and is {value!r}") from None
    if not 0 <= whole < 1 << bits:
        raise ValueError(f"{what} must be from 0 to 2**{bits} - 1, and is {whole}")
    return whole


def text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be a str, and is {value!r}")
    return value.encode(errors="backslashreplace").decode()


def spread(sizes: Sequence[Any]) -> list[Any]:
    return list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], Sequence) else sizes)


def shape(sizes: Sequence[Any]) -> list[int]:
    return [unsigned(size, "a size") for size in spread(sizes)]


def axis(dim: int, count: int) -> int:
    if not -count <= operator.index(dim) < count:
        raise IndexError(f"there is no dim {dim} among {count}")
    return dim % count
