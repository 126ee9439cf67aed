"""Kernels give the right values, and each bug planted in them is reported."""

import re
import unittest
from functools import partial
from itertools import product
from pathlib import Path

from machine import COUNT, HERE, RAMP, Machine, faults, passes, run

SOURCE = (HERE / "planted.cu").read_text()
REVERSED = [float(i ^ 63) for i in range(COUNT)]
RIGHT = {
    "copy": RAMP,
    "copy_vectors": RAMP,
    "local_array": RAMP,
    "reverse": REVERSED,
    "reverse_dynamic": REVERSED,
    "swap_neighbours": [i ^ 1 for i in range(COUNT)],
    "divergent": [32] * COUNT,
    "warp_sums": [
        sum(range(i & -32, (i | 31) + 1)) + (i % 32 + 1) + 11 + min(i + 1, i | 15)
        for i in range(COUNT)
    ],
    "tensor_cores": [
        0.5 + sum(8 * (8 + i % 32 // 4) + k for k in range(2 * (i % 4) + 1)) for i in range(COUNT)
    ],
    "total": [0] * COUNT,
    "flag": [0] * COUNT,
    "last_block": [1] * 64 + [2] * 64,
    "through_half": [2048 + 2 * round(i / 2) for i in range(COUNT)],
}
PLANTED = {
    ("copy", 1): "out-of-bounds write of 4 bytes at byte 512 of",
    ("copy", 2): "out-of-bounds read of 4 bytes at byte -4 of",
    ("copy", 3): "uninitialised read of 4 bytes at byte 4 of",
    ("copy", 4): "0x40, which is not device memory",
    ("copy_vectors", 1): "misaligned access to byte 4 of",
    ("local_array", 1): "out-of-bounds index",
    ("reverse", 1): "uninitialised read of byte 252 of the shared variable `tile`",
    ("reverse", 2): "race: a read of byte 124 of the shared variable `tile`",
    ("reverse", 3): "uninitialised read of byte 252 of the shared variable `tile`",
    ("reverse", 4): "out-of-bounds write of 4 bytes at byte 256 of the shared variable `tile`",
    ("reverse_dynamic", 1): "at byte 256 of dynamic shared memory",
    ("swap_neighbours", 1): "uninitialised read of byte 1 of the shared variable `bytes`",
    ("swap_neighbours", 2): "uninitialised read of byte 32 of the shared variable `bytes`",
    ("divergent", 1): "divergent barrier",
    ("divergent", 2): "deadlock",
    ("divergent", 3): "mask leaves out the calling lane",
    ("tensor_cores", 1): "lacks some of its warp's lanes",
    ("total", 1): "and a write by thread 0",
    ("total", 2): "and a write by another block",
    ("total", 3): "race: a write of byte 0 of an allocation on device 0 (512 bytes) and a read",
    ("flag", 1): "race: a write of byte 0 of an allocation on device 0 (512 bytes) and a write",
    ("last_block", 1): "and a write by another block",
}


def compute(name: str, bug: int, machine: Machine, source: str | None = None) -> None:
    x, y = machine.ramp(), machine.empty()
    machine.launch(name, x, y, bug, source=source)
    assert machine.read(y) == RIGHT[name], machine.read(y)
    assert name != "total" or machine.read(x)[0] == COUNT


class Kernels(unittest.TestCase):
    def test_right_kernels_give_the_right_values(self) -> None:
        for name in RIGHT:
            for flags, source in product([(), ("--plain",)], [None, SOURCE]):
                with self.subTest(kernel=name, flags=flags, is_from_nvrtc=bool(source)):
                    passes(partial(compute, name, 0, source=source), *flags)

    def test_each_planted_bug_is_reported(self) -> None:
        for ((name, bug), report), source in product(PLANTED.items(), [None, SOURCE]):
            with self.subTest(kernel=name, bug=bug, is_from_nvrtc=bool(source)):
                faults(partial(compute, name, bug, source=source), report, f"in kernel {name},")

    def test_a_report_names_the_source_line(self) -> None:
        line = 1 + SOURCE[: SOURCE.index("place[threadIdx.x")].count("\n")
        faults(partial(compute, "reverse", 4), f"planted.cu:{line}")
        _, report = run(partial(compute, "reverse", 4, source=SOURCE))
        saved = re.findall(rf" at (/.*\.cu):{line}\b", report)
        self.assertEqual([Path(path).read_text() for path in saved[:1]], [SOURCE], report)
