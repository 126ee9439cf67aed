"""Doubles for the parts of `torch.cuda` that gradhook uses, on the CUDA stand-in.

Streams there run as late as CUDA allows, so work on the wrong stream, or a missing wait, gives a
wrong answer. The doubles follow PyTorch's source; they can't show that PyTorch does as they do.
"""

import collections
import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import threading
import types
import weakref
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

import gradhook
import torch
import torch.distributed as dist
from gradhook import _ddp, _torch_compat
from gradhook._comm import _cuda
from gradhook._ddp import _ddp_model

COUNTERS = (
    "launches syncs device_syncs queries allocations copies memsets collectives bytes compilations"
    " kernels graph_launches instantiations uploaded_bytes"
)
COLLECTIVES = ["all_reduce", "all_gather_into_tensor", "all_to_all_single", "broadcast"]
NOT_READY = 600

driver = None
gpus = {}
_stores, _store = {}, dist.distributed_c10d._get_process_group_store


class Current(threading.local):
    """As in CUDA, a new thread is on GPU 0, and on each GPU's default stream."""

    def __init__(self):
        self.ordinal, self.streams = 0, {}


current = Current()


class Thread:
    """The thread's current stream, and all else of its current GPU, which threads may share."""

    def __getattr__(self, name):
        return current_stream() if name == "stream" else getattr(gpus[current.ordinal], name)

    def __setattr__(self, name, value):
        setattr(gpus[current.ordinal], name, value)


thread = Thread()


@functools.cache
def build():
    script = Path(__file__).parents[1] / "cuda-standin/build.py"
    return Path(subprocess.check_output([sys.executable, script], text=True).strip())


def call(name, *arguments):
    status = getattr(driver, name)(*arguments)
    assert status == 0, f"{name} gave {status}"


def make(name, *arguments):
    handle = c_void_p()
    call(name, byref(handle), *arguments)
    return handle


def counters():
    values = (ctypes.c_uint64 * len(COUNTERS.split()))()
    driver.standin_counters(thread.device.index, values)
    return dict(zip(COUNTERS.split(), values, strict=True))


def contexts():
    """The GPUs on which this process has one."""

    def has_context(ordinal):
        call("cuDevicePrimaryCtxGetState", ordinal, None, byref(is_active := ctypes.c_int()))
        return is_active.value

    return [ordinal for ordinal in range(8) if has_context(ordinal)]


def set_device(ordinal, makes_context=True):
    """As `cudaSetDevice` does, it makes the GPU's context at once."""
    current.ordinal = ordinal
    has_context = makes_context or ordinal in contexts()
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", ordinal) if has_context else None)


@contextlib.contextmanager
def on_device(device):
    """PyTorch's guard, which makes no context on its way back."""
    previous = current.ordinal
    set_device(device.index)
    try:
        yield
    finally:
        set_device(previous, makes_context=False)


def current_stream(device=None):
    ordinal = current.ordinal if device is None else device.index
    return current.streams.get(ordinal) or gpus[ordinal].default_stream


@contextlib.contextmanager
def on_stream(stream):
    """Unlike that guard, it sets the thread's first device again, context and all."""
    first, ordinal = current.ordinal, stream.device.index
    previous, current.streams[ordinal] = current.streams.get(ordinal), stream
    set_device(ordinal)
    try:
        yield
    finally:
        current.streams[ordinal] = previous
        set_device(first)


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = device or thread.device
        with on_device(self.device):
            self.handle = make("cuStreamCreate", 1)
        self.cuda_stream = self.handle.value

    def record_event(self):
        with on_device(self.device):
            event = make("cuEventCreate", 2)
            call("cuEventRecord", event, self.handle)
        return event

    def wait_event(self, event):
        with on_device(self.device):
            call("cuStreamWaitEvent", self.handle, event, 0)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def query(self):
        with on_device(self.device):
            return driver.cuStreamQuery(self.handle) != NOT_READY

    def synchronize(self):
        with on_device(self.device):
            call("cuStreamSynchronize", self.handle)


class TimedEvent:
    def __init__(self, enable_timing):
        self.flags = 0 if enable_timing else 2

    def record(self, stream):
        with on_device(stream.device):
            self.handle = make("cuEventCreate", self.flags)
            call("cuEventRecord", self.handle, stream.handle)

    def query(self):
        return driver.cuEventQuery(self.handle) != NOT_READY

    def elapsed_time(self, end):
        milliseconds = ctypes.c_float()
        call("cuEventElapsedTime", byref(milliseconds), self.handle, end.handle)
        return milliseconds.value


class Allocation:
    """Freed in the order of its own stream, and of those that `record_stream` was told of.

    Any use after that is a fault. With `gpu.is_caching`, it is as in PyTorch's allocator instead:
    the stream's next allocation of that size gets the block, and a late write lands there.
    """

    def __init__(self, size, device):
        gpu = gpus[device.index]
        if bytes_in_use(gpu) + size > gpu.capacity:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.size, self.device, self.stream = size, device, current_stream(device)
        cache = gpu.cache[self.stream, size] if gpu.is_caching else None
        with on_device(device):
            start = cache.pop() if cache else make("cuMemAlloc_v2", c_size_t(max(size, 1)))
        self.address, self.users = start.value, {self.stream}
        weakref.finalize(self, _free, start, self.stream, self.users, cache).atexit = False
        gpu.blocks.add(self)
        gpu.peak = max(gpu.peak, bytes_in_use(gpu))


def bytes_in_use(gpu=thread):
    return sum(block.size for block in gpu.blocks)


def _free(start, stream, users, cache):
    with on_device(stream.device):
        if driver.cuStreamQuery(stream.handle) in (0, NOT_READY):
            for user in users - {stream}:
                stream.wait_stream(user)
            call("cuMemFreeAsync", start, stream.handle) if cache is None else cache.append(start)


class Tensor(torch.Tensor):
    """Takes its shape, and the rules for views, from a meta tensor."""

    @classmethod
    def __torch_function__(cls, function, kinds, arguments=(), keywords=None):
        result = super().__torch_function__(function, kinds, arguments, keywords)
        for view in result if isinstance(result, tuple) else [result]:
            if isinstance(view, cls):
                view.allocation = arguments[0].allocation
        return result

    @property
    def device(self):
        return self.allocation.device

    def data_ptr(self):
        return self.allocation.address + self.storage_offset() * self.element_size()

    def record_stream(self, stream):
        self.allocation.users.add(stream)

    def clone(self):
        copy = empty(self.shape, self.dtype, self.device, type(self))
        self._copy("cuMemcpyDtoDAsync_v2", copy, self)
        return copy

    def div_(self, divisor):
        return self.write(self.read() / divisor)

    def write(self, values):
        values = values.detach().contiguous()
        self._copy("cuMemcpyHtoDAsync_v2", self, values)
        return self

    def read(self):
        values = torch.empty(self.shape, dtype=self.dtype)
        self._copy("cuMemcpyDtoHAsync_v2", values, self)
        return values

    def _copy(self, name, *ends):
        addresses = [c_void_p(end.data_ptr()) for end in ends]
        with on_device(self.device):
            call(name, *addresses, c_size_t(self.nbytes), thread.stream.handle)


def empty(shape, dtype, device, kind=Tensor):
    tensor = torch.empty(shape, dtype=dtype, device="meta").as_subclass(kind)
    tensor.allocation = Allocation(tensor.nbytes, device)
    return tensor


def upload(values):
    return empty(values.shape, values.dtype, thread.device).write(values)


class Future(torch.futures.Future):
    """Orders streams only if it is told the device."""

    def __init__(self, devices=()):
        super().__init__()
        self.devices, self.event = devices, None

    def set_result(self, result):
        if torch.is_tensor(result) and result.device in self.devices:
            self.event = current_stream(*self.devices).record_event()
        super().set_result(result)

    def wait(self):
        if self.event:
            current_stream(*self.devices).wait_event(self.event)
        return super().wait()


def through_gloo(name):
    """A collective of an NCCL group, in the current stream's order. Its first tensor is written."""

    def collective(*arguments, **keywords):
        thread.collectives.append((name, threading.get_ident()))
        syncs = counters()["syncs"]
        on_host = [given.read() if isinstance(given, Tensor) else given for given in arguments]
        getattr(dist, name)(*on_host, **keywords)
        arguments[0].write(on_host[0])
        thread.own_syncs += counters()["syncs"] - syncs

    return collective


@contextlib.contextmanager
def stalled_link(stalls=True):
    """Collectives move no data. If it `stalls`, they hold their stream up until the block ends.

    It is for the mode that only counts, where nothing computes with what they would have moved.
    """
    assert os.environ["STANDIN_EXECUTE"] == "0"
    is_stalled, working = ctypes.c_bool(stalls), _cuda.dist

    def collective(*_, **__):
        thread.collectives.append(("stalled", threading.get_ident()))
        driver.standin_stall_stream(thread.stream.handle, byref(is_stalled))

    _cuda.dist = Overlay(dist, **dict.fromkeys(COLLECTIVES, collective))
    try:
        yield
    finally:
        is_stalled.value, _cuda.dist = False, working
        call("cuCtxSynchronize")


class Overlay:
    def __init__(self, module, **replaced):
        self.module = module
        vars(self).update(replaced)

    def __getattr__(self, name):
        return getattr(self.module, name)


def thread_group(store, rank, size):
    """A group whose ranks are threads. Older PyTorch can't tell the store of such a one."""
    group = dist.ProcessGroup(store, rank, size)
    _stores[group] = store
    dist.distributed_c10d._get_process_group_store = lambda each: _stores.get(each) or _store(each)
    return group


def install(folder, ordinal, group_has_nccl=True):
    """Gives this thread a GPU, and gradhook the doubles. It lasts until the process ends."""
    global driver
    driver = ctypes.CDLL(str(folder / "libcuda.so"))
    call("cuInit", 0)
    set_device(ordinal)
    gpus[ordinal] = types.SimpleNamespace(device=torch.device("cuda", ordinal))
    thread.default_stream, thread.blocks, thread.capacity = Stream(), weakref.WeakSet(), 1 << 30
    thread.is_caching, thread.cache = False, collections.defaultdict(list)
    thread.collectives, thread.own_syncs, thread.peak = [], 0, 0
    cuda = types.SimpleNamespace(
        Stream=Stream,
        Event=TimedEvent,
        stream=on_stream,
        device=on_device,
        current_stream=current_stream,
        current_device=lambda: current.ordinal,
        device_count=lambda: 8,
    )
    _cuda.torch = Overlay(torch, cuda=cuda, empty=empty)
    _cuda.dist = Overlay(dist, **{name: through_gloo(name) for name in COLLECTIVES})
    _cuda.Future = Future
    if group_has_nccl:
        _cuda.has_nccl = lambda group: group is not None
    return thread


def register(model, *arguments, **keywords):
    """DDP runs on the CPU, and the hook gets each bucket on the GPU, as its copy is queued.

    As under DDP on a GPU, nothing waits for a result until backward has ended.
    """
    register_comm_hook = model.register_comm_hook

    def register_copying(state, hook):
        waits = []

        def copying(state, bucket):
            buffer, on_gpu = bucket.buffer(), upload(bucket.buffer())
            future = hook(state, Overlay(bucket, buffer=lambda: on_gpu))
            result = torch.futures.Future()
            waits.append(lambda: result.set_result(buffer.copy_(future.wait().read())))
            while bucket.is_last() and waits:
                _torch_compat.after_backward(waits.pop(0))
            return result

        register_comm_hook(state, copying)

    model.register_comm_hook, model.emulated_device = register_copying, thread.device
    _ddp._ddp_model = Overlay(_ddp_model, describe=_describe)
    return gradhook.register(model, *arguments, **keywords)


def _describe(ddp):
    model = _ddp_model.describe(ddp)
    return model._replace(device=getattr(ddp, "emulated_device", model.device))
