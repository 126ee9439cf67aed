"""Round trips in a training step, between two sites that are far apart.

Each round times a step without the delay and one with it. The difference, over the delay, is the
count: CPU time is in both, and cancels. Where ranks share cores, some of it hides in the waits of
the second step, so the count may be low. "At most" takes all of that step for waiting.
"""

import os
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import gradhook
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import (
    debugging_hooks,
    default_hooks,
    powerSGD_hook,
)
from torch.nn.parallel import DistributedDataParallel

from . import namespaces, peers
from .contest import UNTIMED_ROUNDS, Hook, powersgd
from .report import milliseconds, row, spread, table
from .sites import INTERFACE, Sites, processes

ROUND_TRIP_SECONDS = 0.020
WORLD_SIZES = [2, 8]
BUCKETS, WIDTH, BATCH = 12, 128, 8
LAYER_MB = WIDTH * WIDTH * 4 / 2**20
# A step of hundreds of round trips takes seconds and varies little, so it gets fewer rounds.
ENOUGH_SECONDS, FEWEST_ROUNDS = 2.0, 3

Make = Callable[[bool], DistributedDataParallel]


def plain(finds_unused: bool, bucket_cap_mb: float = LAYER_MB) -> DistributedDataParallel:
    layers = (torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(BUCKETS))
    return DistributedDataParallel(
        torch.nn.Sequential(*layers),
        bucket_cap_mb=bucket_cap_mb,
        find_unused_parameters=finds_unused,
    )


def with_peer(hook: Callable[..., object], finds_unused: bool) -> DistributedDataParallel:
    model = plain(finds_unused)
    model.register_comm_hook(None, hook)
    return model


def with_powersgd(finds_unused: bool) -> DistributedDataParallel:
    # With more than one bucket it can hang on Gloo. So can DDP's search for unused parameters,
    # on the same group.
    model, state = plain(finds_unused, bucket_cap_mb=1000), peers.powersgd_state(4)
    state.process_group = dist.new_group()
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


def with_ours(hook: Hook, finds_unused: bool) -> DistributedDataParallel:
    model = plain(finds_unused)
    gradhook.register(model, hook.name, options=hook.options)
    return model


def contenders(wanted: str) -> dict[str, Make]:
    ours = [Hook("dense", "dense"), powersgd(4), Hook("topk", "topk")]
    others: dict[str, Make] = {
        "PyTorch fp16": partial(with_peer, default_hooks.fp16_compress_hook),
        "PyTorch PowerSGD, rank 4, one bucket": with_powersgd,
        **{f"gradhook {hook.title}": partial(with_ours, hook) for hook in ours},
    }
    # The first shows the method's noise, and what DDP's own search for unused parameters costs.
    baselines: dict[str, Make] = {
        "no communication": partial(with_peer, debugging_hooks.noop_hook),
        "PyTorch, no hook": plain,
    }
    return baselines | {name: make for name, make in others.items() if wanted in name}


@dataclass
class Times:
    """A contender's seconds for a step in each round, without the delay and with it."""

    near: list[float] = field(default_factory=list)
    far: list[float] = field(default_factory=list)

    def are_enough(self) -> bool:
        return len(self.far) >= FEWEST_ROUNDS and sum(self.far) >= ENOUGH_SECONDS

    def round_trips(self) -> list[float]:
        pairs = zip(self.near, self.far, strict=True)
        return [(far - near) / ROUND_TRIP_SECONDS for near, far in pairs]


class Race:
    """Ranks start each step together, and pool their times, without using the network."""

    def __init__(self, ranks: int, rounds: int, wanted: str, store: str) -> None:
        self.ranks, self.rounds, self.store = ranks, rounds, store
        self.contenders = contenders(wanted)
        self.sites = Sites()
        self.barrier = processes.Barrier(ranks)
        self.seconds = processes.RawArray("d", ranks)

    def take_part(self, rank: int) -> None:
        dist.init_process_group("gloo", f"file://{self.store}", rank=rank, world_size=self.ranks)
        torch.manual_seed(rank)
        models = {
            (name, finds_unused): make(finds_unused)
            for finds_unused in (False, True)
            for name, make in self.contenders.items()
        }
        for _ in range(UNTIMED_ROUNDS):
            for model in models.values():
                self.step(rank, model, 0)
        times = {key: Times() for key in models}
        for _ in range(self.rounds):
            for key, model in models.items():
                if not times[key].are_enough():
                    times[key].near.append(self.step(rank, model, 0))
                    times[key].far.append(self.step(rank, model, ROUND_TRIP_SECONDS))
        if rank == 0:
            self.report(times)
        # No rank may close its sockets, or remove the store, while another is at work.
        self.barrier.wait()
        dist.destroy_process_group()

    def step(self, rank: int, model: DistributedDataParallel, round_trip: float) -> float:
        """The slowest rank's seconds for forward and backward. All ranks get the same number."""
        model.zero_grad()
        inputs = torch.randn(BATCH, WIDTH)
        self.sites.set_round_trip(round_trip)
        self.barrier.wait()
        started = time.perf_counter()
        model(inputs).square().sum().backward()
        self.seconds[rank] = time.perf_counter() - started
        self.barrier.wait()
        # A step that has gone wrong may well be quick.
        if not all(0 < each.grad.abs().max() < torch.inf for each in model.parameters()):
            raise RuntimeError("a step gave only zeros, or values that are not finite")
        return max(self.seconds)

    def report(self, times: dict[tuple[str, bool], Times]) -> None:
        apart = f"{1e3 * ROUND_TRIP_SECONDS:.0f} ms apart"
        for finds_unused, option in [(False, ""), (True, ", `find_unused_parameters`")]:
            title = f"{self.ranks} ranks at two sites, {BUCKETS} buckets{option}"
            columns = ["round trips", "at most", "ms with no delay", f"ms when {apart}", "rounds"]
            table(title, "step", *columns)
            for name in self.contenders:
                own = times[name, finds_unused]
                near, far = milliseconds(own.near), milliseconds(own.far)
                most = f"{min(own.far) / ROUND_TRIP_SECONDS:.1f}"
                row(name, spread(own.round_trips(), 1), most, near, far, len(own.far))


def round_trips(arguments: Namespace) -> None:
    probe = "ip tuntap add mode tun"
    needs = "`unshare`, `ip` and /dev/net/tun"
    namespaces.run("the latency", needs, probe, in_namespace, arguments.rounds, arguments.hook)


def in_namespace(rounds: int, wanted: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = INTERFACE
    for ranks in WORLD_SIZES:
        with tempfile.TemporaryDirectory() as folder:
            race = Race(ranks, rounds, wanted, f"{folder}/store")
            race.sites.run(race.take_part, ranks)
