"""Whole steps through `gradhook.Reducer`, on one rank and one thread."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

from . import Shapes, gradients, peers
from .contest import DGC, Contender, Hook, powersgd, take_turns, warm_up
from .report import milliseconds, ratio, ratios, row, spread, table

PEERS: list[tuple[Hook, Callable[[Shapes], peers.Reduce]]] = [
    *((powersgd(rank), partial(peers.powersgd, rank=rank)) for rank in (1, 4, 32)),
    (DGC, peers.Dgc),
    (Hook("dense", "dense"), peers.dense),
    (Hook("bf16", "bf16"), peers.bf16),
    (Hook("fp16", "fp16"), peers.fp16),
]
OTHERS = [
    powersgd(4, "powersgd-batched"),
    Hook("powersgd-adaptive", "powersgd-adaptive", {"start_powerSGD_iter": 0}),
    *(Hook(name, name) for name in ("topk", "signsgd", "int8", "demo")),
]
COLUMNS = ["hook", "step, ms", "copies", "sandbox", "planning", "agreements", "messages"]


def measure(
    hook: Hook, model: gradients.Gradients, rivals: list[Contender], rounds: int
) -> tuple[Contender, list[str]]:
    """Returns the hook's times, and its cells under `COLUMNS`."""
    reducer = hook.reducer(model.shapes)
    ours = Contender(model, reducer.reduce)
    warm_up([ours, *rivals])
    before = reducer.stats()
    take_turns([ours, *rivals], rounds)
    after = reducer.stats()
    seconds = (after["seconds"][stage] - before["seconds"][stage] for stage in ("guest", "plan"))
    counts = (after[count] - before[count] for count in ("agreements", "messages"))
    return ours, [
        hook.title,
        milliseconds(ours.steps),
        ratio(ours.steps, ours.copies),
        *(f"{each / sum(ours.steps):.1%}" for each in seconds),
        *(f"{each / rounds:.3g}" for each in counts),
    ]


def beside_peers(arguments: Namespace) -> None:
    for model in map(gradients.of, arguments.models):
        table(f"Beside the peers, {model.title}", *COLUMNS, "peer, ms", "times faster")
        for hook, make_peer in PEERS:
            if arguments.hook in hook.title:
                peer = Contender(model, make_peer(model.shapes))
                ours, cells = measure(hook, model, [peer], arguments.rounds)
                row(*cells, milliseconds(peer.steps), spread(ratios(peer.steps, ours.steps), 2))
    print("\nThe peers are PyTorch's hooks. For dgc it is our own version in plain PyTorch ops.")


def other_builtins(arguments: Namespace) -> None:
    for model in map(gradients.of, arguments.models):
        table(f"The other built-ins, {model.title}", *COLUMNS)
        for hook in OTHERS:
            if arguments.hook in hook.title:
                row(*measure(hook, model, [], arguments.rounds)[1])
