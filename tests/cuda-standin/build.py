#!/usr/bin/env python3
"""Builds the CUDA stand-in, and prints the directory to put on LD_LIBRARY_PATH."""

import argparse
import fcntl
import hashlib
import os
import re
import shlex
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
    # Without a temporary, a struct that a call takes or returns is moved with no instrumentation.
    "-fno-elide-constructors",
]
# For the kernels that are compiled as tests run. These passes take an eighth of the time, and gain
# little in code that calls a check at each access. Without tree-pta, kernels run half as fast.
SLOW_PASSES = """
    branch-count-reg combine-stack-adjustments compare-elim cprop-registers dse forward-propagate
    if-conversion if-conversion2 ivopts move-loop-invariants reorder-blocks shrink-wrap
    split-wide-types thread-jumps tree-bit-ccp tree-reassoc tree-sink tree-slsr
"""
QUICK = [
    *(f"-fno-{name}" for name in SLOW_PASSES.split()),
    *["-fira-region=one", "-fira-algorithm=priority"],
]
# A few runs of the whole test suite. Each change to the generator makes a new set.
MOST_COMPILED = 12_000
# Under the real soname, a real NVRTC that was loaded first would take the place of ours.
SONAMES = {"libnvrtc.so.12": "libnvrtc.so.12.standin"}


def gxx(*arguments: str | Path, source: str | None = None) -> str:
    command = ["g++", *map(str, arguments)]
    return subprocess.run(
        command, input=source, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def digest(inputs: Iterable[str | Path]) -> str:
    parts = (item.read_bytes() if isinstance(item, Path) else item.encode() for item in inputs)
    return hashlib.sha256(b"".join(parts)).hexdigest()


def cached(path: Path, inputs: Iterable[str | Path], make: Callable[[Path], object]) -> Path:
    """Makes `path` again if its inputs have changed. A process that has it loaded is unharmed."""
    stamp, draft, wanted = Path(f"{path}.sha256"), Path(f"{path}.new"), digest(inputs)
    if not (path.exists() and stamp.exists() and stamp.read_text() == wanted):
        make(draft)
        draft.replace(path)
        stamp.write_text(wanted)
    return path


def files(directory: Path, *patterns: str) -> list[Path]:
    return sorted(path for pattern in patterns for path in directory.glob(pattern))


def library(name: str, folder: str, *linked: Path) -> Path:
    # As one unit, which reads the standard headers once.
    unit = "".join(f'#include "{path}"\n' for path in files(HERE / folder, "*.cc"))
    soname = SONAMES.get(name, name)
    flags = [*LIBRARY, f"-Wl,-soname,{soname}", "-Wl,-rpath,$ORIGIN", "-Wl,-z,nodelete"]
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


def compile_script(flags: list[str], driver: Path) -> str:
    """What the stand-in's NVRTC runs to turn `$1.cu` into `$1.so`.

    Tests compile thousands of kernels, so the stages overlap in one pipeline, Python starts
    bare, and the linker reads no system library: the driver's own dependencies supply those.
    """
    headers = files(HERE, "*.h", "device/*.h")
    preprocess = ["g++", *KERNEL, "-E", "-nostdinc", "-include", str(HERE / "device/device.h")]
    rewrite = [sys.executable, "-I", "-S", "-X", "utf8", str(HERE / "translate.py")]
    generate = ["g++", *flags, "-pipe", "-c", "-xc++-cpp-output", "-"]
    link = [shutil.which("ld.gold") or "ld", "-shared", str(driver)]
    return f"""# {digest([gxx("--version"), *headers, HERE / "translate.py"])}
set -eo pipefail
trap 'rm -f "$1.o"' EXIT
{shlex.join(preprocess)} -xc++ "$1.cu" |
    {shlex.join(rewrite)} |
    {shlex.join(generate)} -o "$1.o"
{shlex.join(link)} "$1.o" -o "$1.new"
mv "$1.new" "$1.so"
"""


def forget_old_kernels(folder: Path) -> None:
    if folder.is_dir() and len(os.listdir(folder)) > 2 * MOST_COMPILED:
        by_last_use = sorted(folder.glob("*.cu"), key=lambda source: source.stat().st_mtime)
        for source in by_last_use[: -MOST_COMPILED // 2]:
            source.with_suffix(".so").unlink(missing_ok=True)
            source.unlink()


def gather(directory: Path, libraries: list[Path], others: list[Path]) -> None:
    """Fills a directory for LD_LIBRARY_PATH. Loading its libcuda.so loads all of `libraries`."""
    directory.mkdir(exist_ok=True)
    for target in libraries + others:
        for name in {target.name, SONAMES.get(target.name, target.name)}:
            if not (directory / name).is_symlink():
                (directory / name).symlink_to(os.path.relpath(target, directory))
    # cudarc asks for libcuda.so first. Once this is loaded, that can't find a real driver.
    alias = ["-shared", "-Wl,-soname,libcuda.so,-rpath,$ORIGIN,--no-as-needed"]
    inputs: list[str | Path] = [*alias, *libraries]
    cached(directory / "libcuda.so", inputs, lambda out: gxx(*inputs, "-o", out))


def build(kernels: Path, is_checked: bool) -> Path:
    directory = CACHE / f"{kernels.name}-{'checked' if is_checked else 'plain'}"
    directory.mkdir(exist_ok=True)
    flags = KERNEL + CHECKED if is_checked else KERNEL
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiling = pool.map(lambda unit: kernel_object(unit, flags, directory), units(kernels))
        driver = library("libcuda.so.1", "driver")
        nccl = library("libnccl.so.2", "nccl", driver)
        nvrtc = library("libnvrtc.so.12", "nvrtc", driver)
        objects = list(compiling)
    embedded = cached(
        directory / "kernels.so",
        objects,
        lambda out: gxx("-shared", "-Wl,--no-undefined", *objects, driver, "-o", out),
    )
    script = compile_script(flags + QUICK if is_checked else flags, driver)
    cached(directory / "compile", [script], lambda out: out.write_text(script))
    forget_old_kernels(directory / "compiled")
    gather(directory, [driver, nvrtc], [nccl])
    gather(directory / "without-nvrtc", [driver], [nccl, embedded])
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
