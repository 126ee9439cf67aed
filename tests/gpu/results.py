"""What the bundle's scripts print: table rows and notes for the report, and their progress."""

import os
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Any

import torch


def say(line: str) -> None:
    """In one write, since several processes share the output."""
    sys.stdout.write(f"{line}\n")
    sys.stdout.flush()


def row(*cells: str | float) -> None:
    texts = [cell if isinstance(cell, str) else f"{cell:.3f}".replace("nan", "") for cell in cells]
    say(f"| {' | '.join(texts)} |")


def header(*titles: str) -> None:
    row(*titles)
    row(*["---"] * len(titles))


def plan(names: Iterable[str]) -> None:
    """`run.py` lists what was planned and never finished."""
    for name in names:
        say(f"planned: {name}")


def finish(name: str) -> None:
    say(f"finished: {name}")


def run_all(tasks: dict[str, Callable[[], None]]) -> int:
    """Goes on after a failure, since time on a GPU is scarce. Returns the exit status."""
    plan(tasks)
    status = 0
    for name, task in tasks.items():
        try:
            task()
        except Exception as error:
            traceback.print_exc()
            say(f"- FAILED: {name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
            status = 1
        finish(name)
    return status


def kernels_of(job: Any, device: torch.device) -> str:
    """The kind of kernel that a hook or a reducer runs, which must be the kind that is meant."""
    is_forced = os.environ.get("GRADHOOK_KERNELS") == "interpreted"
    expected = "cpu" if device.type == "cpu" else "interpreted" if is_forced else "generated"
    found: str = job.stats()["kernels"]
    if found != expected:
        raise AssertionError(f"the kernels are {found}, and not {expected}; see `gradhook doctor`")
    return found


def title(hook: str, options: dict[str, Any], ranks: int = 1) -> str:
    rank = options.get("matrix_approximation_rank")
    hook += ", no momentum" * (options.get("momentum") == 0)
    hook += f", {options['schedule']}" if "schedule" in options else ""
    return hook + f", rank {rank}" * bool(rank) + f", {ranks} pretended ranks" * (ranks > 1)
