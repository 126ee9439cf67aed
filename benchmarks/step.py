"""Whole steps through `gradhook.Reducer`, on one rank and one thread."""

from argparse import Namespace
from collections.abc import Callable
from itertools import pairwise
from operator import itemgetter
from statistics import median
from typing import Any

from . import gradients, peers
from .contest import DGC, Contender, Hook, powersgd, take_turns, warm_up
from .report import milliseconds, ratio, ratios, row, spread, table

WITH_PEERS = [
    *map(powersgd, (1, 4, 32)),
    DGC,
    *(Hook(name, name) for name in ("dense", "bf16", "fp16")),
]
OTHERS = [
    powersgd(4, "powersgd-batched"),
    Hook("powersgd-adaptive", "powersgd-adaptive", {"start_powerSGD_iter": 0}),
    *(Hook(name, name) for name in ("topk", "signsgd", "int8", "quantize", "demo", "sparseloco")),
    Hook("powersgd-quantized", "powersgd-quantized"),
]
COLUMNS = ["hook", "step, ms", "copies", "sandbox", "planning", "agreements", "messages"]


def measure(
    hook: Hook, model: gradients.Gradients, rivals: list[Contender], rounds: int
) -> tuple[Contender, list[str]]:
    """Returns the hook's times, and its cells under `COLUMNS`."""
    reducer = hook.reducer(model.shapes)
    totals: list[dict[str, Any]] = []
    ours = Contender(model, reducer.reduce, lambda: totals.append(reducer.stats()))
    warm_up([ours, *rivals])
    take_turns([ours, *rivals], rounds)

    def per_step(pick: Callable[[dict[str, Any]], float]) -> list[float]:
        return [pick(after) - pick(before) for before, after in pairwise(totals[-rounds - 1 :])]

    def share(stage: str) -> str:
        seconds = per_step(lambda stats: stats["seconds"][stage])
        return f"{median(ratios(seconds, ours.steps)):.2%}"

    counts = [median(per_step(itemgetter(count))) for count in ("agreements", "messages")]
    times = [milliseconds(ours.steps), ratio(ours.steps, ours.copies)]
    return ours, [hook.title, *times, share("guest"), share("plan"), *(f"{n:g}" for n in counts)]


def beside_peers(arguments: Namespace) -> None:
    for model in map(gradients.of, arguments.models):
        table(f"Beside the peers, {model.title}", *COLUMNS, "peer, ms", "times faster")
        for hook in WITH_PEERS:
            if arguments.hook in hook.title:
                theirs = (
                    peers.Dgc(model.shapes)
                    if hook is DGC
                    else peers.PyTorch(model.shapes, hook.name, hook.options)
                )
                peer = Contender(model, theirs)
                ours, cells = measure(hook, model, [peer], arguments.rounds)
                row(*cells, milliseconds(peer.steps), spread(ratios(peer.steps, ours.steps), 2))
    print("\nThe peers are PyTorch's hooks. For dgc it is our own version in plain PyTorch ops.")


def other_builtins(arguments: Namespace) -> None:
    for model in map(gradients.of, arguments.models):
        table(f"The other built-ins, {model.title}", *COLUMNS)
        for hook in OTHERS:
            if arguments.hook in hook.title:
                row(*measure(hook, model, [], arguments.rounds)[1])
