"""What it costs when replicas are replaced, or are of unequal speed."""

import argparse
import dataclasses
import itertools
import time
from collections.abc import Callable
from functools import partial

import gradhook
import torch
import torch.distributed as dist
from gradhook._quality._methods import Exchange, Method
from gradhook._quality._optimizers import TITLES
from gradhook._quality._ranks import on_ranks
from gradhook._quality._runs import Run
from gradhook._quality._sizes import SIZES
from gradhook._quality._training import Trainer

from . import report

METHODS = [
    "quantize every=10",
    "quantize every=10 stream=true",
    "powersgd-quantized start_powerSGD_iter=0 every=10",
    "sparseloco every=10",
]
STEPS, RANKS = 500, 4
# In the middle of a round, so that the replica's progress in it is lost.
REPLACED_AT = range(95, STEPS - 5, 100)
SLOWNESS = 2


def connect(trainer: Trainer, **keywords: object) -> gradhook.LocalSGD:
    method = Method.parse(trainer.run.method)
    settings = {"seed": trainer.run.seed, **method.local, **keywords}
    sync = gradhook.LocalSGD(
        trainer.network, trainer.optimizers, method.name, method.options, **settings
    )
    trainer.exchange = Exchange(trainer.network, sync.step, sync.synchronize, sync)
    return sync


def newcomer(leaver: Trainer) -> Trainer:
    """With other weights. It goes on with the leaver's data, so that no token is lost or repeated."""
    run = leaver.run
    trainer = Trainer(dataclasses.replace(run, seed=run.seed + 1000))
    trainer.run, trainer.batches = run, leaver.batches
    connect(trainer, elastic=True)
    return trainer


def final_loss(trainer: Trainer) -> float:
    trainer.exchange.finish()
    return trainer.held_out_loss(trainer.size.held_out_batches)


def train_and_replace(times: range, sends_optimizer: bool, run: Run) -> float:
    trainer = Trainer(run)
    connect(trainer)
    for turn, (start, end) in enumerate(itertools.pairwise([0, *times, run.steps])):
        if turn and turn % run.ranks == dist.get_rank():
            trainer = newcomer(trainer)
        if turn:
            state = [*trainer.schedules, *(trainer.optimizers if sends_optimizer else [])]
            trainer.exchange.job.rejoin(state=state)
            # A schedule sets a rate only when it steps.
            for optimizer, schedule in zip(trainer.optimizers, trainer.schedules, strict=True):
                optimizer.param_groups[0]["lr"] = schedule.get_last_lr()[0]
        trainer.train(end - start)
    return final_loss(trainer)


def time_rejoins(rounds: int, run: Run) -> list[list[float]]:
    """The slowest rank's seconds for a new Gloo group, a rejoin, and one with a newcomer."""

    def timed(work: Callable[[], object]) -> float:
        dist.barrier()
        started = time.perf_counter()
        work()
        seconds = [0.0] * run.ranks
        dist.all_gather_object(seconds, time.perf_counter() - started)
        return max(seconds)

    trainer, samples = Trainer(run), []
    connect(trainer)
    for _ in range(rounds):
        trainer.train(10)
        group, alone = timed(dist.new_group), timed(trainer.exchange.job.rejoin)
        trainer.train(10)
        trainer = newcomer(trainer) if dist.get_rank() == 0 else trainer
        samples.append([group, alone, timed(trainer.exchange.job.rejoin)])
    return [list(each) for each in zip(*samples, strict=True)]


def train_with_a_slow_replica(slowness: float, uneven: bool, run: Run) -> tuple[float, ...]:
    """The first rank's seconds, its share of them in waiting, and the loss."""
    trainer = Trainer(run)
    sync, started = connect(trainer, uneven=uneven), time.perf_counter()
    step = trainer.exchange.after_step
    trainer.exchange = dataclasses.replace(trainer.exchange, after_step=lambda: None)
    while sync.steps < run.steps:
        for schedule in trainer.schedules:
            schedule.last_epoch = sync.steps
        seconds = trainer.timed(1)
        time.sleep((slowness - 1) * seconds * dist.get_rank())
        step()
    seconds = time.perf_counter() - started
    return seconds, sync.stats()["wait_seconds"] / seconds, final_loss(trainer)


def rejoins(arguments: argparse.Namespace) -> None:
    columns = "a new Gloo group", "a rejoin", "with a newcomer", "over the group's time"
    report.table(f"A rejoin of 3 ranks on the {arguments.size} model, in ms", "method", *columns)
    for method in METHODS:
        run = Run(method, 0, arguments.size, "cpu", STEPS, 3)
        times = on_ranks(partial(time_rejoins, arguments.rounds), run)
        report.row(method, *map(report.milliseconds, times), report.ratio(times[2], times[0]))


def replacements(arguments: argparse.Namespace) -> None:
    columns = "undisturbed", "replaced", "replaced, with the optimizer's state"
    report.table("Loss with one of 4 replicas replaced every 100 steps", "", "method", *columns)
    for optimizer, method in [*(("adamw", each) for each in METHODS), ("muon", METHODS[1])]:
        run = Run(method, arguments.seed, arguments.size, "cpu", STEPS, RANKS, optimizer)
        cases = [(range(0), False), (REPLACED_AT, False), (REPLACED_AT, True)]
        usual, *others = (on_ranks(partial(train_and_replace, *case), run) for case in cases)
        costs = [f"{loss:.3f} ({loss / usual - 1:+.1%})" for loss in others]
        report.row(TITLES[optimizer], method, f"{usual:.3f}", *costs)


def slow_replicas(arguments: argparse.Namespace) -> None:
    columns = "second replica", "steps", "uneven", "time", "waiting", "loss"
    report.table("Two replicas, in the time that two fast ones take", "method", *columns)
    cases = [(1, STEPS, False), (SLOWNESS, STEPS, False), (SLOWNESS, STEPS // SLOWNESS, False)]
    for method in METHODS[:2]:
        first = None
        for slowness, steps, uneven in [*cases, (SLOWNESS, STEPS, True)]:
            run = Run(method, arguments.seed, arguments.size, "cpu", steps, 2)
            work = partial(train_with_a_slow_replica, slowness, uneven)
            seconds, waiting, loss = on_ranks(work, run)
            first, speed = first or seconds, "as fast" if slowness == 1 else "half as fast"
            figures = f"{seconds / first:.2f}", f"{waiting:.0%}", f"{loss:.3f}"
            report.row(method, speed, steps, uneven, *figures)


PARTS = {"rejoins": rejoins, "replacements": replacements, "slow": slow_replicas}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.members", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all by default"
    )
    parser.add_argument("--size", choices=SIZES, default="small")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=11, help="timed rejoins of each kind")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    torch.set_num_threads(1)
    for name in arguments.parts or PARTS:
        PARTS[name](arguments)


if __name__ == "__main__":
    main()
