"""What `LocalSGD` waits on a busy link, and what it adds to a step where the link is no limit."""

import dataclasses
import statistics
import time
from argparse import Namespace
from functools import partial

import torch
import torch.distributed as dist
from gradhook._quality._runs import Run
from gradhook._quality._training import Trainer

from . import links
from .links import LIMITED_LATER, Link, Network
from .report import milliseconds, ratios, row, spread, table

RANKS, EVERY, BUSY_SHARE = 2, 10, 0.8
ALONE = "no `LocalSGD`"
METHODS = {
    "plain rounds": f"quantize every={EVERY} stream=false",
    f"`overlap={EVERY - 1}`": f"quantize every={EVERY} overlap={EVERY - 1}",
    "streaming": f"quantize every={EVERY} stream=true",
}
TURN_STEPS = 2 * EVERY
# Turns then end in mid-round, where an overlapped exchange is over and can't run in another's turn.
UNTIMED_STEPS = EVERY + EVERY // 2


def costs(arguments: Namespace) -> None:
    links.in_namespace("local steps", measure, arguments.rounds, arguments.size)


def warmed_up(run: Run, method: str | None) -> Trainer:
    trainer = Trainer(dataclasses.replace(run, method=method or run.method))
    if method:
        trainer.connect()
    trainer.train(UNTIMED_STEPS)
    return trainer


def take_turns(turns: int, network: Network, run: Run) -> dict[str, list[float]]:
    """The slowest rank's seconds for a step, in each turn."""
    trainers = {name: warmed_up(run, method) for name, method in {ALONE: None, **METHODS}.items()}
    seconds = torch.zeros(len(trainers), turns)
    for turn in range(turns):
        for at, trainer in enumerate(trainers.values()):
            network.barrier.wait()
            seconds[at, turn] = trainer.timed(TURN_STEPS) / TURN_STEPS
    for trainer in trainers.values():
        trainer.exchange.finish()
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return dict(zip(trainers, seconds.tolist(), strict=True))


def wait_on_link(
    turns: int, step_seconds: float, network: Network, run: Run
) -> tuple[Link, float, list[float]]:
    """The link, how busy it was, and in each turn the ranks' mean share of time spent waiting."""
    trainer = warmed_up(run, run.method)
    sent = network.sent_bytes()
    trainer.train(TURN_STEPS)
    step_bytes = (network.sent_bytes() - sent) / TURN_STEPS
    link = Link.carrying(step_bytes, run.ranks, BUSY_SHARE * step_seconds)
    network.limit(link)
    trainer.train(EVERY)

    shares, stats = torch.zeros(turns), trainer.exchange.job.stats
    sent, started = network.sent_bytes(), time.perf_counter()
    for turn in range(turns):
        waited, seconds = stats()["wait_seconds"], trainer.timed(TURN_STEPS)
        shares[turn] = (stats()["wait_seconds"] - waited) / seconds
    used = Link.carrying(network.sent_bytes() - sent, run.ranks, time.perf_counter() - started)
    trainer.exchange.finish()
    dist.all_reduce(shares)
    return link, used.bits_per_second / link.bits_per_second, (shares / run.ranks).tolist()


def measure(turns: int, size: str) -> None:
    run = Run("quantize", 0, size, "cpu", (turns + 4) * TURN_STEPS, RANKS)
    title = f"`quantize` every {EVERY} steps, for the {size} model on {RANKS} ranks"
    seconds = links.on_link(partial(take_turns, turns), run, links.UNLIMITED)
    table(f"{title}, with no limit on the link", "loop", "ms a step", f"over {ALONE}")
    for name, own in seconds.items():
        row(name, milliseconds(own), spread(ratios(own, seconds[ALONE]), 3))

    columns = "loop", "link", "busy", "% of a step spent waiting"
    table(f"{title}, on a link that would be {BUSY_SHARE:.0%} busy with no waits", *columns)
    for name, method in METHODS.items():
        work = partial(wait_on_link, turns, statistics.median(seconds[name]))
        link, busy, shares = links.on_link(
            work, dataclasses.replace(run, method=method), LIMITED_LATER
        )
        row(name, link, f"{busy:.0%}", spread((100 * share for share in shares), 1))
