#!/usr/bin/env python3
"""Builds target/gradhook-gpu.tar.gz, which tests and times gradhook on a machine with a GPU."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()
BUNDLE = TARGET / "gradhook-gpu"
LARGEST_MIB = 55
# The others go into the bundle's folder `gpu`.
TOP_SCRIPTS = [HERE / "run.py", HERE / "runner.py"]

# By the kind and the name of Cargo's target, and whether it is built as a test.
PLACES = {
    ("bin", "gradhook", False): "bin/gradhook",
    ("lib", "gradhook", True): "bin/library-tests",
    ("test", "cuda", True): "bin/cuda-tests",
    ("cdylib", "_native", False): "gradhook/_native.abi3.so",
}


def cargo(*arguments: str) -> None:
    """Builds, and puts what the bundle needs in its place."""
    command = [
        "cargo",
        *arguments,
        "--locked",
        "--release",
        "--message-format=json-render-diagnostics",
    ]
    for line in subprocess.check_output(command, cwd=ROOT, text=True).splitlines():
        built = json.loads(line)
        if built["reason"] != "compiler-artifact":
            continue
        target = built["target"]
        if place := PLACES.get((target["kind"][0], target["name"], built["profile"]["test"])):
            subprocess.check_call(["strip", "-o", BUNDLE / place, built["filenames"][0]])


def copy_sources() -> None:
    shutil.rmtree(BUNDLE, ignore_errors=True)
    (BUNDLE / "bin").mkdir(parents=True)
    generated = shutil.ignore_patterns("__pycache__", "*.so")
    shutil.copytree(ROOT / "host/python/gradhook", BUNDLE / "gradhook", ignore=generated)
    shutil.copytree(ROOT / "benchmarks", BUNDLE / "benchmarks", ignore=generated)
    scripts = [
        f"gpu/{path.name}"
        for path in HERE.glob("*.py")
        if path not in [*TOP_SCRIPTS, HERE / "build.py"]
    ]
    for name in [*scripts, "vectors/resnet50.json", "vectors/gpt2.json"]:
        (BUNDLE / name).parent.mkdir(exist_ok=True)
        shutil.copy(HERE.parent / name, BUNDLE / name)
    for path in [*TOP_SCRIPTS, ROOT / "LICENSE"]:
        shutil.copy(path, BUNDLE)
    version = ["git", "describe", "--always", "--dirty"]
    commit = subprocess.run(version, cwd=ROOT, capture_output=True, text=True, check=False)
    (BUNDLE / "COMMIT").write_text(commit.stdout.strip() or "unknown")


def pack() -> None:
    archive = BUNDLE.with_suffix(".tar.gz")
    with tarfile.open(archive, "w:gz", compresslevel=6) as tar:
        tar.add(BUNDLE, BUNDLE.name)
    packed = archive.stat().st_size / 2**20
    unpacked = sum(path.stat().st_size for path in BUNDLE.rglob("*")) / 2**20
    print(f"{archive}: {packed:.1f} MiB, and {unpacked:.1f} MiB unpacked")
    if packed >= LARGEST_MIB:
        archive.unlink()
        sys.exit(f"the bundle must stay under {LARGEST_MIB} MiB")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    copy_sources()
    cargo("test", "--no-run", "--package=gradhook", "--lib", "--test=cuda")
    cargo("build", "--package=gradhook-python")
    if missing := [place for place in PLACES.values() if not (BUNDLE / place).exists()]:
        sys.exit(f"Cargo did not build {', '.join(missing)}")
    pack()


if __name__ == "__main__":
    main()
