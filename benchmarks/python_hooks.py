"""What a hook in Python costs: to start, and beside the same hook in Rust."""

import os
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from itertools import pairwise
from pathlib import Path
from typing import Any

from . import gradients
from .contest import Contender, Hook, powersgd, take_turns, warm_up
from .report import milliseconds, row, spread, table

EXAMPLE = Path(__file__).parents[1] / "examples/python-hooks/powersgd.py"


def costs(arguments: Namespace) -> None:
    starts(arguments.rounds)
    for model in map(gradients.of, arguments.models):
        steps(model, arguments.rounds)


def starts(rounds: int) -> None:
    table("`gradhook inspect`, in a new process", "hook", "seconds")
    with tempfile.TemporaryDirectory() as cache:

        def seconds(hook: object) -> float:
            started = time.perf_counter()
            command = [sys.executable, "-m", "gradhook", "inspect", str(hook)]
            environment = os.environ | {"GRADHOOK_CACHE_DIR": cache}
            subprocess.run(command, env=environment, capture_output=True, check=True)
            return time.perf_counter() - started

        row("in Python, first use", f"{seconds(EXAMPLE):.0f}")
        for title, hook in [("in Python, later", EXAMPLE), ("in Rust", "powersgd")]:
            row(title, spread((seconds(hook) for _ in range(rounds)), 2))


def steps(model: gradients.Gradients, rounds: int) -> None:
    hooks = {"in Rust": powersgd(4), "in Python": Hook("", str(EXAMPLE), {"rank": 4})}
    totals: dict[str, list[float]] = {title: [] for title in hooks}

    def contender(title: str, reducer: Any) -> Contender:
        def reduce(flat: Any) -> None:
            reducer.reduce(flat)
            totals[title].append(reducer.stats()["seconds"]["guest"])

        return Contender(model, reduce)

    contenders = [contender(title, hook.reducer(model.shapes)) for title, hook in hooks.items()]
    warm_up(contenders)
    take_turns(contenders, rounds)
    columns = ["a replayed step, ms", "of that in the sandbox, µs", "recording a step, ms"]
    table(f"PowerSGD at rank 4, {model.title}", "hook", *columns)
    for (title, seconds), timed in zip(totals.items(), contenders, strict=True):
        replayed = (1e6 * (after - before) for before, after in pairwise(seconds[-rounds - 1 :]))
        # The second step is recorded too, and unlike the first it allocates no state.
        recording = f"{1e3 * (seconds[1] - seconds[0]):.1f}"
        row(title, milliseconds(timed.steps), spread(replayed, 0), recording)
