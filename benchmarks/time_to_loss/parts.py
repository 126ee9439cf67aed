"""The parts of the benchmark, in the order in which they run."""

import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

import gradhook
from gradhook._quality._runs import Run

from . import summary
from .candidates import AUTOMATIC, CANDIDATES, EXACT, family_of, side_of
from .measuring import LIVE, LOSS, TIMING
from .results import Missing, Results
from .study import Study


def races(arguments: Namespace, link_name: str, automatic: bool) -> Iterator[list[str]]:
    """Groups of methods, of which only the fastest is trained on all seeds."""
    group_of = str if arguments.methods else family_of if arguments.each_family else side_of
    groups: dict[str, list[str]] = {}
    for method in arguments.methods or CANDIDATES[link_name]:
        if (side_of(method) == AUTOMATIC) == automatic:
            groups.setdefault(group_of(method), []).append(method)
    yield from groups.values()


def references(study: Study, _: Namespace) -> None:
    study.exact_slope()
    for seed in study.seeds:
        study.reference(seed)


def timings(study: Study, arguments: Namespace) -> None:
    for name in arguments.links:
        link = study.link(name)
        for method in arguments.methods or CANDIDATES[name]:
            if not study.is_live(method, link):
                study.timing(method, link)


def automatic(study: Study, arguments: Namespace) -> None:
    for name in arguments.links:
        for methods in races(arguments, name, automatic=True):
            study.race(methods, study.link(name))


def losses(study: Study, arguments: Namespace) -> None:
    for name in arguments.links:
        for methods in races(arguments, name, automatic=False):
            study.race(methods, study.link(name))


PARTS = {
    "references": (references, LIVE),
    "timings": (timings, TIMING),
    "automatic": (automatic, LIVE),
    "losses": (losses, LOSS),
}


def run_and_report(arguments: Namespace) -> None:
    results, rows = Results(arguments.results and Path(arguments.results)), {}
    for optimizer in arguments.optimizer:
        setting = arguments.size, "cpu", arguments.steps, arguments.ranks, optimizer
        exact = Run(EXACT, arguments.tuning_seed, *setting)
        study = Study(results, exact, arguments.seeds, arguments.cap)
        for name, (part, kind) in PARTS.items():
            if name in arguments.parts:
                results.allowed = [kind]
                part(study, arguments)

        results.allowed = []
        rows[optimizer] = {n: summary.rows_of(study, n, arguments.methods) for n in arguments.links}
        results.allowed = [LIVE]
        for name, own in rows[optimizer].items():
            summary.print_table(study, name, own)
            if arguments.verify:
                wanted = [row for row in own if row.method in arguments.methods]
                summary.verify(study, name, wanted)
    if arguments.plot:
        summary.plot(rows, Path(arguments.plot))


def main(arguments: dict[str, object]) -> None:
    try:
        run_and_report(Namespace(**arguments))
    except Missing as error:
        sys.exit(f"error: the results lack a {error}; run the earlier --parts first")
    except (gradhook.Error, ValueError) as error:
        sys.exit(f"error: {error}")
