"""Trains under DDP with two NCCL communicators on each emulated GPU, and ranks as threads.

The stand-in ends the process if a collective can start before an earlier one of the other
communicator. For each case that is named, this prints whether backward overlapped with the hook.
"""

import contextlib
import ctypes
import functools
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path

from own_communicator import load_nccl

STANDIN = Path(sys.argv[1])
load_nccl(STANDIN)
sys.path.insert(0, str(Path(__file__).parents[1]))

import emulated_gpu  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from emulated_gpu import thread  # noqa: E402
from gradhook._comm import _cuda, _groups  # noqa: E402
from models import MANY_BUCKETS, POWERSGD, mlp  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402

RANKS, STEPS = 4 if "between_nodes" in sys.argv else 2, 4
NCCL_FLOAT, NCCL_SUM = 7, 0
nccl = ctypes.CDLL(str(STANDIN / "libnccl.so.2"))
store, all_here, one_at_a_time = dist.HashStore(), threading.Barrier(RANKS), threading.Lock()


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


class NcclBackend:
    """As PyTorch's: an async collective goes to a stream of its own, others to the current one."""

    def __init__(self, name, rank):
        self.handle, self.stream, unique = c_void_p(), emulated_gpu.Stream(), UniqueId()
        if rank == 0:
            nccl.ncclGetUniqueId(byref(unique))
            store.set(name, bytes(unique))
        unique = UniqueId.from_buffer_copy(store.get(name))
        assert nccl.ncclCommInitRankConfig(byref(self.handle), RANKS, unique, rank, None) == 0

    def all_reduce(self, tensor, async_op):
        stream = self.stream if async_op else thread.stream
        stream.wait_stream(thread.stream)
        if tensor.numel() > 0:
            data, count = c_void_p(tensor.data_ptr()), c_size_t(tensor.numel())
            arguments = data, data, count, NCCL_FLOAT, NCCL_SUM, self.handle, stream.handle
            assert nccl.ncclAllReduce(*arguments) == 0
        ended = stream.record_event()
        return types.SimpleNamespace(wait=lambda: thread.stream.wait_event(ended))


backends = {}


def all_reduce(tensor, op=None, group=None, async_op=False):
    return backends[group].all_reduce(tensor, async_op)


def new_group(name, rank, has_nccl):
    own, gloo = dist.PrefixStore(name, store), dist.ProcessGroup.BackendType.GLOO
    group = emulated_gpu.thread_group(own, rank, RANKS)
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, dist.ProcessGroupGloo(own, rank, RANKS))
    # In the default group, every thread is rank 0.
    dist.distributed_c10d._world.pg_group_ranks[group] = {0: rank}
    if has_nccl:
        backends[group] = NcclBackend(name, rank)
    return group


class Rank:
    def __init__(self, case, number):
        self.case, self.number, self.models, self.hooks, self.works = case, number, [], [], []
        self.ones = emulated_gpu.upload(torch.ones(4))

    def group(self, name, has_nccl=True):
        return new_group(f"{self.case}/{name}", self.number, has_nccl)

    def add_model(self, group, transport, **keywords):
        with one_at_a_time:
            module = mlp()
        model = DistributedDataParallel(module, process_group=group, bucket_cap_mb=MANY_BUCKETS)
        self.hooks.append(
            emulated_gpu.register(model, "powersgd", POWERSGD, transport=transport, **keywords)
        )
        self.models.append(model)

    def in_backward(self, action):
        """Between the buckets of the last layer and of the first."""
        self.models[0].module[0].weight.register_hook(lambda _: action())

    def reduce_now(self, group):
        """As SyncBatchNorm does. The read runs it before anything that it doesn't follow."""
        all_reduce(self.ones, group=group)
        self.ones.read()

    def reduce_later(self, group):
        """As another DDP model does with its buckets."""
        self.works.append(all_reduce(self.ones, group=group, async_op=True))

    def step(self):
        inputs = torch.full((8, 32), 1.0 + self.number)
        for model in self.models:
            model.zero_grad()
        functools.reduce(lambda x, model: model(x), self.models, inputs).square().mean().backward()
        while self.works:
            self.works.pop().wait()
        self.ones.read()
        return torch.cat([p.grad.flatten() for model in self.models for p in model.parameters()])

    def overlaps(self):
        """Whether the caller's stream can go on while the side stream is stuck."""
        gpu, is_stalled = self.hooks[0]._session.gpu, ctypes.c_bool(True)
        stall = emulated_gpu.driver.standin_stall_stream
        gpu.run(None, lambda: stall(thread.stream.handle, byref(is_stalled)))
        is_free, is_stalled.value = thread.stream.query(), False
        emulated_gpu.call("cuCtxSynchronize")
        return is_free


def a_collective_in_backward(rank, transport="nccl"):
    rank.add_model(group := rank.group("model"), transport)
    rank.in_backward(lambda: rank.reduce_now(group))


def check_that_both_levels_were_used(hook):
    assert hook.stats()["link_bytes"] > 0 and hook.stats()["intra_node_bytes"] > 0


def between_nodes(rank):
    _groups._global_rank = lambda group, number: number
    rank.add_model(group := rank.group("model"), "torch", between="nodes", ranks_per_node=2)
    rank.clean_up.callback(check_that_both_levels_were_used, rank.hooks[0])
    rank.in_backward(lambda: rank.reduce_now(group))


def the_same_through_the_group(rank):
    a_collective_in_backward(rank, "torch")


def an_async_collective_in_flight(rank):
    rank.add_model(group := rank.group("model"), "nccl")
    rank.in_backward(lambda: rank.reduce_later(group))


def a_collective_on_another_group(rank):
    rank.add_model(rank.group("model", has_nccl=False), "nccl")
    other = rank.group("other")
    dist.distributed_c10d._world.pg_map[other] = ("nccl", store)
    rank.in_backward(lambda: rank.reduce_now(other))
    rank.clean_up.callback(dist.distributed_c10d._world.pg_map.pop, other)


def a_collective_on_a_stream_of_fsdps(rank):
    rank.add_model(group := rank.group("model"), "nccl")
    rank.hooks[0]._session.gpu.order_with([all_gathers := emulated_gpu.Stream()])

    def launch():
        with emulated_gpu.on_stream(all_gathers):
            all_reduce(rank.ones, group=group)

    def launch_and_run():
        launch()
        all_gathers.synchronize()

    rank.in_backward(launch)
    rank.models[0].register_forward_pre_hook(lambda *_: launch_and_run())


def two_hooks(rank, transport, has_nccl):
    for name in ["first", "second"]:
        rank.add_model(rank.group(name, has_nccl), transport)
    rank.in_backward(lambda: rank.hooks[0]._session.gpu.wait())


def two_hooks_with_a_communicator_each(rank):
    two_hooks(rank, "nccl", has_nccl=False)


def two_hooks_on_two_groups(rank):
    two_hooks(rank, "torch", has_nccl=True)


def one_rank(case, number):
    emulated_gpu.install(STANDIN, number, group_has_nccl=False)
    all_here.wait()
    _cuda.dist.all_reduce, _cuda.has_nccl = all_reduce, backends.__contains__
    all_here.wait()
    rank = Rank(case, number)
    with contextlib.ExitStack() as rank.clean_up:
        globals()[case](rank)
        results = [rank.step() for _ in range(STEPS)]
        overlaps = rank.overlaps()
        all_here.wait()
    return rank, results, overlaps


def main(cases):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for case in cases:
        with ThreadPoolExecutor(RANKS) as pool:
            ranks, results, overlaps = zip(
                *pool.map(one_rank, [case] * RANKS, range(RANKS)), strict=True
            )
        torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)
        assert len(set(overlaps)) == 1
        print(case, "overlaps" if overlaps[0] else "waits", flush=True)


if __name__ == "__main__":
    main(sys.argv[2:])
