"""Exchanges among a group's ranks outside of a hook's steps, over Gloo whatever the backend."""

import ctypes
import hashlib
import json
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gradhook import _errors, _link
from gradhook._errors import Error, UsageError, attempt


class Peers:
    """Every rank of the group makes each call. Without a group, this process is alone."""

    def __init__(self, group: Any) -> None:
        self._link: _link.Link | None = None
        if group is not None and group.size() > 1:
            self._link = _link.connect(group, _link.Timeout(group, None))
            weakref.finalize(self, _close, self._link, os.getpid())

    def close(self) -> None:
        """A peer that is still waiting then gets an error."""
        if self._link is not None:
            self._link.disconnect()

    def gather(self, work: Callable[[], object]) -> list[Any]:
        """Each rank's result, by way of JSON. If `work` fails on any rank, all raise its error."""
        own = attempt(work)
        if isinstance(own, Exception):
            kind = type(own) if isinstance(own, Error) else UsageError
            report: dict[str, object] = {"error": [kind.__name__, str(own)]}
        else:
            report = {"result": own}
        reports = [json.loads(text) for text in self._all_gather(json.dumps(report).encode())]
        for rank, report_of_rank in enumerate(reports):
            if "error" in report_of_rank:
                name, message = report_of_rank["error"]
                where = "" if all(each == report for each in reports) else f"on rank {rank}: "
                cause = own if isinstance(own, Exception) and not isinstance(own, Error) else None
                raise getattr(_errors, name, Error)(where + message) from cause
        return [each["result"] for each in reports]

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrites it with that of the group's first rank."""
        if self._link is not None:
            staged = copy_to_cpu(tensor)
            self._link.broadcast(_memory(staged), 0)
            if self._link.rank != 0:
                tensor.copy_(staged)

    def average(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place. It is contiguous float32, in main memory."""
        if self._link is not None:
            try:
                self._link.all_reduce(_memory(tensor.div_(self._link.world_size)), "f32", False)
            finally:
                _link.keep_for_abandoned([self._link], tensor)
        return tensor

    def _all_gather(self, own: bytes) -> list[bytes]:
        if self._link is None:
            return [own]
        length, lengths = ctypes.c_int64(len(own)), (ctypes.c_int64 * self._link.world_size)()
        self._link.all_gather(_memory(length), _memory(lengths))
        padded = ctypes.create_string_buffer(own, max(lengths))
        parts = (type(padded) * self._link.world_size)()
        self._link.all_gather(_memory(padded), _memory(parts))
        return [part.value for part in parts]


def copy_to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """A plain, contiguous one."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def digest(tensor: torch.Tensor) -> str:
    staged = copy_to_cpu(tensor)
    contents = (ctypes.c_char * staged.nbytes).from_address(staged.data_ptr())
    return hashlib.sha256(contents).hexdigest()[:32]


def _close(link: _link.Link, process: int) -> None:
    # A forked child has none of the threads that freeing the link would wait for.
    link.disconnect() if os.getpid() == process else _link.leak(link)


def _memory(holder: Any) -> _link.Memory:
    if isinstance(holder, torch.Tensor):
        return holder.data_ptr(), holder.nbytes
    return ctypes.addressof(holder), ctypes.sizeof(holder)
