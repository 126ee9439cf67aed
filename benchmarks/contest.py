"""Times contenders in turns, so that all of them see the machine in the same states."""

import ctypes
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gradhook
import torch

from . import Shapes
from .gradients import Gradients

# PyTorch's PowerSGD starts to compress in the third step, and first reuses its state in the fourth.
UNTIMED_ROUNDS = 4


@dataclass(frozen=True)
class Hook:
    title: str
    name: str
    options: dict[str, Any] = field(default_factory=dict)

    def reducer(self, shapes: Shapes, threads: int = 1) -> gradhook.Reducer:
        """A reducer keeps the number of threads that PyTorch has when it is made."""
        torch.set_num_threads(threads)
        reducer = gradhook.Reducer(shapes, self.name, options=self.options)
        torch.set_num_threads(1)
        return reducer


def powersgd(rank: int, name: str = "powersgd") -> Hook:
    options = {"matrix_approximation_rank": rank, "start_powerSGD_iter": 0}
    return Hook(f"{name}, rank {rank}", name, options)


DGC = Hook("dgc, 0.001", "dgc")
HEADLINE = [powersgd(4), DGC]


@dataclass
class Contender:
    """Its `reduce` takes a step in place. The lists hold seconds, with an entry for each round."""

    gradients: Gradients
    reduce: Callable[[torch.Tensor], object]
    after_step: Callable[[], object] = lambda: None
    copies: list[float] = field(default_factory=list)
    steps: list[float] = field(default_factory=list)


def take_turns(contenders: list[Contender], rounds: int) -> None:
    """Each step follows a timed `memcpy`, which is what refills the gradient."""
    space = torch.zeros(max(len(each.gradients.batches[0]) for each in contenders))
    for turn in range(rounds):
        for contender in contenders:
            batches = contender.gradients.batches
            batch = batches[len(contender.steps) % len(batches)]
            flat = space[: len(batch)]
            started = time.perf_counter()
            ctypes.memmove(flat.data_ptr(), batch.data_ptr(), flat.nbytes)
            copied = time.perf_counter()
            contender.reduce(flat)
            contender.steps.append(time.perf_counter() - copied)
            contender.copies.append(copied - started)
            contender.after_step()
            # A step that has gone wrong may well be quick.
            if turn + 1 == rounds and not 0 < flat.abs().max() < torch.inf:
                raise RuntimeError("a step gave only zeros, or values that are not finite")


def warm_up(contenders: list[Contender]) -> None:
    take_turns(contenders, UNTIMED_ROUNDS)
    for contender in contenders:
        contender.copies.clear()
        contender.steps.clear()
