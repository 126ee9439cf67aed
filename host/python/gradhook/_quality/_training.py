"""Trains the model through a method."""

import itertools
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LambdaLR

from gradhook._quality import _methods, _optimizers, _text
from gradhook._quality._methods import Exchange, Method
from gradhook._quality._models import LanguageModel
from gradhook._quality._pretrained import Pretrained
from gradhook._quality._runs import Result, Run
from gradhook._quality._sizes import SIZES

HELD_OUT_SEED = 0


class Trainer:
    """One rank's part in a run."""

    def __init__(self, run: Run, method: Method | None = None, asks_hook: bool = False) -> None:
        """`method` stands in for the run's line, which can't hold a path with spaces.

        With `asks_hook`, which all ranks give, a hook that applies momentum gets SGD.
        """
        self.run, self.size, self.method = run, SIZES[run.size], method or Method.parse(run.method)
        self.device, self.started = torch.device(run.device), time.monotonic()
        torch.manual_seed(run.seed)
        name, rate = self.size.pretrained, self.method.rate
        self.network = Pretrained(name) if name else LanguageModel(self.size)
        self.network.to(self.device)
        is_asked = asks_hook and not self.method.local
        claims = _methods.claims(self.method, self.network) if is_asked else {}
        self.hook_applies_momentum = bool(claims.get("applies_momentum"))
        if self.hook_applies_momentum:
            rescales = claims["rescales"]
            self.optimizers = _optimizers.without_momentum(self.network, self.size, rate, rescales)
        else:
            self.optimizers = _optimizers.named(run.optimizer, self.network, rate or self.size.lr)
        share = partial(_optimizers.rate_share, steps=run.steps)
        self.schedules = [LambdaLR(optimizer, share) for optimizer in self.optimizers]
        self.text = _text.of(self.size)
        self.batches = _text.batches(
            self.text.training, self.size, run.seed, dist.get_rank(), run.ranks
        )
        self.exchange = Exchange(self.network)

    def connect(self, how: Callable[..., Exchange] = _methods.connect) -> None:
        """Until then, this rank trains alone."""
        self.exchange = how(self.method, self.network, self.optimizers, self.run.seed)

    def step(self) -> torch.Tensor:
        """Returns the loss on this rank's batch."""
        self.network.zero_grad()
        loss = self.loss_of(self.exchange.model, next(self.batches))
        loss.backward()
        if not self.hook_applies_momentum:
            torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0, foreach=True)
        for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
            _optimizers.step(optimizer, self.device)
            schedule.step()
        self.exchange.after_step()
        return loss.detach()

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.step()

    def timed(self, steps: int) -> float:
        """Trains, and returns the seconds that it took."""
        started = time.perf_counter()
        self.train(steps)
        return time.perf_counter() - started

    def loss_of(self, model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            loss: torch.Tensor = model(batch.to(self.device))
        return loss

    @torch.no_grad()
    def held_out_loss(self, batches: int) -> float:
        """On the same sequences, whatever the seed and the number of ranks."""
        stream = _text.batches(self.text.held_out, self.size, HELD_OUT_SEED, rank=0, ranks=1)
        own = itertools.islice(stream, dist.get_rank(), batches, self.run.ranks)
        losses = (self.loss_of(self.network, batch).item() for batch in own)
        return sum_over_ranks(sum(losses)) / batches

    def finish(self) -> Result:
        """All ranks call it after the run's last step."""
        self.exchange.finish()
        return Result(
            loss=self.held_out_loss(self.size.held_out_batches),
            link_bytes=self.exchange.job.stats()["link_bytes"] / self.run.steps,
            dense_link_bytes=dense_link_bytes(self.network, self.run.ranks),
            seconds=time.monotonic() - self.started,
        )


def sum_over_ranks(own: float) -> float:
    total = torch.tensor(own, dtype=torch.float64)
    dist.all_reduce(total)
    return total.item()


def dense_link_bytes(network: torch.nn.Module, ranks: int) -> float:
    """What each rank sends in a ring all-reduce of the gradients."""
    return sum(parameter.nbytes for parameter in network.parameters()) * 2 * (ranks - 1) / ranks


def train(run: Run) -> Result:
    """All ranks call it."""
    trainer = Trainer(run, asks_hook=True)
    trainer.connect()
    trainer.train(run.steps)
    return trainer.finish()
