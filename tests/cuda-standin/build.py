#!/usr/bin/env python3
"""Builds the CUDA stand-in, and prints the directory to put on LD_LIBRARY_PATH."""

import argparse
import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from translate import Untranslatable, translate

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CACHE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve() / "cuda-standin"

# x86-64-v3 has the fused multiply-add and the half conversions that kernels lean on.
COMMON = ["-std=c++17", "-fPIC", "-fno-plt", "-march=x86-64-v3", "-fvisibility=hidden"]
LIBRARY = [*COMMON, "-O2", "-Wall", "-Wextra", "-fcf-protection=none", "-shared"]
KERNEL = [
    *COMMON,
    *["-O1", "-g1", "-w", "-fno-builtin", "-fno-exceptions", "-fno-threadsafe-statics"],
    *["-fno-strict-aliasing", "-fwrapv", "-ffp-contract=off", "-fno-math-errno"],
]
# Only the instrumentation is used. driver/checks.cc takes the place of the sanitizers' runtimes.
CHECKED = [
    "-fsanitize=thread,bounds,alignment,shift-exponent,integer-divide-by-zero",
    "--param=tsan-distinguish-volatile=1",
    "--param=tsan-instrument-func-entry-exit=0",
]


def gxx(*arguments: str | Path, source: str | None = None) -> str:
    command = ["g++", *map(str, arguments)]
    return subprocess.run(
        command, input=source, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def cached(path: Path, inputs: Iterable[str | Path], make: Callable[[Path], object]) -> Path:
    """Makes `path` again if its inputs have changed. A process that has it loaded is unharmed."""
    digest = hashlib.sha256()
    for item in inputs:
        digest.update(item.read_bytes() if isinstance(item, Path) else item.encode())
    stamp, draft = Path(f"{path}.sha256"), Path(f"{path}.new")
    if not (path.exists() and stamp.exists() and stamp.read_text() == digest.hexdigest()):
        make(draft)
        draft.replace(path)
        stamp.write_text(digest.hexdigest())
    return path


def files(directory: Path, *patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in directory.glob(pattern))


def library(name: str, folder: str, *linked: Path) -> Path:
    # As one unit, which reads the standard headers once.
    unit = "".join(f'#include "{path}"\n' for path in files(HERE / folder, "*.cc"))
    flags = [*LIBRARY, f"-Wl,-soname,{name}", "-Wl,-rpath,$ORIGIN", "-Wl,-z,nodelete"]
    return cached(
        CACHE / name,
        [*flags, *files(HERE, "*.h", "driver/*.h", f"{folder}/*")],
        lambda out: gxx(*flags, "-xc++", "-", "-xnone", *linked, "-o", out, source=unit),
    )


def kernel_object(unit: Path, flags: list[str], directory: Path) -> Path:
    source = gxx(*KERNEL, "-E", "-xc++", "-include", HERE / "device/device.h", unit)
    return cached(
        directory / f"{unit.stem}.o",
        [*flags, source, HERE / "translate.py"],
        lambda out: gxx(*flags, "-c", "-xc++-cpp-output", "-", "-o", out, source=translate(source)),
    )


def units(kernels: Path) -> list[Path]:
    """The .cu files that no other file includes."""
    sources = files(kernels, "*.cu")
    text = "".join(path.read_text() for path in sources)
    included = re.findall(r'#include "(.*)"', text)
    return [path for path in sources if path.name not in included]


def build(kernels: Path, is_checked: bool) -> Path:
    directory = CACHE / f"{kernels.name}-{'checked' if is_checked else 'plain'}"
    directory.mkdir(exist_ok=True)
    flags = KERNEL + CHECKED if is_checked else KERNEL
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiling = pool.map(lambda unit: kernel_object(unit, flags, directory), units(kernels))
        driver = library("libcuda.so.1", "driver")
        nccl = library("libnccl.so.2", "nccl", driver)
        objects = list(compiling)
    cached(
        directory / "kernels.so",
        objects,
        lambda out: gxx("-shared", "-Wl,--no-undefined", *objects, driver, "-o", out),
    )
    for target in [driver, nccl]:
        if not (directory / target.name).is_symlink():
            (directory / target.name).symlink_to(Path("..") / target.name)
    # cudarc asks for libcuda.so first. Once this is loaded, that can't find a real driver.
    alias = ["-shared", "-Wl,-soname,libcuda.so,-rpath,$ORIGIN,--no-as-needed"]
    cached(directory / "libcuda.so", alias, lambda out: gxx(*alias, driver, "-o", out))
    return directory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plain", action="store_true", help="leave out the checks, for speed")
    parser.add_argument("--kernels", type=Path, default=ROOT / "host/src/backend/cuda/kernels")
    arguments = parser.parse_args()
    if shutil.which("g++") is None:
        sys.exit("the CUDA stand-in needs g++ 12 or later")
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            print(build(arguments.kernels.resolve(), not arguments.plain))
        except (Untranslatable, subprocess.CalledProcessError) as error:
            sys.exit(f"the CUDA stand-in did not build: {error}")


if __name__ == "__main__":
    main()
