"""Random numbers, from the same streams as the Rust SDK's."""

from __future__ import annotations

import operator

from gradhook_sdk._arguments import Sizes, text, unsigned
from gradhook_sdk._dtype import DType
from gradhook_sdk._host import context, ops
from gradhook_sdk._tensor import Tensor, zeros

_FNV_OFFSET = 0xCBF29CE484222325
_FNV_PRIME = 0x100000001B3
_MASK = 2**64 - 1
_UNIFORM, _NORMAL, _INTEGERS, _DITHER, _SIGNS = range(5)


class Key:
    """Names a stream of random numbers, often by a parameter's name and a seed.

    The numbers depend only on the job's seed, the step and the key, and with `per_rank` on the
    rank. Using a key twice in one step gives the same numbers twice.
    """

    def __init__(self, name: str, *numbers: int, per_rank: bool = False) -> None:
        data = text(name, "a key's name").encode()
        for number in numbers:
            data += (operator.index(number) & _MASK).to_bytes(8, "little")
        self.hash, self.per_rank = _FNV_OFFSET, bool(per_rank)
        for byte in data:
            self.hash = (self.hash ^ byte) * _FNV_PRIME & _MASK

    def below(self, bound: int) -> int:
        """An int for the hook's own use. It costs no read, but prevents a replay."""
        bits: int = context.random_bits(self.hash, self.per_rank)
        return bits * unsigned(bound, "the bound") >> 64


def rand(*shape: Sizes, key: Key, dtype: DType = DType.float32) -> Tensor:
    """Uniform numbers from 0 up to 1."""
    return fill(zeros(*shape, dtype=dtype), _UNIFORM, 0, 1, key)


def randn(*shape: Sizes, key: Key, dtype: DType = DType.float32) -> Tensor:
    """Standard normal numbers."""
    return fill(zeros(*shape, dtype=dtype), _NORMAL, 0, 1, key)


def randint(low: int, high: int, shape: Sizes, *, key: Key, dtype: DType = DType.int64) -> Tensor:
    """Whole numbers from `low` up to `high`, drawn with replacement."""
    return fill(zeros(shape, dtype=dtype), _INTEGERS, low, high, key)


def dither(*shape: Sizes, key: Key, position: int = 0) -> Tensor:
    """Cheap uniform numbers from 0 up to 1, for rounding by chance: `(x + noise).floor()`.

    If only one op uses them, they are made inside its pass.
    """
    return fill(zeros(*shape), _DITHER, position, 0, key)


def signs(*shape: Sizes, key: Key, position: int = 0) -> Tensor:
    """-1 or 1 for each element, with equal chance.

    They take no memory if only one op uses them. So to undo them, ask for them again.
    """
    return fill(zeros(*shape), _SIGNS, position, 0, key)


def fill(target: Tensor, distribution: int, a: float, b: float, key: Key) -> Tensor:
    if not isinstance(key, Key):
        raise TypeError(f"key must be a gradhook_sdk.Key, such as Key(g.name), and is {key!r}")
    ops.random(target.handle, distribution, float(a), float(b), key.hash, key.per_rank)
    return target
