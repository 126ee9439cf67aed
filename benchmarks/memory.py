"""Resident memory beyond the gradient, each time in a process of its own."""

import math
import multiprocessing
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path

import torch

from . import Shapes, gradients
from .contest import HEADLINE, Hook
from .report import row, table

SETTLED_STEP = 10
NOISE_LENGTH = 1_000_003


@dataclass
class Use:
    """Bytes."""

    gradient: int
    peak: int
    settled: int
    last: int


def status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


def run(hook: Hook, shapes: Shapes, steps: int) -> Use:
    flat = torch.ones(sum(map(math.prod, shapes.values())))
    noise = torch.randn(2 * NOISE_LENGTH)
    # The first reducer of a process loads the library and compiles the hook, whatever the model.
    hook.reducer({"weight": (64, 64)}).reduce(noise[:4096].clone())
    before = status("VmRSS")

    reducer = hook.reducer(shapes)
    resident = []
    for _ in range(steps):
        for part in flat.split(NOISE_LENGTH):
            part.copy_(noise[int(torch.randint(NOISE_LENGTH, ())) :][: len(part)])
        reducer.reduce(flat)
        resident.append(status("VmRSS") - before)
    return Use(flat.nbytes, status("VmHWM") - before, resident[:SETTLED_STEP][-1], resident[-1])


def follow(jobs: list[tuple[Hook, Shapes, int]]) -> list[Use]:
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    with processes.Pool(2, maxtasksperchild=1) as pool:
        return pool.starmap(run, jobs, chunksize=1)


def peaks_and_growth(arguments: Namespace) -> None:
    table(
        "Memory beyond the gradient",
        *("model", "hook", "steps", "peak / gradient", f"step {SETTLED_STEP}, MB", "last step, MB"),
    )
    hooks = [hook for hook in HEADLINE if arguments.hook in hook.title]
    for name in arguments.models:
        model = gradients.of(name)
        steps = 1000 if arguments.long or name == "resnet50" else 30
        uses = follow([(hook, model.shapes, steps) for hook in hooks])
        for hook, use in zip(hooks, uses, strict=True):
            sizes = (f"{size / 1e6:.1f}" for size in (use.settled, use.last))
            row(model.title, hook.title, steps, f"{use.peak / use.gradient:.3f}", *sizes)
