"""One run: a process for each rank trains the model through a method."""

import itertools
import os
import pickle
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import gradhook
import torch
import torch._dynamo  # Optimizers import it, which would take seconds in each rank.
import torch.distributed as dist
from torch.multiprocessing import start_processes
from torch.optim.lr_scheduler import LambdaLR

from ..models import LanguageModel
from . import methods, optimizers, text
from .methods import Exchange, Method
from .pretrained import Pretrained
from .runs import Result, Run
from .sizes import SIZES

HELD_OUT_SEED = 0

Outcome = TypeVar("Outcome")


class Trainer:
    """One rank's part in a run."""

    def __init__(self, run: Run, has_own_momentum: bool = False) -> None:
        self.run, self.size, self.method = run, SIZES[run.size], Method.parse(run.method)
        self.device, self.clips = torch.device(run.device), not has_own_momentum
        torch.manual_seed(run.seed)
        name = self.size.pretrained
        self.network = (Pretrained(name) if name else LanguageModel(self.size)).to(self.device)
        if has_own_momentum:
            self.optimizers = optimizers.without_momentum(self.method, self.network, self.size)
        else:
            rate = self.method.rate or self.size.lr
            self.optimizers = optimizers.named(run.optimizer, self.network, rate)
        share = partial(optimizers.rate_share, steps=run.steps)
        self.schedules = [LambdaLR(optimizer, share) for optimizer in self.optimizers]
        self.text = text.of(self.size)
        self.batches = text.batches(
            self.text.training, self.size, run.seed, dist.get_rank(), run.ranks
        )
        self.exchange = Exchange(self.network)

    def connect(self, how: Callable[..., Exchange] = methods.connect) -> None:
        """Until then, this rank trains alone."""
        self.exchange = how(self.method, self.network, self.optimizers, self.run.seed)

    def train(self, steps: int) -> None:
        for batch in itertools.islice(self.batches, steps):
            self.network.zero_grad()
            self.loss_of(self.exchange.model, batch).backward()
            if self.clips:
                torch.nn.utils.clip_grad_norm_(self.network.parameters(), 1.0, foreach=True)
            for optimizer, schedule in zip(self.optimizers, self.schedules, strict=True):
                optimizers.step(optimizer, self.device)
                schedule.step()
            self.exchange.after_step()

    def timed(self, steps: int) -> float:
        """Trains, and returns the seconds that it took."""
        started = time.perf_counter()
        self.train(steps)
        return time.perf_counter() - started

    def loss_of(self, model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type == "cuda"):
            return model(batch.to(self.device))

    @torch.no_grad()
    def held_out_loss(self, batches: int) -> float:
        """On the same sequences, whatever the seed and the number of ranks."""
        stream = text.batches(self.text.held_out, self.size, HELD_OUT_SEED, rank=0, ranks=1)
        own = itertools.islice(stream, dist.get_rank(), batches, self.run.ranks)
        losses = (self.loss_of(self.network, batch).item() for batch in own)
        total = torch.tensor(sum(losses), dtype=float)
        dist.all_reduce(total)
        return total.item() / batches


def dense_link_bytes(network: torch.nn.Module, ranks: int) -> float:
    """What each rank sends in a ring all-reduce of the gradients."""
    return sum(parameter.nbytes for parameter in network.parameters()) * 2 * (ranks - 1) / ranks


def train(run: Run) -> Result:
    return on_ranks(train_rank, run)


def train_rank(run: Run) -> Result:
    started, method = time.monotonic(), Method.parse(run.method)
    trainer = Trainer(run, not method.local and methods.applies_momentum(method))
    trainer.connect()
    trainer.train(run.steps)
    trainer.exchange.finish()
    return Result(
        loss=trainer.held_out_loss(trainer.size.held_out_batches),
        link_bytes=trainer.exchange.job.stats()["link_bytes"] / run.steps,
        dense_link_bytes=dense_link_bytes(trainer.network, run.ranks),
        seconds=time.monotonic() - started,
    )


def start_on_loopback(work: Callable[[int], None], run: Run) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # Forked ranks start with PyTorch and the text at hand, but CUDA may not survive a fork.
    start_processes(work, (), run.ranks, start_method="fork" if run.device == "cpu" else "spawn")


def on_ranks(
    work: Callable[[Run], Outcome], run: Run, start: Callable[..., None] = start_on_loopback
) -> Outcome:
    """Calls `work(run)` in a new process for each rank, and returns the first rank's outcome."""
    text.of(SIZES[run.size])
    with tempfile.TemporaryDirectory() as name:
        start(partial(as_rank, work, run, Path(name)), run)
        outcome = pickle.loads(Path(name, "outcome").read_bytes())
    if isinstance(outcome, gradhook.Error):
        raise outcome
    return outcome


def as_rank(work: Callable[[Run], Any], run: Run, folder: Path, rank: int) -> None:
    # Gloo, since NCCL refuses ranks that share a GPU.
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=run.ranks)
    if run.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    try:
        outcome = work(run)
    except gradhook.Error as error:
        outcome = error
    if rank == 0:
        (folder / "outcome").write_bytes(pickle.dumps(outcome))
    dist.barrier()
    dist.destroy_process_group()
