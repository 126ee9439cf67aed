"""How the automatic methods follow a link that becomes ten times slower, and then recovers."""

import dataclasses
import itertools
from argparse import Namespace

from gradhook._quality._runs import Run
from gradhook._quality._training import Trainer, dense_link_bytes

from . import links
from .links import LIMITED_LATER, Link, Network
from .report import row, table

RANKS, SLOWDOWN = 2, 10
PHASES = {"at the start": 1, "ten times slower": SLOWDOWN, "recovered": 1}
PHASE_STEPS = 200
TIMED_STEPS = 30
# How many steps' compute a dense exchange takes at first. Each has choices on both of its links.
METHODS = {"auto": 4, "default every=auto": 16}


def choices(arguments: Namespace) -> None:
    links.in_namespace("following the link", measure, arguments.size, arguments.hook)


def compute_seconds(run: Run) -> float:
    alone = Trainer(run)
    alone.train(TIMED_STEPS // 3)
    return alone.timed(TIMED_STEPS) / TIMED_STEPS


def follow(network: Network, run: Run) -> list[tuple[Link, list[str]]]:
    """For each phase, its link, and the choice before its first step and after each."""
    trainer, phases = Trainer(run), []
    seconds = METHODS[run.method] * compute_seconds(run)
    for slowdown in PHASES.values():
        link = Link.carrying(
            dense_link_bytes(trainer.network, run.ranks), run.ranks, slowdown * seconds
        )
        network.limit(link)
        if not phases:
            trainer.connect()
        chosen = [trainer.exchange.choice()]
        for _ in range(PHASE_STEPS):
            trainer.train(1)
            chosen.append(trainer.exchange.choice())
        phases.append((link, chosen))
    trainer.exchange.finish()
    return phases


def changes(chosen: list[str]) -> list[int]:
    """The steps after which the choice was another. To publish the first choice is no change."""
    pairs = enumerate(itertools.pairwise(chosen), start=1)
    return [step for step, (before, after) in pairs if before and before != after]


def measure(size: str, wanted: str) -> None:
    run = Run("", 0, size, "cpu", len(PHASES) * PHASE_STEPS, RANKS)
    columns = "method", "phase", "link", "changes", "after steps", "choices"
    table(f"Following the link, with {PHASE_STEPS} steps in a phase", *columns)
    for method in filter(lambda method: wanted in method, METHODS):
        phases = links.on_link(follow, dataclasses.replace(run, method=method), LIMITED_LATER)
        for name, (link, chosen) in zip(PHASES, phases, strict=True):
            steps = changes(chosen)
            path = " → ".join(choice for choice, _ in itertools.groupby(chosen) if choice)
            row(method, name, link, len(steps), ", ".join(map(str, steps)), path)
