"""The stand-in's NVRTC compiles the source that it is given, once."""

import os
import subprocess
import sys
import tempfile
import unittest
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from machine import COUNT, OPTIONS, Machine, build, faults, passes, run


def kernel(body: str) -> str:
    return f"""constexpr int WARPS = 2;
extern "C" __global__ void __launch_bounds__((WARPS) * 32, 2)
kernel(float* x, float* y, int n, int bug) {{
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    {body}
}}"""


def result(machine: Machine, body: str, threads: int = 64) -> list[float]:
    y = machine.empty()
    machine.launch("kernel", machine.ramp(), y, threads=threads, source=kernel(body))
    return machine.read(y)


def shared_object(cubin: bytes) -> Path:
    return Path(cubin.decode().partition(":")[2].rstrip("\0"))


class Nvrtc(unittest.TestCase):
    def test_kernels_of_one_name_stay_apart_on_each_device(self) -> None:
        def scenario(machine: Machine) -> None:
            for device, value in [(0, 1), (0, 2), (1, 1), (0, 1)]:
                machine.use(device)
                assert result(machine, f"y[i] = {value};") == [value] * COUNT
            assert machine.counters()["compilations"] == 4

        passes(scenario)

    def test_another_modules_shared_memory_does_not_hide_an_overrun(self) -> None:
        def scenario(machine: Machine) -> None:
            body = "__shared__ float {}[{}]; float* at = {}; y[i] = at[threadIdx.x + {}] = 1;"
            for name, size, offset in [("small", 64, 0), ("large", 128, 1), ("small", 64, 1)]:
                result(machine, body.format(name, size, name, offset))

        faults(scenario, "out-of-bounds write", "byte 256 of the shared variable `small`")

    def test_it_loads_with_the_driver_even_after_another_nvrtc(self) -> None:
        script = (
            "import ctypes, sys; ctypes.CDLL(sys.argv[1]); ctypes.CDLL(sys.argv[2]).nvrtcVersion"
        )
        with tempfile.NamedTemporaryFile() as other:
            empty = ["g++", "-shared", "-Wl,-soname,libnvrtc.so.12", "-xc++", os.devnull]
            subprocess.check_call([*empty, "-o", other.name])
            subprocess.check_call(
                [sys.executable, "-c", script, other.name, build() / "libcuda.so"]
            )

    def test_launch_bounds_hold(self) -> None:
        _, report = run(lambda machine: result(machine, "y[i] = 1;", threads=65))
        self.assertIn("cuLaunchKernel gave 1", report)

    def test_errors_are_in_the_log(self) -> None:
        def log(source: str, options: str = OPTIONS) -> str:
            return run(lambda machine: machine.compile(source, options))[1]

        self.assertRegex(log(kernel("y[i] = undeclared;")), r"\.cu:5:\d+: error: .undeclared")
        self.assertIn("no include path", log("#include <cstdint>"))
        self.assertIn("one instruction in each", log(kernel('asm("first; second;");')))
        self.assertIn("--fmad=false", log(kernel(""), OPTIONS.replace("false", "true")))

    def test_threads_that_compile_one_source_share_one_file(self) -> None:
        def scenario(machine: Machine) -> None:
            source = kernel(f"// {uuid.uuid4()}")

            def inode(_: int) -> int:
                return shared_object(machine.compile(source)).stat().st_ino

            with ThreadPoolExecutor(4) as pool:
                assert len(set(pool.map(inode, range(8)))) == 1

        passes(scenario)

    def test_sources_are_kept_and_counted_when_nothing_runs(self) -> None:
        def scenario(machine: Machine) -> None:
            os.environ["STANDIN_KEEP_SOURCES"] = folder
            for body in bodies * 2:
                result(machine, body)
            assert machine.counters()["launches"] == machine.counters()["compilations"] == 4

        bodies = ["this is not compiled", "y[i] = 1;"]
        with tempfile.TemporaryDirectory() as folder:
            passes(scenario, execute=0)
            kept = sorted(path.read_text() for path in Path(folder).iterdir())
        self.assertEqual(kept, list(map(kernel, bodies)))
