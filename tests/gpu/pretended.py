"""Lets one process be rank 0 of several, so that a hook runs the kernels that it would there.

Collectives are local copies of the real sizes. The results are finite, and mean nothing.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from gradhook._comm import _groups, _link

# A peer's part differs from this rank's in a pattern of this many bytes.
PATTERN_BYTES = 256


@contextlib.contextmanager
def ranks(count: int) -> Iterator[None]:
    """For the hooks that are made and used inside it."""
    if count == 1:
        yield
        return
    with (
        mock.patch.object(_groups, "rank_info", lambda _: _groups.RankInfo(0, count)),
        mock.patch.object(_link, "connect", lambda *_: Link(count)),
        mock.patch.multiple(
            dist,
            all_reduce=lambda data, *_, **__: data.mul_(count),
            all_to_all_single=lambda receive, send, **_: receive.copy_(send),
            all_gather_into_tensor=lambda receive, send, **_: gather(receive, send, count),
        ),
    ):
        yield


def gather(receive: torch.Tensor, send: torch.Tensor, count: int) -> None:
    """Each peer sends this rank's bytes, with some low bits cleared.

    Plain copies would repeat the columns of a low-rank factor, which then takes the slow way to
    orthonormal. Clearing bits keeps flags lowered and floats finite, wherever they lie.
    """
    parts, whole = receive.view(count, len(send)), len(send) - len(send) % PATTERN_BYTES
    # A part that is not aligned to 8 bytes takes a slower kernel.
    is_wide = (len(send) | send.storage_offset() | receive.storage_offset()) % 8 == 0
    dtype = torch.int64 if is_wide else torch.uint8
    if whole > 0:
        own = send[:whole].view(-1, PATTERN_BYTES).view(dtype)
        target = parts[:, :whole].view(count, -1, PATTERN_BYTES).view(dtype)
        torch.bitwise_and(own, masks(count, send.device).view(dtype), out=target)
    if whole < len(send):
        parts[:, whole:] = send[whole:]


@functools.cache
def masks(count: int, device: torch.device) -> torch.Tensor:
    """Only the low 3 bits of even bytes vary, which spares every float's exponent."""
    generator = torch.Generator().manual_seed(0)
    found = torch.randint(248, 256, (count, 1, PATTERN_BYTES), generator=generator).byte()
    found[0] = found[:, :, 1::2] = 255
    return found.to(device)


class Link:
    """For main memory. Every peer sends what this rank does, so all agree with it."""

    def __init__(self, count: int) -> None:
        self.rank, self.world_size = 0, count
        self.family: list[Any] = []

    def split(self, ranks: list[int]) -> "Link":
        return Link(len(ranks))

    def all_reduce(self, *_: object) -> None:
        """Leaves it, as if the peers had sent zeros."""

    def all_gather(self, send: _link.Memory, receive: _link.Memory) -> None:
        for rank in range(self.world_size):
            ctypes.memmove(receive[0] + rank * send[1], *send)

    def all_to_all(self, send: _link.Memory, receive: _link.Memory) -> None:
        ctypes.memmove(receive[0], *send)
