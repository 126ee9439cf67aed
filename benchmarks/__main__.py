"""Measures gradhook beside its peers, and prints the tables as Markdown."""

import argparse
import os
import platform
import time
from pathlib import Path

import torch
import torch.distributed as dist
from gradhook._quality._sizes import FROM_SCRATCH

from . import cluster, following, latency, layers, local_steps, memory, network, nodes, scale, step
from .python_hooks import costs as python_costs

SECTIONS = {
    "peers": step.beside_peers,
    "builtins": step.other_builtins,
    "network": network.end_to_end,
    "latency": latency.round_trips,
    "nodes": nodes.two_levels,
    "cluster": cluster.simulation,
    "local-steps": local_steps.costs,
    "following": following.choices,
    "layers": layers.cost,
    "python": python_costs,
    "memory": memory.peaks_and_growth,
    "scale": scale.sizes,
    "threads": scale.threads,
    "ranks": scale.ranks,
}


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.machine()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}; all by default"
    )
    parser.add_argument("--model", choices=["resnet50", "gpt2"], help="only this model")
    parser.add_argument(
        "--size", choices=FROM_SCRATCH, default="small", help="for local-steps and following"
    )
    parser.add_argument("--hook", default="", help="only rows whose name holds this text")
    parser.add_argument("--rounds", type=int, default=11, help="timed steps of each contender")
    parser.add_argument(
        "--long", action="store_true", help="follow memory for 1,000 steps on GPT-2 too"
    )
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]}; choose from {', '.join(SECTIONS)}")
    if arguments.rounds < 3:
        parser.error("--rounds must be at least 3, for quartiles")
    arguments.models = [arguments.model] if arguments.model else ["resnet50", "gpt2"]

    print(
        f"{processor()}, {os.cpu_count()} cores, {torch.backends.cpu.get_cpu_capability()}, "
        f"PyTorch {torch.__version__}, load average {os.getloadavg()[0]:.1f}. "
        f"Medians of {arguments.rounds} rounds, with quartiles in brackets."
    )
    started = time.monotonic()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](arguments)
    dist.destroy_process_group()
    print(f"\nThis took {time.monotonic() - started:.0f} s.")


if __name__ == "__main__":
    main()
