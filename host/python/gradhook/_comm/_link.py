"""The `torch` transport: the host's collectives, on Gloo groups that nothing else uses.

DDP and SyncBatchNorm call collectives on the model's group while a bucket is under way, in no
fixed order with ours.
"""

import contextlib
import ctypes
import datetime
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradhook._comm._groups import Timeout
from gradhook._comm._meeting import fresh_store, meet
from gradhook._common._specs import DTYPES
from gradhook._common._tensors import bytes_at
from gradhook._errors import TransportError
from gradhook._torch_compat import set_timeout

Memory = tuple[int, int]
"""An address, and a size in bytes."""

# How soon a wait notices Ctrl-C, or that the process is ending.
_POLL = datetime.timedelta(milliseconds=100)
_AT_ONCE = datetime.timedelta(milliseconds=1)
# A collective ends soon after its sockets have closed.
_CLOSING_SECONDS = 2.0
# Each part of a long transfer has the whole timeout.
_PART_BYTES = 1 << 23
# Gloo can't be told to let go of memory. So it gets a copy of all that the host might free after
# an interruption, and works in place only on large float sums and broadcasts, whose memory is then kept.
_IN_PLACE_BYTES = 1 << 16
# Slicing a tensor and `ctypes.memmove` both let go of the GIL, and getting it back from a busy
# thread can take milliseconds. So slices are kept, and a copy of up to this size holds the GIL.
_QUICK_COPY_BYTES = 1 << 18
# More than a step has sizes of message, yet a bound for a hook whose sizes keep changing.
_KEPT_SLICES = 256

_memmove_with_gil = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)


def leak(*objects: object) -> None:
    """Keeps them past the interpreter's end, when even a global would be freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(objects))


# Collectives that were given up, and what must live until they have ended.
_abandoned: list[tuple[list[Any], object]] = []
leak(_abandoned)


def keep_for_abandoned(links: Sequence["Link"], *objects: object) -> None:
    """Keeps them for as long as Gloo may use the memory of a collective that was given up."""
    if works := [link.abandoned for link in links if link.abandoned is not None]:
        _abandoned.append((works, objects))


def _free_abandoned() -> None:
    for at in reversed(range(len(_abandoned))):
        if all(work.is_completed() for work in _abandoned[at][0]):
            del _abandoned[at]


def connect(group: Any, timeout: Timeout) -> "Link":
    """Only the group's ranks take part."""
    _free_abandoned()
    store, rank = fresh_store(group, timeout), group.rank()
    return Link(store, rank, group.size(), timeout)


class _Staging:
    """Bytes of our own for Gloo to work on, which only ever grow."""

    def __init__(self) -> None:
        self._all = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._slices: dict[int, torch.Tensor] = {}

    def first(self, size: int) -> torch.Tensor:
        if size not in self._slices:
            with torch.inference_mode(False):
                if len(self._all) < size:
                    self._all = torch.empty(size, dtype=torch.uint8, device="cpu")
                    self._slices.clear()
                elif len(self._slices) >= _KEPT_SLICES:
                    self._slices.clear()
                self._slices[size] = self._all[:size]
        return self._slices[size]


class Link:
    """Collectives that one thread calls at a time."""

    def __init__(
        self, store: Any, rank: int, size: int, timeout: Timeout, whole: "Link | None" = None
    ) -> None:
        self.rank, self.world_size = rank, size
        self.family: list[Link] = whole.family if whole else []
        """The first link, and all that were split off it. They fail together."""
        self.abandoned: Any = None
        """A collective that was given up, whose memory Gloo may still be using."""
        self.abandoned_on: Callable[[], Any] = lambda: None
        self._store, self._timeout, self._limit = store, timeout, timeout.now()
        arguments = dist.PrefixStore("gloo", store), rank, size, self._limit
        in_job = self.family[0].rank if whole else rank
        self._gloo: Any = meet(lambda: dist.ProcessGroupGloo(*arguments), in_job, self._limit)
        self.closing: threading.Event = whole.closing if whole else threading.Event()
        self.family.append(self)
        self._sent, self._received = _Staging(), _Staging()
        # Gloo's thread must not be the last to hold a tensor: freeing one takes the GIL, which
        # aborts the process while the interpreter is ending.
        self._latest_work: object = None
        self._latest_arguments: object = None

    def split(self, ranks: list[int]) -> "Link":
        store = dist.PrefixStore(f"{len(self.family)} from {ranks[0]}", self._store)
        return Link(store, ranks.index(self.rank), len(ranks), self._timeout, self)

    def all_reduce(self, data: Memory, dtype_name: str, is_max: bool) -> None:
        size, dtype = data[1], DTYPES[dtype_name]
        options = dist.AllreduceOptions()
        options.reduceOp = dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM
        if dtype.is_floating_point and size >= _IN_PLACE_BYTES:
            self._run("allreduce", [_borrow(data, dtype)], options)
        elif size > 0:
            staged = self._copy_in(data)
            self._run("allreduce", [staged.view(dtype)], options)
            _copy_out(staged, data)

    def all_gather(self, send: Memory, receive: Memory) -> None:
        if send[1] > 0:
            parts = self._received.first(receive[1])
            self._run("allgather", [list(parts.chunk(self.world_size))], [self._copy_in(send)])
            _copy_out(parts, receive)

    def all_to_all(self, send: Memory, receive: Memory) -> None:
        if send[1] > 0:
            parts = self._received.first(receive[1])
            self._run("alltoall_base", parts, self._copy_in(send), [], [])
            _copy_out(parts, receive)

    def broadcast(self, data: Memory, root: int) -> None:
        options = dist.BroadcastOptions()
        options.rootRank = root
        if data[1] >= _IN_PLACE_BYTES:
            self._run("broadcast", [_borrow(data, torch.uint8)], options)
        elif data[1] > 0:
            staged = self._copy_in(data)
            self._run("broadcast", [staged], options)
            _copy_out(staged, data)

    def gather(self, own: torch.Tensor, sizes: list[int]) -> tuple[torch.Tensor, ...]:
        """Gives rank 0 every rank's bytes, of which there are `sizes`."""
        received = sizes if self.rank == 0 else [0] * self.world_size
        parts = torch.empty(sum(received), dtype=torch.uint8, device="cpu")
        self._run("alltoall_base", parts, own, received, [len(own)] + [0] * (self.world_size - 1))
        return tuple(parts.split(received))

    def send(self, data: torch.Tensor, size: int, root: int, receivers: Sequence[int]) -> None:
        """Gives the `receivers` the root's bytes. The others get one of each part, to keep in step."""
        nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
        ranks = range(self.world_size)
        for start in range(0, size, _PART_BYTES):
            length = min(_PART_BYTES, size - start)
            lengths = [length if rank in receivers else 1 for rank in ranks]
            part, own = data[start : start + length], lengths[self.rank]
            is_root = self.rank == root
            sent = torch.cat([part[:each] for each in lengths]) if is_root else nothing
            received, sizes = nothing.new_empty(own), [own * (rank == root) for rank in ranks]
            self._run("alltoall_base", received, sent, sizes, [each * is_root for each in lengths])
            if self.rank in receivers:
                part.copy_(received)

    def interrupt(self) -> None:
        """Fails every link's collectives, now and later. Any thread may call it."""
        self.closing.set()

    def disconnect(self) -> Any:
        """Gives up the Gloo group. Freeing it closes the sockets, so peers learn that this rank has gone."""
        gloo, self._gloo = self._gloo, None
        # In older PyTorch, a collective that has ended still keeps them open.
        self._latest_work = None
        return gloo

    def abort(self) -> None:
        """Makes peers' collectives on all these links fail at once. Any thread may call it."""
        groups = [link.disconnect() for link in self.family]
        self.interrupt()
        for gloo in filter(None, groups):
            _close_sockets(gloo)

    def start_abort(self) -> None:
        """The same in the background, since Gloo takes 10 ms or more to close each group."""
        self.interrupt()
        for link in self.family:
            if (held := [link.disconnect()]) != [None]:
                threading.Thread(
                    target=_close_and_free, args=(held,), name="gradhook-close"
                ).start()

    def close(self) -> None:
        """Gives all these links up, once no thread uses them, and has Gloo let go of all memory."""
        self.start_abort()
        deadline = time.monotonic() + _CLOSING_SECONDS
        for link in self.family:
            if link.abandoned is not None and (gloo := link.abandoned_on()) is not None:
                _close_sockets(gloo)
                while not link.abandoned.is_completed() and time.monotonic() < deadline:
                    time.sleep(_AT_ONCE.total_seconds())
            link.let_go()
        _free_abandoned()

    def let_go(self) -> None:
        """Of sockets, threads and memory, since a closed link may last until a full collection."""
        self._store, self._timeout = None, Timeout(None)
        self.abandoned = self._latest_work = self._latest_arguments = None
        self._sent, self._received = _Staging(), _Staging()

    def _copy_in(self, source: Memory) -> torch.Tensor:
        staged = self._sent.first(source[1])
        _copy(staged.data_ptr(), *source)
        return staged

    def _run(self, collective: str, *arguments: object) -> None:
        work, gloo = None, self._gloo
        try:
            self._check_open()
            if (limit := self._timeout.now()) != self._limit:
                set_timeout(gloo, limit)
                self._limit = limit
            work = getattr(gloo, collective)(*arguments)
            self._latest_work, self._latest_arguments = work, arguments
            while not _has_ended(work):
                self._check_open()
        except BaseException as error:
            self.interrupt()
            if work is not None and not work.is_completed():
                self.abandoned, self.abandoned_on = work, weakref.ref(gloo)
                keep_for_abandoned([self], gloo, arguments)
            # A collective keeps its group's sockets and one of its threads, and an error may last long.
            work = gloo = self._latest_work = self._latest_arguments = None
            traceback.clear_frames(error.__traceback__)
            # A peer may be waiting on any of them.
            for link in self.family:
                link.disconnect()
            if isinstance(error, RuntimeError):
                raise TransportError(
                    f"rank {self.family[0].rank} lost touch with a peer, which has failed, or has not made "
                    f"the same call in time; see the other ranks' output. The cause: {error}"
                ) from None
            raise

    def _check_open(self) -> None:
        if self.closing.is_set() or self._gloo is None:
            raise RuntimeError("another collective has failed, or this process is ending")


def _close_sockets(gloo: Any) -> None:
    """Even under a collective that keeps the group alive. Gloo does so when a receive times out."""
    for peer in set(range(gloo.size())) - {gloo.rank()}:
        with contextlib.suppress(RuntimeError):
            gloo.recv([torch.empty(1, device="cpu")], peer, 0).wait(_AT_ONCE)


def _close_and_free(held: list[Any]) -> None:
    _close_sockets(held.pop())


def _has_ended(work: Any) -> bool:
    try:
        work.wait(_POLL)
    except RuntimeError:
        if not work.is_completed():
            return False
        work.wait()
    return True


def _borrow(data: Memory, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytes_at(*data), dtype=dtype)


def _copy_out(staged: torch.Tensor, target: Memory) -> None:
    _copy(target[0], staged.data_ptr(), target[1])


def _copy(target: int, source: int, size: int) -> None:
    (_memmove_with_gil if size <= _QUICK_COPY_BYTES else ctypes.memmove)(target, source, size)
