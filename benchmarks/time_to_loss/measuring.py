"""The three kinds of measurement, as ranks take them."""

import math
import time
from dataclasses import dataclass

import torch
import torch.distributed as dist
from gradhook._quality._methods import Method
from gradhook._quality._runs import Run
from gradhook._quality._training import Trainer

from .. import links
from ..links import Link, Network
from . import peers

LOSS, TIMING, LIVE = "loss", "timing", "live"
HELD_OUT_BATCHES = 128
# PyTorch's PowerSGD first reuses its state in the fourth step.
UNTIMED_STEPS = 5
# The first of longer rounds is timed: what it costs once is small beside it.
LONGEST_UNTIMED_ROUND = 25
TIMED_SECONDS = 2.0


@dataclass(frozen=True, kw_only=True)
class Measurement:
    loss: float | None = None
    seconds: float | None = None
    """From before the method is set up until all ranks have the same weights."""
    step_seconds: float | None = None
    link_bytes: float | None = None
    """For each rank and step."""
    choice: str = ""
    """An automatic method's, at the end."""


def connect(trainer: Trainer, network: Network) -> None:
    if peer := peers.PEERS.get(trainer.method.name):
        replica = peers.Replica(trainer.network, trainer.optimizers[-1], network)
        trainer.exchange = peer(replica, **peers.keywords(trainer.method))
    else:
        trainer.connect()


def slowest(seconds: float) -> float:
    longest = torch.tensor(seconds, dtype=float)
    dist.all_reduce(longest, dist.ReduceOp.MAX)
    return longest.item()


def time_steps(trainer: Trainer, network: Network, steps: int) -> tuple[float, float]:
    """This rank's seconds and bytes for a step."""
    sent = network.sent_bytes()
    return trainer.timed(steps) / steps, (network.sent_bytes() - sent) / steps


def live(network: Network, run: Run) -> Measurement:
    """Trains on the link from start to end. Steps are timed in the second half."""
    trainer = Trainer(run)
    network.limit()
    started = time.perf_counter()
    connect(trainer, network)
    trainer.train(run.steps // 2)
    step_seconds, link_bytes = time_steps(trainer, network, run.steps - run.steps // 2)
    choice = trainer.exchange.choice() if trainer.method.is_automatic else ""
    trainer.exchange.finish()
    return Measurement(
        seconds=slowest(time.perf_counter() - started),
        step_seconds=slowest(step_seconds),
        link_bytes=link_bytes,
        choice=choice,
        loss=trainer.held_out_loss(min(HELD_OUT_BATCHES, trainer.size.held_out_batches)),
    )


def steps_in_background(method: Method) -> int:
    """Within so many steps, an exchange that has begun has ended."""
    delay = int(method.options.get("delay", 0)) or method.local.get("overlap", 0)
    return delay + 1 if delay or method.local.get("stream") else 0


def timing(network: Network, run: Run) -> Measurement:
    """Times whole rounds on the link, after a start without its limit."""
    trainer = Trainer(run)
    connect(trainer, network)
    every = trainer.method.local.get("every", 1)
    unit = every if every <= LONGEST_UNTIMED_ROUND else 1
    trainer.train(unit * math.ceil(UNTIMED_STEPS / unit))
    network.limit()

    def time_rounds(rounds: int) -> tuple[float, float]:
        # An exchange that was under way has had the pause, or the unlimited link, to itself.
        trainer.train(steps_in_background(trainer.method))
        step_seconds, link_bytes = time_steps(trainer, network, rounds * every)
        return slowest(step_seconds), link_bytes

    step_seconds, link_bytes = time_rounds(1)
    rounds = round(TIMED_SECONDS / (every * step_seconds))
    # On a far link, the first exchange also waits for TCP's window to grow.
    if rounds > 1 or network.link.round_trip:
        step_seconds, link_bytes = time_rounds(max(1, rounds))
    network.lift()
    trainer.exchange.finish()
    return Measurement(step_seconds=step_seconds, link_bytes=link_bytes)


def measure(kind: str, run: Run, link: Link) -> Measurement:
    peers.preload(Method.parse(run.method))
    taken = links.on_link(timing if kind == TIMING else live, run, link, is_timed=kind != LOSS)
    # A run for its loss may have shared the machine, so its times mean nothing.
    return Measurement(loss=taken.loss) if kind == LOSS else taken
