"""Bugs in the host's use of the driver and of NCCL show."""

import ctypes
import math
import threading
import unittest
from ctypes import byref, c_float, c_size_t, c_void_p
from functools import partial

from machine import BYTES, COUNT, RAMP, Machine, faults, passes, run

F32, SUM, IN_PROGRESS, NOT_READY = 7, 0, 7, 600
GLOBAL_MODE, RELAXED_MODE = 0, 2


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_char * 128)]


def settle(machine: Machine, communicator: c_void_p) -> None:
    state = ctypes.c_int(IN_PROGRESS)
    while state.value == IN_PROGRESS:
        machine.call("ncclCommGetAsyncError", communicator, byref(state))
    assert state.value == 0


def connect(machine: Machine) -> list[c_void_p]:
    unique_id, ranks = UniqueId(), [c_void_p(), c_void_p()]
    non_blocking = (ctypes.c_uint32 * 5)(20, 0, 0xCAFEBEEF, 21400, 0)
    machine.call("ncclGetUniqueId", byref(unique_id))
    for rank, communicator in enumerate(ranks):
        machine.use(rank)
        machine.nccl.ncclCommInitRankConfig(byref(communicator), 2, unique_id, rank, non_blocking)
    for communicator in ranks:
        settle(machine, communicator)
    return ranks


def all_reduce(machine: Machine, ranks: list[c_void_p], rank: int, count: int) -> c_void_p:
    machine.use(rank)
    x = machine.ramp()
    status = machine.nccl.ncclAllReduce(x, x, c_size_t(count), F32, SUM, ranks[rank], None)
    assert status == IN_PROGRESS
    settle(machine, ranks[rank])
    return x


class Streams(unittest.TestCase):
    def test_a_missing_wait_gives_the_wrong_values(self) -> None:
        def scenario(machine: Machine) -> None:
            first, second = machine.stream(), machine.stream()
            x, event = machine.ramp(first), machine.make("cuEventCreate", 0)
            machine.call("cuEventRecord", event, first)
            assert all(map(math.isnan, machine.read(x, second)))
            machine.call("cuStreamWaitEvent", second, event, 0)
            assert machine.read(x, second) == RAMP

        passes(scenario)

    def test_the_default_stream_waits_only_for_blocking_streams(self) -> None:
        def scenario(machine: Machine) -> None:
            assert machine.read(machine.ramp(machine.make("cuStreamCreate", 0))) == RAMP
            assert machine.read(machine.ramp(machine.stream())) != RAMP

        passes(scenario)

    def test_pinned_memory_that_is_reused_early_gives_the_wrong_values(self) -> None:
        def scenario(machine: Machine) -> None:
            x, pinned = machine.empty(), machine.make("cuMemHostAlloc", BYTES, 0)
            values = ctypes.cast(pinned, ctypes.POINTER(c_float))
            values[0] = 1
            machine.call("cuMemcpyHtoDAsync_v2", x, pinned, BYTES, None)
            values[0] = 2
            assert machine.read(x)[0] == 2
            machine.call("cuMemcpyDtoHAsync_v2", pinned, machine.ramp(), BYTES, None)
            assert values[0] == 2
            machine.call("cuStreamSynchronize", None)
            assert values[:COUNT] == RAMP

        passes(scenario)

    def test_a_full_queue_holds_up_the_caller(self) -> None:
        def scenario(calls: int, machine: Machine) -> None:
            x, is_stalled = machine.empty(), ctypes.c_bool(True)
            machine.cuda.standin_stall_stream(None, byref(is_stalled))
            for _ in range(calls):
                machine.call("cuMemsetD8Async", x, 0, BYTES, None)

        passes(partial(scenario, 1023), hang_seconds=0)
        faults(partial(scenario, 1024), "hang", hang_seconds=0)

    def test_a_query_from_another_thread_invalidates_a_capture_unless_it_is_relaxed(self) -> None:
        def scenario(mode: int, machine: Machine) -> None:
            def query() -> None:
                machine.use(0)
                machine.call("cuThreadExchangeStreamCaptureMode", byref(ctypes.c_int(mode)))
                machine.call("cuStreamQuery", None)

            machine.cuda.standin_set_capturing(0, ctypes.c_uint64(1))
            (thread := threading.Thread(target=query)).start()
            thread.join()

        passes(partial(scenario, RELAXED_MODE))
        faults(partial(scenario, GLOBAL_MODE), "a query has invalidated")


class Memory(unittest.TestCase):
    def test_a_free_on_another_stream_is_a_use_after_free(self) -> None:
        def scenario(machine: Machine) -> None:
            x, y, other = machine.empty(), machine.empty(), machine.stream()
            machine.launch("copy", x, y)
            machine.call("cuMemFreeAsync", x, other)
            machine.call("cuStreamSynchronize", other)
            machine.read(y)

        faults(scenario, "freed or was never allocated")

    def test_the_host_cannot_read_device_memory(self) -> None:
        faults(lambda m: ctypes.string_at(m.ramp(), 4), "host code touched device memory")

    def test_a_copy_stays_in_its_allocation(self) -> None:
        faults(lambda m: m.read(m.make("cuMemAlloc_v2", c_size_t(511))), "out of bounds")

    def test_memory_runs_out_at_the_cap_and_comes_back(self) -> None:
        def scenario(machine: Machine) -> None:
            x = machine.empty()
            assert machine.cuda.cuMemAlloc_v2(byref(c_void_p()), BYTES) == 2
            machine.call("cuMemFree_v2", x)
            machine.empty()

        passes(scenario, memory=1000)


class Launches(unittest.TestCase):
    def test_stale_ptx_is_reported(self) -> None:
        for types in ["u64 u64 u32", "u64 u64 u64 u32"]:
            faults(
                partial(lambda t, m: m.launch("copy", m.ramp(), m.empty(), types=t), types), "stale"
            )

    def test_a_pointer_to_another_device_or_to_the_host_is_reported(self) -> None:
        def scenario(machine: Machine) -> None:
            x = machine.ramp()
            machine.use(1)
            machine.launch("copy", x, machine.empty())

        faults(scenario, "argument 0 of copy on device 1", "allocation on device 0")
        faults(lambda m: m.launch("copy", m.ramp(), c_void_p(id(m))), "argument 1", "not device")

    def test_launch_bounds_hold(self) -> None:
        _, report = run(lambda m: m.launch("copy", m.ramp(), m.empty(), threads=257))
        self.assertIn("cuLaunchKernel gave 1", report)

    def test_counts_are_the_same_when_nothing_runs(self) -> None:
        def scenario(expected: list[float], machine: Machine) -> None:
            x, y = machine.ramp(), machine.empty()
            machine.launch("copy", x, y)
            assert machine.read(y) == expected
            counts = {"launches": 1, "syncs": 1, "allocations": 2, "copies": 2, "bytes": 1024}
            counts |= {"kernels": 1, "uploaded_bytes": 512}
            assert (machine.counters(0), machine.counters(1)) == (counts, {})

        passes(partial(scenario, RAMP))
        passes(partial(scenario, [0.0] * COUNT), execute=0)


class Nccl(unittest.TestCase):
    def test_a_collective_waits_for_every_rank(self) -> None:
        def scenario(machine: Machine) -> None:
            ranks = connect(machine)
            all_reduce(machine, ranks, 0, COUNT)
            assert machine.cuda.cuStreamQuery(None) == NOT_READY
            assert machine.read(all_reduce(machine, ranks, 1, COUNT)) == [2 * x for x in RAMP]

        passes(scenario)

    def test_different_counts_are_reported(self) -> None:
        def scenario(machine: Machine) -> None:
            ranks = connect(machine)
            all_reduce(machine, ranks, 0, COUNT)
            machine.read(all_reduce(machine, ranks, 1, COUNT - 1))

        faults(scenario, "ranks disagree")

    def test_a_blocking_wait_for_an_absent_peer_is_a_hang(self) -> None:
        faults(lambda m: m.read(all_reduce(m, connect(m), 0, COUNT)), "hang", hang_seconds=0)
