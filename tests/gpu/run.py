#!/usr/bin/env python3
"""Tests and times gradhook on this machine's GPUs. It needs a driver, and PyTorch for CUDA."""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from runner import Step, run_all

HERE = Path(__file__).resolve().parent
GRADHOOK, LIBRARY_TESTS, CUDA_TESTS = (
    str(HERE / "bin" / name) for name in ["gradhook", "library-tests", "cuda-tests"]
)
# Hooks are checked against the CPU before they are timed. The other tests compile thousands of
# kernels, so they come last, and get the time that others leave.
USUAL_PARTS = ["hooks", "training", "timing", "command", "shared-gpu", "ddp", "cluster", "tests"]
PARTS = [*USUAL_PARTS, "members", "programs", "timeouts", "quality", "sanitizer"]
# Eight minutes, less the time to start and to stop.
USUAL_SECONDS = 470
DOCTOR_SECONDS = 60
# Communicators of different tests would wait for each other on one GPU.
ONE_AT_A_TIME = "--test-threads=1"
RAN_TESTS = r"test result: ok\. [1-9]\d* passed"
# Filters for the library's tests, one of which checks that each matches some.
NCCL, CONFORMANCE, PROGRAMS = "nccl::", "conformance::", "conformance::buckets::programs::"
# On several GPUs, each of these waits out one or two timeouts of 20 seconds.
NCCL_TIMEOUTS = [
    "nccl::tests::a_peer_that_never_arrives",
    "nccl::tests::a_peer_that_dies_while_connecting",
    "nccl::tests::a_thread_that_is_blocked",
    "nccl::tests::idle_time",
]
# Lists of chosen cases still run whole.
FEW_RANDOM_CASES = {"GRADHOOK_TEST_CASES": "8"}


def steps(part: str, rehearse: bool) -> Iterator[Step]:
    """A step's share is the seconds that it is expected to need."""
    usual = environment(rehearse)

    def script(name: str, share: float, file: str, *arguments: str, **settings: str) -> Step:
        command = [sys.executable, str(HERE / "gpu" / file), *arguments, *["--rehearse"] * rehearse]
        return Step(name, command, "^finished: ", share, usual | settings)

    if part == "hooks":
        yield Step("hooks on CUDA", [CUDA_TESTS, ONE_AT_A_TIME], RAN_TESTS, 45, usual)
    elif part == "command":
        command = [
            GRADHOOK,
            "run",
            "--device=cuda",
            "--hook=quantize",
            "--json",
            *["--steps=2"] * rehearse,
        ]
        yield Step("the command", command, '"kernels": ?"generated"', 10, usual)
    elif part == "timing":
        yield script("timing", 70, "timing.py")
        forced = {"GRADHOOK_KERNELS": "interpreted"}
        yield script("timing the interpreter", 20, "timing.py", "--brief", **forced)
    elif part == "training":
        yield script("training Llama", 80, "training.py", "llama")
        yield script("training GPT-2", 30, "training.py", "gpt2")
    elif part == "shared-gpu":
        yield script("NCCL on a shared GPU", 55, "shared_gpu.py")
    elif part == "ddp":
        yield script("DDP", 40, "ddp.py")
    elif part == "cluster":
        yield script("two nodes on a shared GPU", 35, "cluster.py")
    elif part == "members":
        yield script("ranks that leave and join", 60, "members.py")
    elif part == "quality":
        scale = ["--size=tiny", "--steps=20"] if rehearse else ["--size=larger", "--device=cuda"]
        command = [sys.executable, "-m", "benchmarks.quality", "--seeds=0", *scale]
        yield Step("loss under AdamW", command, r"^\| quantize every", 1800, usual)
    elif part == "tests":
        command = [
            LIBRARY_TESTS,
            ONE_AT_A_TIME,
            NCCL,
            *(f"--skip={name}" for name in NCCL_TIMEOUTS),
        ]
        yield Step("NCCL", command, RAN_TESTS, 10, usual)
        first = FEW_RANDOM_CASES | usual
        yield Step("the first random programs", [LIBRARY_TESTS, PROGRAMS], RAN_TESTS, 10, first)
        # It has no communicators, so it can compile on all cores.
        command = [LIBRARY_TESTS, CONFORMANCE, "--skip", PROGRAMS]
        yield Step("conformance", command, RAN_TESTS, 65, usual)
    elif part == "timeouts":
        command = [LIBRARY_TESTS, ONE_AT_A_TIME, *NCCL_TIMEOUTS]
        yield Step("NCCL's timeouts", command, RAN_TESTS, 150, usual)
    elif part == "programs":
        yield Step("all random programs", [LIBRARY_TESTS, PROGRAMS], RAN_TESTS, 450, usual)
    else:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        sanitizer = shutil.which("compute-sanitizer", path=toolkit) or "compute-sanitizer"
        for tool in ["memcheck", "initcheck", "racecheck", "synccheck"]:
            # Only the kernels are under test, and polling an event is not an error.
            options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
            command = [sanitizer, *options, LIBRARY_TESTS, CONFORMANCE]
            proof = r"SUMMARY: 0 (?:errors|hazards)"
            yield Step(tool, command, proof, 200, FEW_RANDOM_CASES | usual)


def environment(rehearse: bool) -> dict[str, str]:
    """Gives the Rust programs PyTorch's NCCL and NVRTC, if the machine has no others."""
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    # The emulated driver can't load what the real NVRTC makes.
    packages = ["nccl"] if rehearse else ["nccl", "cu13", "cuda_nvrtc"]
    if spec := importlib.util.find_spec("nvidia"):
        roots = spec.submodule_search_locations or []
        folders += [f"{root}/{package}/lib" for root in roots for package in packages]
    path = os.pathsep.join(filter(None, folders))
    # All ranks are on this machine, whose name may not resolve.
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    own = {"LD_LIBRARY_PATH": path, "PYTHONPATH": str(HERE), "GRADHOOK_TEST_GPU": "1"}
    # The tests take the emulated driver for a real one, on which they would run every random case.
    own |= {"GRADHOOK_TEST_CASES": "1"} if rehearse else {}
    # Each step says which kind of kernel it is about.
    given = {name: value for name, value in os.environ.items() if name != "GRADHOOK_KERNELS"}
    return loopback | given | own


def main() -> int:
    started = time.monotonic()
    # Steps have sessions of their own, so only an orderly exit stops them.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("gpu-report"), help="the report's folder")
    parser.add_argument("--limit", type=float, default=USUAL_SECONDS, help="seconds for it all")
    parser.add_argument("--rehearse", action="store_true", help="run the scripts small, on the CPU")
    arguments = parser.parse_args()
    parts, rehearse = arguments.parts or USUAL_PARTS, arguments.rehearse
    if unknown := set(parts) - set(PARTS):
        parser.error(f"no part is called {unknown.pop()}; choose from {', '.join(PARTS)}")

    doctor = [GRADHOOK, "doctor", "--json"]
    found = subprocess.check_output(doctor, env=environment(rehearse), timeout=DOCTOR_SECONDS)
    machine = json.loads(found)
    if not machine["gpus"] and not rehearse:
        parser.error("this machine has no GPU, or no driver; see `bin/gradhook doctor`")

    kind = "A rehearsal of" if rehearse else "A GPU run of"
    facts = machine | {"parts not run": ", ".join(p for p in PARTS if p not in parts) or "none"}
    preface = [
        [f"# {kind} gradhook {(HERE / 'COMMIT').read_text()}"],
        [f"- {key}: {value}" for key, value in facts.items()],
    ]
    chosen = [step for part in parts for step in steps(part, rehearse)]
    seconds = arguments.limit - (time.monotonic() - started)
    return 1 if run_all(chosen, seconds, arguments.out, preface) else 0


if __name__ == "__main__":
    sys.exit(main())
