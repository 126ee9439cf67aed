"""Compiles the embedded kernels with NVRTC. Run it through `build`, which installs that."""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nvrtc import Compiled, compile_for

HERE = Path(__file__).resolve().parent
PTX = HERE / "kernels.ptx"
# The driver compiles this for the GPU at hand.
OLDEST = "compute_70"
SPILL_FREE = ["sm_80", "sm_90"]


def compile_cleanly(target: str) -> Compiled:
    compiled = compile_for(target, (HERE / "mod.cu").read_bytes(), f"--include-path={HERE}")
    if "warning" in compiled.log:
        sys.exit(f"{compiled.log}\nthe kernels don't compile cleanly for {target}")
    return compiled


def report(target: str, compiled: Compiled) -> None:
    """Prints each kernel's registers, and exits unless the assembler saw no spills."""
    costs = compiled.costs()
    if not costs or any(cost.spilled_bytes for cost in costs.values()):
        sys.exit(f"{compiled.log}\nthe kernels spill registers on {target}")
    print(f"{target} registers:", ", ".join(f"{name} {costs[name].registers}" for name in costs))


def main() -> None:
    parser = argparse.ArgumentParser(prog="build", description=__doc__)
    parser.add_argument("--check", action="store_true", help="fail if kernels.ptx is stale")
    arguments = parser.parse_args()

    ptx = compile_cleanly(OLDEST).ptx
    if not arguments.check:
        PTX.write_bytes(ptx)
    elif ptx != PTX.read_bytes():
        sys.exit(f"{PTX.name} is stale; run {HERE / 'build'} and commit the result")
    with ThreadPoolExecutor() as pool:
        for target, compiled in zip(SPILL_FREE, pool.map(compile_cleanly, SPILL_FREE), strict=True):
            report(target, compiled)


if __name__ == "__main__":
    main()
