"""Compiles the kernels with NVRTC. Run it through `build`, which installs that."""

import argparse
import ctypes
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
PTX = HERE / "kernels.ptx"
# The driver compiles this for the GPU at hand.
OLDEST = "compute_70"
SPILL_FREE = ["sm_80", "sm_90"]
# Without contraction, arithmetic rounds as it does on the CPU.
OPTIONS = [
    "--std=c++17",
    "--device-as-default-execution-space",
    "--fmad=false",
    f"--include-path={HERE}",
]
ASSEMBLER = [f"--ptxas-options={option}" for option in ("-v", "-warn-spills", "-Werror")]


def compile_for(nvrtc: ctypes.CDLL, target: str, options: list[str]) -> tuple[bytes, str]:
    """Returns the PTX and the log, or exits on an error or a warning."""
    program = ctypes.c_void_p()
    source = (HERE / "mod.cu").read_bytes()
    if nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"mod.cu", 0, None, None):
        sys.exit("NVRTC can't create a program")

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    words = [word.encode() for word in [f"--gpu-architecture={target}", *OPTIONS, *options]]
    status = nvrtc.nvrtcCompileProgram(program, len(words), (ctypes.c_char_p * len(words))(*words))
    log = fetch("ProgramLog").decode()
    if status or "warning" in log:
        sys.exit(f"{log}\nthe kernels don't compile cleanly for {target}")
    return fetch("PTX"), log


def report(target: str, log: str) -> None:
    """Prints each kernel's registers, and exits unless the assembler saw no spills."""
    pattern = r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    kernels = sorted(re.findall(pattern, log, re.DOTALL))
    if not kernels or any(spilled != "0" for _, spilled, _ in kernels):
        sys.exit(f"{log}\nthe kernels spill registers on {target}")
    print(f"{target} registers:", ", ".join(f"{name} {used}" for name, _, used in kernels))


def main() -> None:
    parser = argparse.ArgumentParser(prog="build", description=__doc__)
    parser.add_argument("nvrtc", help=argparse.SUPPRESS)
    parser.add_argument("--check", action="store_true", help="fail if kernels.ptx is stale")
    arguments = parser.parse_args()
    nvrtc = ctypes.CDLL(arguments.nvrtc)

    ptx, _ = compile_for(nvrtc, OLDEST, [])
    if not arguments.check:
        PTX.write_bytes(ptx)
    elif ptx != PTX.read_bytes():
        sys.exit(f"{PTX.name} is stale; run {HERE / 'build'} and commit the result")
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda target: compile_for(nvrtc, target, ASSEMBLER), SPILL_FREE)
        for target, (_, log) in zip(SPILL_FREE, results, strict=True):
            report(target, log)


if __name__ == "__main__":
    main()
