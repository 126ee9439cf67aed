"""Exchanges among a group's ranks outside of a hook's steps, over Gloo whatever the backend."""

import ctypes
import io
import json
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradhook import _native
from gradhook._comm import _link
from gradhook._comm._groups import Timeout
from gradhook._common._tensors import copy_to_cpu
from gradhook._errors import Error, T, attempt, or_raise


class Peers:
    """Every rank of the group makes each call. Without a group, this process is alone."""

    def __init__(self, group: Any, timeout: Timeout | None = None) -> None:
        """In place of a group it takes a link, which it closes with its family when it is freed."""
        if group is not None and not isinstance(group, _link.Link):
            group = _link.connect(group, timeout or Timeout(group)) if group.size() > 1 else None
        self._link: _link.Link | None = group
        self._threads: list[threading.Thread] = []
        self.rank = 0 if self._link is None else self._link.rank
        if self._link is not None:
            weakref.finalize(self, _close, self._link, self._threads, os.getpid())

    def __enter__(self) -> "Peers":
        return self

    def __exit__(self, *_: object) -> None:
        """A peer that is still waiting then gets an error."""
        if self._link is not None:
            self._link.disconnect()

    def twin(self) -> "Peers":
        """The same ranks, for exchanges that run beside these. The two fail together."""
        return Peers(self._link and self._link.split([*range(self._link.world_size)]))

    def abort(self) -> None:
        """Makes every exchange fail at once, on all ranks."""
        if self._link is not None:
            self._link.start_abort()
            for thread in self._threads:
                thread.join()

    def gather(self, work: Callable[[], object]) -> list[Any]:
        """Each rank's result, by way of JSON. If `work` fails on any rank, all raise its error."""
        own = attempt(lambda: json.dumps(work()))
        try:
            return [json.loads(text) for text in _native.share(self._link, own)]
        except Error as error:
            raise error from (None if isinstance(own, str | Error) else own)

    def agree(self, work: Callable[[], T]) -> T:
        """This rank's result, unless `work` fails on any."""
        results: list[T] = []
        self.gather(lambda: results.append(work()))
        return results[0]

    def gather_to_first(self, work: Callable[[], torch.Tensor]) -> Sequence[torch.Tensor]:
        """For results that are too large for all ranks to get: bytes, which only rank 0 gets."""
        own = self.agree(work)
        return [own] if self._link is None else self._link.gather(own, self.gather(own.numel))

    def start_gather(self, numbers: Sequence[float]) -> Callable[[], list[list[float]]]:
        """Exchanges them in the background, and returns what waits for each rank's.

        Make no other call before that wait.
        """
        if (link := self._link) is None:
            return lambda: [list(numbers)]
        outcome: list[list[list[float]] | Exception] = []
        thread = threading.Thread(
            target=lambda: outcome.append(attempt(lambda: _gather_numbers(link, numbers))),
            name="gradhook-gather",
            daemon=True,
        )
        self._threads[:] = [thread]
        thread.start()

        def wait() -> list[list[float]]:
            thread.join()
            return or_raise(outcome[0])

        return wait

    def broadcast(self, tensor: torch.Tensor, root: int = 0) -> None:
        """Overwrites it with that of the group's rank `root`."""
        if self._link is not None:
            staged = copy_to_cpu(tensor)
            self._link.broadcast(_memory(staged), root)
            if self._link.rank != root:
                tensor.copy_(staged)

    def send(self, own: torch.Tensor | None, root: int, to: Sequence[int]) -> io.BytesIO | None:
        """Gives some ranks the root's bytes. No timeout limits how many there are."""
        size, file = self.gather(lambda: None if own is None else len(own))[root], None
        if self.rank in to:
            file = io.BytesIO(bytes(size))
            own = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        if self._link is not None:
            self._link.send(torch.empty(0, device="cpu") if own is None else own, size, root, to)
        return file

    def average(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place. It is contiguous float32, in main memory."""
        return tensor if self._link is None else self.sum(tensor.div_(self._link.world_size))

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place, like `average`."""
        if self._link is not None:
            try:
                self._link.all_reduce(_memory(tensor), "f32", False)
            finally:
                _link.keep_for_abandoned([self._link], tensor)
        return tensor


def _gather_numbers(link: _link.Link, numbers: Sequence[float]) -> list[list[float]]:
    """An all-to-all takes one message's time, where Gloo's all-gather goes round a ring."""
    row = ctypes.c_double * len(numbers)
    table = row * link.world_size
    sent, received = table(*[row(*numbers)] * link.world_size), table()
    link.all_to_all(_memory(sent), _memory(received))
    return [list(row) for row in received]


def _close(link: _link.Link, threads: list[threading.Thread], process: int) -> None:
    if os.getpid() != process:
        # A forked child has none of the threads that freeing the link would wait for.
        return _link.leak(link)
    link.interrupt()
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join()
    link.disconnect()


def _memory(holder: Any) -> _link.Memory:
    if isinstance(holder, torch.Tensor):
        return holder.data_ptr(), holder.nbytes
    return ctypes.addressof(holder), ctypes.sizeof(holder)
