"""Selection and bit packing. Each works on every row, along the last dim."""

from typing import NamedTuple

from gradhook_sdk._arguments import unsigned
from gradhook_sdk._dtype import DType
from gradhook_sdk._host import ops
from gradhook_sdk._tensor import Expr, Operand, Tensor, terms, written, zeros


class Largest(NamedTuple):
    values: Tensor
    indices: Tensor


class Selection(NamedTuple):
    indices: Tensor
    """The first that fit, in order, padded with -1."""
    counts: Tensor
    """How many each row has, whether they fit or not."""


def top_k(source: Expr, k: int) -> Largest:
    """The `k` elements of largest magnitude, in index order. Ties go to the lower index."""
    values, indices = _rows(source, k, DType.float32), _rows(source, k, _index_dtype(source))
    ops.top_k(values.handle, indices.handle, terms(source))
    return Largest(values, indices)


def select_above(source: Expr, threshold: Operand, capacity: int) -> Selection:
    """Finds the non-zero elements whose magnitude is at least `threshold`."""
    indices, counts = _rows(source, capacity, _index_dtype(source)), _rows(source, 1, DType.int64)
    ops.compact(indices.handle, counts.handle, terms(source), terms(threshold))
    return Selection(indices, counts)


def pack(source: Expr, bits: int) -> Tensor:
    """Packs unsigned fields of 1 to 16 `bits` into uint8, lowest bit first. Values saturate."""
    bits = unsigned(bits, "bits", 32)
    packed = _rows(source, (_length(source) * min(bits, 16) + 7) // 8, DType.uint8)
    ops.pack(packed.handle, terms(source), bits)
    return packed


def unpack(packed: Tensor, bits: int, count: int, *, dtype: DType = DType.float32) -> Tensor:
    """The `count` fields that `pack` wrote to each row."""
    fields = _rows(written(packed, "what is unpacked"), count, dtype)
    ops.unpack(fields.handle, packed.handle, unsigned(bits, "bits", 32))
    return fields


def _length(source: Expr) -> int:
    return source.shape[-1] if source.shape else 0


def _rows(like: Expr, length: int, dtype: DType) -> Tensor:
    return zeros((*like.shape[:-1], length), dtype=dtype)


def _index_dtype(source: Expr) -> DType:
    return DType.int32 if _length(source) < 2**31 else DType.int64
