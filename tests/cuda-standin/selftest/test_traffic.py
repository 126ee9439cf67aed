"""The counts of bytes moved and of steps taken are exact."""

import unittest
from ctypes import c_size_t

from machine import BYTES, COUNT, FAULT, Machine, passes, run

SIZE = BYTES.value


class Traffic(unittest.TestCase):
    def test_loads_and_stores_count_but_shared_memory_and_the_host_do_not(self) -> None:
        def scenario(machine: Machine) -> None:
            for launches, name in enumerate(["copy", "copy_vectors", "reverse"], 1):
                y = machine.empty()
                machine.launch(name, machine.ramp(), y)
                assert machine.traffic() == launches * 2 * SIZE, machine.traffic()
                machine.read(y)
            assert machine.traffic(device=1) == 0

        passes(scenario)

    def test_a_struct_that_a_call_takes_or_returns_counts(self) -> None:
        source = """
            struct alignas(16) Quad { float at[4]; };
            [[gnu::noipa]] Quad same(Quad quad) { return quad; }
            extern "C" __global__ void kernel(const Quad* x, Quad* y, int n, int) {
                if (!blockIdx.x && threadIdx.x < n / 4) y[threadIdx.x] = same(x[threadIdx.x]);
            }"""

        def scenario(machine: Machine) -> None:
            machine.launch("kernel", machine.ramp(), machine.empty(), source=source)
            assert machine.traffic() == 2 * SIZE, machine.traffic()

        passes(scenario)

    def test_each_allocation_counts_by_its_size_even_once_it_is_freed(self) -> None:
        def scenario(machine: Machine) -> None:
            small, large = machine.ramp(), machine.make("cuMemAlloc_v2", c_size_t(10_000))
            machine.call("cuMemsetD8Async", large, 0, c_size_t(9_000), None)
            machine.call("cuMemcpyDtoDAsync_v2", large, small, c_size_t(100), None)
            machine.launch("copy", small, large)
            machine.call("cuMemFree_v2", large)
            in_large, in_small = 9_100 + SIZE, 100 + SIZE
            totals = [machine.traffic(least) for least in [SIZE, SIZE + 1, 10_000, 10_001]]
            assert totals == [in_large + in_small, in_large, in_large, 0], totals

        passes(scenario)

    def test_steps_are_accesses_barriers_and_warp_operations(self) -> None:
        def scenario(machine: Machine) -> None:
            # Both load and store once in device memory. Then come shared accesses and waits.
            for name, each in [("reverse", 2 + 3 + 2), ("swap_neighbours", 2 + 2 + 1)]:
                before = machine.steps()
                machine.launch(name, machine.ramp(), machine.empty())
                assert machine.steps() - before == each * COUNT, machine.steps() - before
            assert machine.steps(device=1) == 0

        passes(scenario)

    def test_asking_where_nothing_is_counted_is_a_fault(self) -> None:
        def scenario(machine: Machine) -> None:
            machine.launch("copy", machine.ramp(), machine.empty())
            machine.traffic()

        for status, report in [run(scenario, "--plain"), run(scenario, execute=0)]:
            self.assertEqual((status, "only counted" in report), (FAULT, True), report)
