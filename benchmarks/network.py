"""Training steps of ResNet-18 under DDP, on two ranks that share a slow loopback link.

The link is that of a new network namespace, so the machine's own is never touched.
"""

import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import gradhook
import torch
import torch.distributed as dist
import torchvision
from torch.distributed.algorithms.ddp_comm_hooks import (
    debugging_hooks,
    default_hooks,
    powerSGD_hook,
)
from torch.nn.parallel import DistributedDataParallel

from . import gradients, namespaces, peers
from .contest import HEADLINE, UNTIMED_ROUNDS, Hook
from .report import milliseconds, ratios, row, spread, table

RANKS, BATCH, SIDE = 2, 8, 32
GIGABITS = [1, 10]
BASELINE = "no communication"


def with_peer(
    hook: Callable[..., object] | None, state: object = None, bucket_cap_mb: int | None = None
) -> DistributedDataParallel:
    model = DistributedDataParallel(torchvision.models.resnet18(), bucket_cap_mb=bucket_cap_mb)
    if hook is not None:
        model.register_comm_hook(state, hook)
    return model


def with_ours(hook: Hook) -> DistributedDataParallel:
    model = with_peer(None)
    gradhook.register(model, hook.name, options=hook.options)
    return model


def contenders() -> dict[str, Callable[[], DistributedDataParallel]]:
    ours = [*HEADLINE, Hook("bf16", "bf16"), Hook("dense", "dense")]
    return {
        BASELINE: partial(with_peer, debugging_hooks.noop_hook),
        "PyTorch, no hook": partial(with_peer, None),
        "PyTorch fp16": partial(with_peer, default_hooks.fp16_compress_hook),
        "PyTorch bf16": partial(with_peer, default_hooks.bf16_compress_hook),
        # With more than one bucket it can hang on Gloo.
        "PyTorch PowerSGD, rank 4": partial(
            with_peer, powerSGD_hook.powerSGD_hook, peers.powersgd_state(4), bucket_cap_mb=1000
        ),
        **{f"gradhook {hook.title}": partial(with_ours, hook) for hook in ours},
    }


def train(rounds: int) -> None:
    rank = dist.get_rank()
    torch.manual_seed(0)
    models = {name: make() for name, make in contenders().items()}
    optimizers = {name: torch.optim.SGD(m.parameters(), lr=0.001) for name, m in models.items()}
    images, labels = (data[rank::RANKS].split(BATCH)[:-1] for data in gradients.digits(SIDE))

    def step(name: str, turn: int) -> float:
        dist.barrier()
        started, batch = time.perf_counter(), turn % len(images)
        optimizers[name].zero_grad()
        torch.nn.functional.cross_entropy(models[name](images[batch]), labels[batch]).backward()
        optimizers[name].step()
        slowest = torch.tensor(time.perf_counter() - started)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        return float(slowest)

    def take_turns(turns: int) -> dict[str, list[float]]:
        times = [[step(name, turn) for name in models] for turn in range(turns)]
        return {name: [each[at] for each in times] for at, name in enumerate(models)}

    take_turns(UNTIMED_ROUNDS)
    by_speed = []
    for gigabits in GIGABITS:
        if rank == 0:
            namespaces.limit("lo", f"{gigabits}gbit", burst="1mb")
        by_speed.append(take_turns(rounds))
    if rank == 0:
        report(by_speed)


def report(by_speed: list[dict[str, list[float]]]) -> None:
    columns = [f"{n} Gbit/s, {unit}" for n in GIGABITS for unit in ("ms", f"over {BASELINE}")]
    table(f"ResNet-18 on {RANKS} ranks, batch {BATCH} of {SIDE} x {SIDE}", "step", *columns)
    for name in by_speed[0]:
        cells = []
        for times in by_speed:
            cells += [milliseconds(times[name]), spread(ratios(times[name], times[BASELINE]), 2)]
        row(name, *cells)


def end_to_end(arguments: Namespace) -> None:
    namespaces.run_on_loopback("the network", train, RANKS, arguments.rounds)
