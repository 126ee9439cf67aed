"""The stand-in through ctypes, and a way to watch it end a process."""

import ctypes
import functools
import os
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
COUNT = 128
BYTES = c_size_t(4 * COUNT)
RAMP = [float(i) for i in range(COUNT)]
FAULT = 99
COUNTERS = (
    "launches syncs device_syncs queries allocations copies memsets collectives bytes compilations"
    " kernels graph_launches instantiations uploaded_bytes"
)
OPTIONS = "--std=c++17 --fmad=false --device-as-default-execution-space --gpu-architecture=sm_81"


@functools.cache
def build(*flags: str) -> Path:
    command = [sys.executable, str(HERE.parent / "build.py"), "--kernels", str(HERE), *flags]
    return Path(subprocess.check_output(command, text=True).strip())


class Machine:
    def __init__(self, directory: Path) -> None:
        self.cuda = ctypes.CDLL(str(directory / "libcuda.so.1"))
        self.nccl = ctypes.CDLL(str(directory / "libnccl.so.2"))
        self.nvrtc = ctypes.CDLL(str(directory / "libnvrtc.so.12"))
        self.cuda.standin_traffic.restype = self.cuda.standin_steps.restype = ctypes.c_uint64
        self.call("cuInit", 0)
        self.use(0)

    def call(self, name: str, *arguments: Any) -> None:
        library = {"cu": self.cuda, "nc": self.nccl, "nv": self.nvrtc}[name[:2]]
        status = getattr(library, name)(*arguments)
        assert status == 0, f"{name} gave {status}"

    def make(self, name: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle

    def use(self, device: int) -> None:
        self.call("cuCtxSetCurrent", self.make("cuDevicePrimaryCtxRetain", device))

    def stream(self) -> c_void_p:
        return self.make("cuStreamCreate", 1)

    def empty(self) -> c_void_p:
        return self.make("cuMemAlloc_v2", BYTES)

    def ramp(self, stream: c_void_p | None = None) -> c_void_p:
        memory = self.empty()
        self.call("cuMemcpyHtoDAsync_v2", memory, (c_float * COUNT)(*RAMP), BYTES, stream)
        return memory

    def read(self, memory: c_void_p, stream: c_void_p | None = None) -> list[float]:
        values = (c_float * COUNT)()
        self.call("cuMemcpyDtoHAsync_v2", values, memory, BYTES, stream)
        return list(values)

    def compile(self, source: str, options: str = OPTIONS) -> bytes:
        """Returns the cubin, or fails with the compiler's log."""
        program = self.make("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, None, None)
        words = options.encode().split()
        texts = (ctypes.c_char_p * len(words))(*words)
        status = self.nvrtc.nvrtcCompileProgram(program, len(words), texts)
        output, size = "ProgramLog" if status else "CUBIN", c_size_t()
        self.call(f"nvrtcGet{output}Size", program, byref(size))
        text = ctypes.create_string_buffer(size.value)
        self.call(f"nvrtcGet{output}", program, text)
        assert status == 0, text.value.decode()
        return text.raw

    def function(
        self, name: str, types: str = "u64 u64 u32 u32", source: str | None = None
    ) -> c_void_p:
        """A kernel of planted.cu as PTX, or one that NVRTC compiles from `source`."""
        parameters = ",".join(f".param .{kind} p" for kind in types.split())
        ptx = f".version 8.1\n.visible .entry {name}({parameters})\n.maxntid 256, 1, 1\n{{}}"
        module = self.make("cuModuleLoadData", self.compile(source) if source else ptx.encode())
        return self.make("cuModuleGetFunction", module, name.encode())

    def launch(
        self,
        name: str,
        x: c_void_p,
        y: c_void_p,
        bug: int = 0,
        stream: c_void_p | None = None,
        types: str = "u64 u64 u32 u32",
        threads: int = 64,
        source: str | None = None,
    ) -> None:
        function = self.function(name, types, source)
        values = [x, y, c_int(COUNT), c_int(bug)]
        arguments = (c_void_p * 4)(*map(ctypes.addressof, values))
        self.call("cuLaunchKernel", function, 2, 1, 1, threads, 1, 1, 256, stream, arguments, None)

    def traffic(self, least_allocation_bytes: int = 0, device: int = 0) -> int:
        return int(self.cuda.standin_traffic(device, ctypes.c_uint64(least_allocation_bytes)))

    def steps(self, device: int = 0) -> int:
        return int(self.cuda.standin_steps(device))

    def counters(self, device: int = 0) -> dict[str, int]:
        values = (ctypes.c_uint64 * len(COUNTERS.split()))()
        self.cuda.standin_counters(device, values)
        return {name: n for name, n in zip(COUNTERS.split(), values, strict=True) if n}


def run(scenario: Callable[[Machine], object], *flags: str, **settings: int) -> tuple[int, str]:
    """Runs a scenario in a child process, and returns its status and what it reported."""
    directory = build(*flags)
    with tempfile.TemporaryFile("w+") as report:
        if (child := os.fork()) == 0:
            os.dup2(report.fileno(), 2)
            os.environ.update({f"STANDIN_{key.upper()}": str(n) for key, n in settings.items()})
            try:
                scenario(Machine(directory))
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        report.seek(0)
        return status, report.read()


def passes(scenario: Callable[[Machine], object], *flags: str, **settings: int) -> None:
    status, report = run(scenario, *flags, **settings)
    assert status == 0, report


def faults(scenario: Callable[[Machine], object], *words: str, **settings: int) -> None:
    status, report = run(scenario, **settings)
    assert status == FAULT and all(word in report for word in words), f"{status}: {report}"
