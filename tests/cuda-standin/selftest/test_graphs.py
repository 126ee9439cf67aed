"""Bugs in the host's use of graphs show."""

import ctypes
import math
import unittest
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import partial

from machine import COUNT, RAMP, Machine, faults, passes

INVALID_VALUE, OUT_OF_MEMORY = 1, 2
ZEROS = [0.0] * COUNT


class KernelParams(ctypes.Structure):
    _fields_ = [
        ("function", c_void_p),
        ("grid_and_block", c_uint * 6),
        ("shared_bytes", c_uint),
        ("arguments", c_void_p),
        ("rest", c_void_p * 3),
    ]


class MemsetParams(ctypes.Structure):
    _fields_ = [
        ("start", c_void_p),
        ("pitch", c_size_t),
        ("value", c_uint),
        ("element_bytes", c_uint),
        ("width", c_size_t),
        ("height", c_size_t),
    ]


class Graph:
    def __init__(self, machine: Machine) -> None:
        self.machine, self.handle = machine, machine.make("cuGraphCreate", 0)

    def add(self, name: str, after: tuple[c_void_p, ...], *rest: object) -> c_void_p:
        nodes = (c_void_p * len(after))(*after)
        return self.machine.make(name, self.handle, nodes, c_size_t(len(after)), *rest)

    def copy(self, x: c_void_p, y: c_void_p, *after: c_void_p) -> c_void_p:
        values = [c_void_p(x.value), c_void_p(y.value), c_int(COUNT), c_int(0)]
        arguments = (c_void_p * 4)(*map(ctypes.addressof, values))
        function = self.machine.function("copy")
        params = KernelParams(function, (2, 1, 1, 64, 1, 1), 256, ctypes.addressof(arguments))
        node = self.add("cuGraphAddKernelNode_v2", after, byref(params))
        # The driver must have copied them.
        for value in values:
            ctypes.memset(byref(value), 0, ctypes.sizeof(value))
        return node

    def zero(self, x: c_void_p, *after: c_void_p, count: int = COUNT) -> c_void_p:
        params, context = MemsetParams(x, 0, 0, 4, count, 1), self.machine.make("cuCtxGetCurrent")
        return self.add("cuGraphAddMemsetNode", after, byref(params), context)

    def instantiate(self) -> c_void_p:
        instance = self.machine.make("cuGraphInstantiateWithFlags", self.handle, c_uint64(0))
        self.machine.call("cuGraphDestroy", self.handle)
        return instance


def copier(machine: Machine, x: c_void_p, y: c_void_p) -> c_void_p:
    graph = Graph(machine)
    graph.copy(x, y)
    return graph.instantiate()


class Order(unittest.TestCase):
    def test_a_missing_dependency_gives_the_wrong_values(self) -> None:
        def scenario(is_chained: bool, machine: Machine) -> None:
            x, y, graph = machine.ramp(), machine.empty(), Graph(machine)
            copied = graph.copy(x, y)
            graph.zero(x, *[copied] * is_chained)
            machine.call("cuGraphLaunch", graph.instantiate(), None)
            assert (machine.read(x), machine.read(y)) == (ZEROS, RAMP if is_chained else ZEROS)

        passes(partial(scenario, True))
        passes(partial(scenario, False))

    def test_a_launch_runs_late_and_after_the_one_before(self) -> None:
        def scenario(machine: Machine) -> None:
            first, second = machine.stream(), machine.stream()
            y = machine.empty()
            instance = copier(machine, machine.ramp(first), y)
            machine.call("cuGraphLaunch", instance, first)
            assert all(map(math.isnan, machine.read(y, second)))
            machine.call("cuGraphLaunch", instance, second)
            assert machine.read(y, second) == RAMP

        passes(scenario)

    def test_a_dependency_is_a_node_of_the_same_graph_and_is_named_once(self) -> None:
        def scenario(machine: Machine) -> None:
            x, graph = machine.empty(), Graph(machine)
            own, foreign = graph.zero(x), Graph(machine).zero(x)
            for after in [(foreign,), (own, own)]:
                with self.assertRaisesRegex(AssertionError, f"gave {INVALID_VALUE}"):
                    graph.zero(x, *after)

        passes(scenario)


class Lifetimes(unittest.TestCase):
    def test_a_queued_launch_outlives_its_graph_and_a_later_one_is_refused(self) -> None:
        def scenario(machine: Machine) -> None:
            x, y = machine.ramp(), machine.empty()
            before, instance = machine.counters()["bytes"], copier(machine, x, y)
            machine.call("cuGraphLaunch", instance, None)
            machine.call("cuGraphExecDestroy", instance)
            assert machine.cuda.cuGraphLaunch(instance, None) == INVALID_VALUE
            assert machine.counters()["bytes"] > before
            assert machine.read(y) == RAMP
            assert machine.counters()["bytes"] == before

        passes(scenario)

    def test_a_graph_whose_memory_was_freed_is_reported_even_if_nothing_runs(self) -> None:
        def scenario(has_kernel: bool, machine: Machine) -> None:
            x, graph = machine.ramp(), Graph(machine)
            _ = graph.copy(x, machine.empty()) if has_kernel else graph.zero(x)
            instance = graph.instantiate()
            machine.call("cuMemFree_v2", x)
            machine.call("cuGraphLaunch", instance, None)

        faults(partial(scenario, True), "argument 0 of copy", "freed", execute=0)
        faults(partial(scenario, False), "a memset", "freed", execute=0)

    def test_a_memset_stays_in_its_allocation(self) -> None:
        faults(lambda m: Graph(m).zero(m.empty(), count=COUNT + 1), "out of bounds")

    def test_a_graph_belongs_to_its_context(self) -> None:
        def scenario(machine: Machine) -> None:
            instance = copier(machine, machine.ramp(), machine.empty())
            machine.use(1)
            assert machine.cuda.cuGraphLaunch(instance, None) == INVALID_VALUE
            machine.call("cuGraphExecDestroy", instance)

        faults(scenario, "another context")

    def test_instantiation_needs_device_memory(self) -> None:
        def scenario(machine: Machine) -> None:
            graph = Graph(machine)
            graph.zero(machine.empty())
            with self.assertRaisesRegex(AssertionError, f"gave {OUT_OF_MEMORY}"):
                graph.instantiate()
            assert machine.counters()["bytes"] == 4 * COUNT

        passes(scenario, memory=4 * COUNT)


class Counts(unittest.TestCase):
    def test_a_graph_is_one_launch_of_all_its_kernels(self) -> None:
        def scenario(machine: Machine) -> None:
            x, y, graph = machine.ramp(), machine.empty(), Graph(machine)
            graph.copy(y, x, graph.zero(x, graph.copy(x, y)))
            instance = graph.instantiate()
            machine.call("cuGraphUpload", instance, None)
            machine.launch("copy", x, y)
            for _ in range(2):
                machine.call("cuGraphLaunch", instance, None)
            expected = {"launches": 3, "graph_launches": 2, "kernels": 5, "instantiations": 1}
            assert machine.counters().items() >= expected.items()
            assert "memsets" not in machine.counters()

        passes(scenario)
        passes(scenario, execute=0)
