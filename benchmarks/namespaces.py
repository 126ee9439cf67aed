"""Runs a section in a network namespace of its own, so the machine's network is never touched."""

import os
import pkgutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from . import REPOSITORY


def run(
    section: str, needs: str, probe: str, function: Callable[..., None], *arguments: object
) -> bool:
    """Calls `function` in a new process. If the command `probe` fails, says so and is false."""
    isolate = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    command = f"{' '.join(isolate)} sh -c '{probe}'"
    tried = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
    if tried.returncode != 0:
        print(f"\nSkipped {section}: it needs {needs} to work ({tried.stderr.strip()}).")
        return False
    name = function.__name__
    code = f"from {function.__module__} import {name}; {name}(*{arguments!r})"
    # PyTorch's advice on DDP's options would land in the middle of tables.
    environment = os.environ | {"TORCH_CPP_LOG_LEVEL": "ERROR"}
    sys.stdout.flush()
    subprocess.run(
        [*isolate, sys.executable, "-c", code], cwd=REPOSITORY, env=environment, check=True
    )
    return True


def run_on_loopback(section: str, work: Callable[[int], None], ranks: int, rounds: int) -> None:
    """Calls `work(rounds)` on each rank of a Gloo group, whose link `limit` can slow."""
    probe, needs = "ip link set lo up && tc qdisc show", "`unshare`, `ip` and `tc`"
    run(section, needs, probe, spawn_ranks, f"{work.__module__}:{work.__name__}", ranks, rounds)


def spawn_ranks(work: str, ranks: int, rounds: int) -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(as_rank, (work, ranks, rounds, folder), nprocs=ranks)


def as_rank(rank: int, work: str, ranks: int, rounds: int, folder: str) -> None:
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    pkgutil.resolve_name(work)(rounds)
    dist.destroy_process_group()


def limit(interface: str, rate: str, burst: str, queue: str = "100ms") -> None:
    """In the units of `tc`. On the loopback, all ranks and both directions share the rate."""
    command = f"tc qdisc replace dev {interface} root tbf rate {rate} burst {burst} latency {queue}"
    subprocess.run(command.split(), check=True)


def sent_bytes() -> int:
    """What Gloo's interface has counted, with the headers of its packets."""
    lines = [
        line.replace(":", " ").split() for line in Path("/proc/net/dev").read_text().splitlines()
    ]
    return next(int(line[9]) for line in lines if line[0] == os.environ["GLOO_SOCKET_IFNAME"])
