"""Buckets on a GPU: a side stream, PyTorch's allocator, and the model's NCCL group.

Collectives of two NCCL communicators can deadlock unless they run in one order on all GPUs. So ours
are launched only while the thread that hands buckets over waits, which gives all ranks one order of
launches, and streams wait for each other wherever NCCL would not keep to that order by itself.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.futures import Future

from gradhook._comm import _launch_order
from gradhook._comm._groups import Timeout
from gradhook._common._specs import DTYPES
from gradhook._errors import OutOfMemoryError, TransportError, UsageError
from gradhook._torch_compat import all_groups, backend_of, loss_scale

Region = tuple[torch.Tensor | None, int, int]
"""A tensor, an offset in it and a size, or else `None`, an address in a bucket and a size."""

_NAP_SECONDS = 1e-4

_Result = TypeVar("_Result")

# For each GPU, the side stream that was last given NCCL collectives, by any hook or reducer.
_latest_streams: dict[torch.device, torch.cuda.Stream] = {}


class Gpu:
    """The native module reads the public attributes, and calls `allocate` and what follows it."""

    def __init__(
        self, device: torch.device, group: Any, transport: str, timeout_seconds: float | None
    ) -> None:
        self._device, self._transport, self._seconds = device, transport, timeout_seconds
        # Compression holds up communication, so it should not queue behind backward.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self.buckets: list[torch.Tensor] = []
        """Those that collectives may be given."""
        self.ordinal = device.index
        self.stream_handle: int = self._stream.cuda_stream
        self._other_streams: set[torch.cuda.Stream] = set()
        self._take_group(group, transport)

    def rejoin(self, group: Any) -> None:
        """Only a communicator of our own can leave a rank out, and fail without ending the process."""
        self._take_group(group, "nccl" if has_nccl(group) else self._transport)
        # Ranks that are refused would be missing from its first collective.
        self.group_has_nccl = False

    def note_whole_group(self) -> None:
        """No rank was refused. Nobody else uses a group that PyTorch has no record of."""
        self.group_has_nccl = has_nccl(self._group) and self._group in all_groups()

    def _take_group(self, group: Any, transport: str) -> None:
        self._group, self.group_has_nccl = group, has_nccl(group)
        self.route = "nccl" if transport == "nccl" else "group" if self.group_has_nccl else "gloo"
        self._timeout = Timeout(group, self._seconds)
        # The collectives of a rank that is alone wait for nobody.
        self._has_nccl_peers = self.route != "gloo" and group is not None and group.size() > 1
        self.must_order = (
            self._has_nccl_peers and self.route == "nccl" and not _launch_order.is_implicit()
        )
        """gradhook has a communicator of its own, and NCCL may not order it with PyTorch's."""

    @property
    def timeout_seconds(self) -> float:
        return self._timeout.now().total_seconds()

    def connect(self, must_order: bool) -> None:
        """Takes what ranks have agreed on. PyTorch connects a group at its first call."""
        self.must_order = must_order
        self.follow_earlier_collectives()

    def order_with(self, streams: Iterable[torch.cuda.Stream]) -> None:
        """Names streams other than the caller's on which PyTorch launches collectives."""
        self._other_streams.update(streams)

    def on_stream(self) -> contextlib.AbstractContextManager[None]:
        return _on_stream(self._stream)

    def run(self, bucket: object, enqueue: Callable[[], _Result]) -> _Result:
        """Calls `enqueue` on the side stream, behind the work that fills `bucket`."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        earlier = len(self.buckets)
        self._adopt(bucket)
        try:
            self.follow_earlier_collectives()
            with self.on_stream():
                result = enqueue()
        except BaseException:
            self.hand_back()
            raise
        finally:
            del self.buckets[earlier:]
        if self.holds_up_caller():
            self.hand_back()
        return result

    def hand_over(self, bucket: object, submit: Callable[[Callable[[], object]], None]) -> None:
        """Calls `submit` with what the worker must do before it enqueues anything on `bucket`."""
        # The worker may still be on earlier buckets, which must not wait for this one's gradients.
        filled = torch.cuda.current_stream(self._device).record_event()
        if self.must_order:
            self._stream.wait_event(filled)
        self._adopt(bucket)
        self.follow_earlier_collectives()
        submit(functools.partial(self._stream.wait_event, filled))
        if self.holds_up_caller():
            self.hand_back()

    def follow_earlier_collectives(self) -> None:
        """Has the side stream follow other hooks' collectives, and the group's async ones."""
        if not self._has_nccl_peers:
            return
        if (latest := _latest_streams.get(self._device, self._stream)) is not self._stream:
            self._stream.wait_stream(latest)
        _latest_streams[self._device] = self._stream
        for stream in self._other_streams if self.must_order else ():
            self._stream.wait_stream(stream)
        if self.must_order and self.group_has_nccl:
            # Async collectives are on a stream that PyTorch keeps to itself. Waiting for an empty
            # one follows that stream, and needs no peer, since NCCL drops it. It starts from an
            # idle stream, or PyTorch's watchdog would time our collectives too.
            with _on_stream(self._idle_stream):
                work: Any = dist.all_reduce(self.allocate(0), group=self._group, async_op=True)
            with self.on_stream():
                work.wait()

    def holds_up_caller(self) -> bool:
        """PyTorch's next collective follows only its caller's stream, so that must follow ours."""
        groups = [self._group, *all_groups()] if self.must_order else []
        return any(has_nccl(group) and group.size() > 1 for group in groups)

    def average(self, gradients: torch.Tensor, group: Any) -> Future[torch.Tensor]:
        """The exact mean over an NCCL group, in order with the hooks' collectives."""
        self.run(gradients, lambda: dist.all_reduce(gradients.div_(group.size()), group=group))
        return self.complete_future(self.new_future(), gradients)

    @functools.cached_property
    def _idle_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)

    def new_future(self) -> Future[torch.Tensor]:
        return Future(devices=[self._device])

    def complete_future(
        self, future: Future[torch.Tensor], result: torch.Tensor
    ) -> Future[torch.Tensor]:
        """Whoever waits for it has their stream follow the side stream's work so far."""
        with self.on_stream():
            future.set_result(result)
        return future

    def hand_back(self) -> None:
        """Has the caller's stream follow the side stream's work so far."""
        torch.cuda.current_stream(self._device).wait_stream(self._stream)
        for stream in self._other_streams if self.must_order else ():
            stream.wait_stream(self._stream)

    def timestamp(self) -> torch.cuda.Event:
        """An event that gets the time when the current stream reaches this point."""
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def scale_address(self, scaler: torch.amp.GradScaler) -> int | None:
        scale = loss_scale(scaler)
        return scale.data_ptr() if scale is not None and self._is_here(scale) else None

    def copy_scale(self, scaler: Any) -> torch.Tensor:
        """For a step that the scaler's next update could overtake."""
        scale: torch.Tensor = loss_scale(scaler).clone()
        scale.record_stream(self._stream)
        return scale

    def allocate(self, size: int) -> torch.Tensor:
        # PyTorch gives freed memory only to the stream that it was allocated on.
        try:
            with self.on_stream(), torch.inference_mode(False):
                return torch.empty(size, dtype=torch.uint8, device=self._device)
        except torch.OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"the GPU has too little memory for {size} more bytes; free some, or use a hook "
                f"with less state. PyTorch says: {error}"
            ) from None

    def all_reduce(self, data: Region, dtype: str, is_max: bool) -> None:
        operator = dist.ReduceOp.MAX if is_max else dist.ReduceOp.SUM
        dist.all_reduce(self._bytes(data).view(DTYPES[dtype]), operator, group=self._group)

    def all_gather(self, send: Region, receive: Region) -> None:
        dist.all_gather_into_tensor(self._bytes(receive), self._bytes(send), group=self._group)

    def all_to_all(self, send: Region, receive: Region) -> None:
        dist.all_to_all_single(self._bytes(receive), self._bytes(send), group=self._group)

    def broadcast(self, data: Region, root: int) -> None:
        dist.broadcast(self._bytes(data), group=self._group, group_src=root)

    def wait(self) -> None:
        """Polls, since a wait inside the driver would never time out."""
        deadline = time.monotonic() + self.timeout_seconds
        while not self._stream.query():
            if time.monotonic() > deadline:
                raise TransportError(
                    f"the GPU has not finished its collectives in {self.timeout_seconds:g} s, so "
                    "a peer is dead or absent; see the other ranks' output"
                )
            time.sleep(_NAP_SECONDS)

    def _adopt(self, bucket: object) -> None:
        if isinstance(bucket, torch.Tensor) and self._is_here(bucket):
            # If backward fails, the bucket may be freed with work on it still queued.
            bucket.record_stream(self._stream)
            self.buckets.append(bucket)

    def _is_here(self, tensor: torch.Tensor) -> bool:
        return tensor.device == self._device and tensor.layout == torch.strided

    def _bytes(self, region: Region) -> torch.Tensor:
        tensor, offset, size = region
        if tensor is None:
            bucket = next(b for b in self.buckets if 0 <= offset - b.data_ptr() < b.nbytes)
            tensor = bucket.detach().view(-1).view(torch.uint8)
            offset -= tensor.data_ptr()
        return tensor.narrow(0, offset, size)


@contextlib.contextmanager
def _on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    # On its own, `torch.cuda.stream` ends by setting the thread's first device, which makes a
    # context there. For a new thread that is GPU 0. `torch.cuda.device` goes back without one.
    with torch.cuda.device(stream.device), torch.cuda.stream(stream):
        yield


def resolve(device: object) -> torch.device:
    """The device that a user names, with the ordinal that its tensors would have."""
    try:
        named = torch.device(device)  # type: ignore[call-overload]
    except (TypeError, RuntimeError):
        raise UsageError(f'device must be "cpu" or a CUDA device, and is {device!r}') from None
    if named.type != "cuda":
        return torch.device(named.type)
    count = torch.cuda.device_count()
    if (named.index or 0) >= count:
        raise UsageError(f"the device is {named}, and PyTorch sees {count} GPUs; see nvidia-smi")
    return torch.device("cuda", torch.cuda.current_device() if named.index is None else named.index)


def open_gpu(
    device: torch.device,
    group: Any,
    transport: object,
    timeout_seconds: float | None,
    is_split: bool,
) -> Gpu | None:
    """`None` for the CPU. A group that `is_split` into nodes needs communicators of its own."""
    if transport not in ("torch", "nccl"):
        raise UsageError(f'transport must be "torch" or "nccl", and is {transport!r}')
    if device.type == "cuda" and torch.version.hip is None:
        needs_own = is_split and has_nccl(group)
        return Gpu(device, group, "nccl" if needs_own else str(transport), timeout_seconds)
    if device.type != "cpu":
        raise UsageError(
            f"gradients on the device {device} are not supported; use the CPU or an NVIDIA GPU"
        )
    if transport == "nccl":
        raise UsageError(
            'transport="nccl" needs gradients on a GPU, and these are on the CPU; leave it out'
        )
    return None


def has_nccl(group: Any) -> bool:
    try:
        return group is not None and "nccl" in backend_of(group, torch.device("cuda")).name()
    except RuntimeError:
        return False
