#!/usr/bin/env python3
"""Tests and times gradhook on this machine's GPUs. It needs a driver, and PyTorch for CUDA."""

import argparse
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
GRADHOOK, LIBRARY_TESTS, CUDA_TESTS = (
    str(HERE / "bin" / name) for name in ["gradhook", "library-tests", "cuda-tests"]
)
PARTS = ["tests", "sanitizer", "ddp", "timing"]
# Communicators of different tests would wait for each other on one GPU.
ONE_AT_A_TIME = "--test-threads=1"
RAN_TESTS = r"test result: ok\. [1-9]\d* passed"


@dataclass
class Step:
    name: str
    command: list[str]
    # A step that ends well without printing this has checked nothing.
    proof: str


def steps(part: str, rehearse: bool) -> Iterator[Step]:
    if part == "tests":
        yield Step("conformance", [LIBRARY_TESTS, ONE_AT_A_TIME, "conformance::"], RAN_TESTS)
        yield Step("NCCL", [LIBRARY_TESTS, ONE_AT_A_TIME, "transport::nccl::"], RAN_TESTS)
        yield Step("hooks on CUDA", [CUDA_TESTS, ONE_AT_A_TIME], RAN_TESTS)
    elif part == "sanitizer":
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        sanitizer = shutil.which("compute-sanitizer", path=toolkit) or "compute-sanitizer"
        for tool in ["memcheck", "initcheck", "racecheck", "synccheck"]:
            # Only the kernels are under test, and polling an event is not an error.
            options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
            command = [sanitizer, *options, LIBRARY_TESTS, ONE_AT_A_TIME, "conformance::"]
            yield Step(tool, command, r"SUMMARY: 0 (errors|hazards)")
    else:
        command = [sys.executable, str(HERE / f"gpu/{part}.py"), *(["--rehearse"] * rehearse)]
        yield Step(part, command, r"(?m)^\| ")


def environment() -> dict[str, str]:
    """Gives the Rust programs PyTorch's NCCL, if the machine has no other."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    if spec := importlib.util.find_spec("nvidia"):
        folders += [f"{root}/nccl/lib" for root in spec.submodule_search_locations or []]
    path = os.pathsep.join(filter(None, folders))
    # All ranks are on this machine, whose name may not resolve.
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    own = {"LD_LIBRARY_PATH": path, "PYTHONPATH": str(HERE), "GRADHOOK_TEST_GPU": "1"}
    return {**loopback, **os.environ, **own}


def run(step: Step, limit: float) -> tuple[str, str]:
    """Returns "passed" or what went wrong, and the output."""
    try:
        process = subprocess.Popen(
            step.command,
            env=environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except FileNotFoundError:
        return f"NOT RUN: {step.command[0]} is not installed", ""
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=limit)
        status = process.poll()
    finally:
        # Its ranks too, which would keep the GPUs.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    output = process.communicate()[0]
    if status is None:
        return f"FAILED: stopped after {limit:g} s", output
    if status != 0:
        return f"FAILED with status {status}", output
    return "passed" if re.search(step.proof, output) else "FAILED: it checked nothing", output


def notes(verdict: str, output: str) -> list[str]:
    """The lines of a step's output that belong in the report."""
    if verdict != "passed":
        return ["    " + line for line in output.splitlines()[-40:]]
    results = re.findall(r"(?m)(?:test result: |skipped ).*", output)
    return [f"- {line}" for line in results] + re.findall(r"(?m)^\| .*", output)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the report's folder")
    parser.add_argument("--limit", type=float, default=900, help="seconds for each step")
    parser.add_argument(
        "--rehearse", action="store_true", help="run ddp and timing small, on the CPU"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no part is called {unknown.pop()}; choose from {', '.join(PARTS)}")

    doctor = [GRADHOOK, "doctor", "--json"]
    machine = json.loads(subprocess.check_output(doctor, env=environment()))
    if not machine["gpus"] and not arguments.rehearse:
        parser.error("this machine has no GPU, or no driver; see `bin/gradhook doctor`")

    arguments.out.mkdir(parents=True, exist_ok=True)
    failures = 0
    with (
        open(arguments.out / "report.md", "w", buffering=1) as report,
        open(arguments.out / "output.log", "w", buffering=1) as log,
    ):

        def say(*lines: str) -> None:
            for file in [sys.stdout, report]:
                print(*lines, "", sep="\n", file=file, flush=True)

        kind = "A rehearsal of" if arguments.rehearse else "A GPU run of"
        say(f"# {kind} gradhook {(HERE / 'COMMIT').read_text()}")
        say(*(f"- {key}: {value}" for key, value in machine.items()))
        for part in arguments.parts or PARTS:
            for step in steps(part, arguments.rehearse):
                started = time.monotonic()
                verdict, output = run(step, arguments.limit)
                failures += verdict != "passed"
                print("$", *step.command, f"\n{output}", file=log)
                say(f"## {step.name}: {verdict} ({time.monotonic() - started:.0f} s)")
                say(*notes(verdict, output))
        say(f"Steps that did not pass: {failures}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
