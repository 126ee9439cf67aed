"""Every rank must call the same collectives in the same order. The host packs them together."""

from typing import Literal

from gradhook_sdk._arguments import unsigned
from gradhook_sdk._context import world_size
from gradhook_sdk._dtype import DType
from gradhook_sdk._host import collectives
from gradhook_sdk._tensor import Expr, Tensor, stored, written, zeros, zeros_like

_OPERATORS = {"sum": 0, "max": 1}


def all_reduce(tensor: Tensor, op: Literal["sum", "max"] = "sum") -> Tensor:
    """Replaces `tensor` with its sum or maximum over ranks, and returns it."""
    if op not in _OPERATORS:
        raise ValueError(f'op must be "sum" or "max", and is {op!r}')
    collectives.all_reduce(written(tensor, "all_reduce's target").handle, _OPERATORS[op])
    return tensor


def mean_over_ranks(
    source: Expr, *, dtype: DType = DType.float32, out: Tensor | None = None
) -> Tensor:
    """The mean of `source` over ranks. It travels in `dtype`, or in that of `out`, its target."""
    share = source / world_size()
    return all_reduce(share.to(dtype) if out is None else written(out, "out").copy_(share))


def all_gather(source: Expr) -> Tensor:
    """Every rank's copy of `source`, along a new first dim."""
    own = stored(source)
    gathered = zeros((world_size(), *own.shape), dtype=own.dtype)
    collectives.all_gather(gathered.handle, own.handle)
    return gathered


def all_to_all(source: Expr) -> Tensor:
    """Sends entry r of the first dim to rank r. Entry r of the result came from rank r."""
    own = stored(source)
    received = zeros_like(own)
    collectives.all_to_all(received.handle, own.handle)
    return received


def broadcast(tensor: Tensor, src: int) -> Tensor:
    """Replaces `tensor` with the copy on rank `src`, and returns it."""
    collectives.broadcast(written(tensor, "broadcast's target").handle, unsigned(src, "src", 32))
    return tensor
