"""Training steps on two torchrun nodes of two ranks, with only the link between the nodes limited.

Each node is a new network namespace, so the machine's own network is never touched.
"""

import os
import subprocess
import sys
import time
from argparse import Namespace

import gradhook
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import debugging_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from examples.llama_hsdp import CONTEXT, Llama, shard

from . import REPOSITORY, namespaces
from .report import milliseconds, ratios, row, spread, table

RANKS_PER_NODE, GIGABITS, UNTIMED_ROUNDS = 2, 1, 4
LAYERS, WIDTH = 4, 512
OURS = "DDP, int8 between nodes"


def link_bytes(hook: gradhook.Hook | None) -> int:
    return hook.stats()["link_bytes"] if hook else 0


def contenders() -> dict[str, tuple[torch.nn.Module, gradhook.Hook | None]]:
    mesh = init_device_mesh("cpu", (2, RANKS_PER_NODE), mesh_dim_names=("replicate", "shard"))

    def make(
        is_sharded: bool, hook: str | None = None, between: str = "nodes"
    ) -> tuple[torch.nn.Module, gradhook.Hook | None]:
        torch.manual_seed(0)
        llama = Llama(LAYERS, WIDTH)
        model = shard(llama, mesh) if is_sharded else DistributedDataParallel(llama)
        return model, gradhook.register(model, hook, between=between) if hook else None

    silent, _ = make(False)
    silent.register_comm_hook(None, debugging_hooks.noop_hook)
    return {
        "no communication": (silent, None),
        "DDP, no hook": make(False),
        "HSDP, no hook": make(True),
        "DDP, int8 between ranks": make(False, "int8", "ranks"),
        "DDP, dense between nodes": make(False, "dense"),
        OURS: make(False, "int8"),
        "HSDP, int8": make(True, "int8"),
    }


def train(rounds: int) -> None:
    dist.init_process_group("gloo")
    models = contenders()
    optimizers = {name: torch.optim.SGD(m.parameters(), lr=0.01) for name, (m, _) in models.items()}
    torch.manual_seed(dist.get_rank())

    def step(name: str) -> tuple[float, float, float]:
        """The slowest rank's seconds, and node 0's bytes by the link and by its ranks' `stats()`."""
        model, hook = models[name]
        before = namespaces.sent_bytes(), link_bytes(hook)
        dist.barrier()
        started = time.perf_counter()
        optimizers[name].zero_grad()
        model(torch.randint(256, (1, CONTEXT + 1))).backward()
        optimizers[name].step()
        slowest = torch.tensor(time.perf_counter() - started)
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        dist.all_reduce(by_stats := torch.tensor(link_bytes(hook) - before[1]))
        return float(slowest), namespaces.sent_bytes() - before[0], int(by_stats) / 2

    turns = [{name: step(name) for name in models} for _ in range(UNTIMED_ROUNDS + rounds)]
    if dist.get_rank() == 0:
        report(
            {
                name: list(zip(*(turn[name] for turn in turns[UNTIMED_ROUNDS:]), strict=True))
                for name in models
            }
        )
    dist.destroy_process_group()


def report(samples: dict[str, list[tuple[float, ...]]]) -> None:
    columns = ["ms", f"over {OURS}", "MB on the link", "MB by `stats()`"]
    table(f"Two nodes of {RANKS_PER_NODE} ranks at {GIGABITS} Gbit/s", "step", *columns)
    for name, (seconds, *counts) in samples.items():
        megabytes = [f"{sum(each) / len(each) / 1e6:.2f}" if any(each) else "" for each in counts]
        row(name, milliseconds(seconds), spread(ratios(seconds, samples[OURS][0]), 2), *megabytes)


def two_levels(arguments: Namespace) -> None:
    probe, needs = "ip link add type veth && tc qdisc show", "`unshare`, `ip` and `tc`"
    namespaces.run("the nodes", needs, probe, in_namespace, arguments.rounds)


def in_namespace(rounds: int) -> None:
    script = REPOSITORY / "tests/python/scripts/two_nodes.sh"
    training = [f"--nproc-per-node={RANKS_PER_NODE}", "--module", "benchmarks.nodes", str(rounds)]
    environment = os.environ | {"LINK_RATE": f"{GIGABITS}gbit", "OMP_NUM_THREADS": "1"}
    subprocess.run(["bash", script, sys.executable, *training], env=environment, check=True)


if __name__ == "__main__":
    train(int(sys.argv[1]))
