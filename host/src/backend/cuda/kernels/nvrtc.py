"""NVRTC, for scripts that `with-nvrtc` runs."""

import ctypes
import re
import struct
import sys
from dataclasses import dataclass

LIBRARY = ctypes.CDLL("libnvrtc.so.12")
# As in ../nvrtc.rs.
OPTIONS = ["--std=c++17", "--device-as-default-execution-space", "--fmad=false"]
INSTRUCTION_BYTES = 16


@dataclass(frozen=True)
class Cost:
    registers: int
    spilled_bytes: int
    instructions: int


@dataclass(frozen=True)
class Compiled:
    ptx: bytes
    cubin: bytes
    log: str

    def costs(self) -> dict[str, Cost]:
        """By kernel, for a real architecture."""
        pattern = r"entry function '(\w+)'.*?(\d+) bytes spill stores.*?Used (\d+) registers"
        sizes = section_sizes(self.cubin)
        return {
            name: Cost(int(used), int(spilled), sizes[f".text.{name}"] // INSTRUCTION_BYTES)
            for name, spilled, used in sorted(re.findall(pattern, self.log, re.DOTALL))
        }


def section_sizes(elf: bytes) -> dict[str, int]:
    (start,) = struct.unpack_from("<Q", elf, 0x28)
    stride, count, of_names = struct.unpack_from("<HHH", elf, 0x3A)
    headers = [struct.unpack_from("<I20xQQ", elf, start + at * stride) for at in range(count)]
    names = elf[headers[of_names][1] :]
    return {names[name : names.index(0, name)].decode(): size for name, _, size in headers}


def compile_for(target: str, source: bytes, *options: str) -> Compiled:
    """Exits with the log if the source doesn't compile."""
    program = ctypes.c_void_p()
    if LIBRARY.nvrtcCreateProgram(ctypes.byref(program), source, b"mod.cu", 0, None, None):
        sys.exit("NVRTC can't create a program")

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(LIBRARY, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(LIBRARY, f"nvrtcGet{what}")(program, text)
        return text.raw

    verbose = ["--ptxas-options=-v"] if target.startswith("sm_") else []
    words = [f"--gpu-architecture={target}", *OPTIONS, *verbose, *options]
    array = (ctypes.c_char_p * len(words))(*[word.encode() for word in words])
    status = LIBRARY.nvrtcCompileProgram(program, len(words), array)
    log = fetch("ProgramLog").rstrip(b"\0").decode()
    if status:
        sys.exit(f"{log}\nthe source doesn't compile for {target}")
    return Compiled(fetch("PTX").rstrip(b"\0"), fetch("CUBIN"), log)
