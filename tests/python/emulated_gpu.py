"""Doubles for the parts of `torch.cuda` that gradhook uses, on the CUDA stand-in.

Streams there run as late as CUDA allows, so work on the wrong stream, or a missing wait, gives a
wrong answer. The doubles follow PyTorch's source; they can't show that PyTorch does as they do.
"""

import contextlib
import ctypes
import functools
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
from gradhook import _cuda, _ddp, _ddp_model, _hook

COUNTERS = (
    "launches syncs device_syncs queries allocations copies memsets collectives bytes compilations"
    " kernels graph_launches instantiations uploaded_bytes"
)
NOT_READY = 600

driver = None
local = threading.local()
_stores, _store = {}, dist.distributed_c10d._get_process_group_store


class Thread:
    """The current stream is each thread's own. The rest is its GPU's, which threads may share."""

    def __getattr__(self, name):
        return getattr(local if name == "stream" else local.gpu, name)

    def __setattr__(self, name, value):
        setattr(local if name == "stream" else local.gpu, name, value)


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


class Stream:
    def __init__(self, device=None, priority=0):
        assert device in (None, thread.device)
        self.handle = make("cuStreamCreate", 1)
        self.cuda_stream, self.gpu = self.handle.value, local.gpu

    def record_event(self):
        event = make("cuEventCreate", 2)
        call("cuEventRecord", event, self.handle)
        return event

    def wait_event(self, event):
        call("cuStreamWaitEvent", self.handle, event, 0)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def query(self):
        return driver.cuStreamQuery(self.handle) != NOT_READY


class TimedEvent:
    def __init__(self, enable_timing):
        self.handle = make("cuEventCreate", 0 if enable_timing else 2)

    def record(self, stream):
        call("cuEventRecord", self.handle, stream.handle)

    def query(self):
        return driver.cuEventQuery(self.handle) != NOT_READY

    def elapsed_time(self, end):
        milliseconds = ctypes.c_float()
        call("cuEventElapsedTime", byref(milliseconds), self.handle, end.handle)
        return milliseconds.value


@contextlib.contextmanager
def on_stream(stream):
    if not hasattr(local, "gpu"):
        local.gpu, local.stream = stream.gpu, None
        call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", thread.device.index))
    previous, thread.stream = thread.stream, stream
    try:
        yield
    finally:
        thread.stream = previous


class Allocation:
    """Freed in its stream's order, as by PyTorch's allocator."""

    def __init__(self, size):
        if bytes_in_use() + size > thread.capacity:
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.size, self.device, self.stream = size, thread.device, thread.stream
        start = make("cuMemAlloc_v2", c_size_t(max(size, 1)))
        self.address = start.value
        self.users = {self.stream}
        weakref.finalize(self, _free, start, self.stream, self.users).atexit = False
        thread.blocks.add(self)
        thread.peak = max(thread.peak, bytes_in_use())


def bytes_in_use():
    return sum(block.size for block in thread.blocks)


def _free(start, stream, users):
    if driver.cuStreamQuery(stream.handle) in (0, NOT_READY):
        for user in users - {stream}:
            stream.wait_stream(user)
        call("cuMemFreeAsync", start, stream.handle)


class Tensor(torch.Tensor):
    """Takes its shape, and the rules for views, from a meta tensor."""

    @classmethod
    def __torch_function__(cls, function, kinds, arguments=(), keywords=None):
        result = super().__torch_function__(function, kinds, arguments, keywords)
        if isinstance(result, cls):
            result.allocation = arguments[0].allocation
        return result

    @property
    def device(self):
        return self.allocation.device

    def data_ptr(self):
        return self.allocation.address + self.storage_offset() * self.element_size()

    def record_stream(self, stream):
        self.allocation.users.add(stream)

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
        call(name, *addresses, c_size_t(self.nbytes), thread.stream.handle)


def empty(shape, dtype, device):
    assert device == thread.device
    tensor = torch.empty(shape, dtype=dtype, device="meta").as_subclass(Tensor)
    tensor.allocation = Allocation(tensor.nbytes)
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
            self.event = thread.stream.record_event()
        super().set_result(result)

    def wait(self):
        if self.event:
            thread.stream.wait_event(self.event)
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
    call("cuCtxSetCurrent", make("cuDevicePrimaryCtxRetain", ordinal))
    local.gpu = types.SimpleNamespace(device=torch.device("cuda", ordinal))
    thread.stream, thread.blocks, thread.capacity = Stream(), weakref.WeakSet(), 1 << 30
    thread.collectives, thread.own_syncs, thread.peak = [], 0, 0
    cuda = types.SimpleNamespace(
        Stream=Stream,
        Event=TimedEvent,
        stream=on_stream,
        current_stream=lambda device: thread.stream,
        current_device=lambda: thread.device.index,
        device_count=lambda: 8,
    )
    names = ["all_reduce", "all_gather_into_tensor", "all_to_all_single", "broadcast"]
    _cuda.torch = Overlay(torch, cuda=cuda, empty=empty)
    _cuda.dist = Overlay(dist, **{name: through_gloo(name) for name in names})
    _cuda.Future = Future
    if group_has_nccl:
        _cuda._has_nccl = lambda group: group is not None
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
                _hook.after_backward(waits.pop(0))
            return result

        register_comm_hook(state, copying)

    model.register_comm_hook, model.emulated_device = register_copying, thread.device
    _ddp._ddp_model = Overlay(_ddp_model, describe=_describe)
    return gradhook.register(model, *arguments, **keywords)


def _describe(ddp):
    model = _ddp_model.describe(ddp)
    return model._replace(device=getattr(ddp, "emulated_device", model.device))
