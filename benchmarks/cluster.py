"""A simulation of what goes between 8 to 512 nodes of 8 GPUs. No network takes part.

`gradhook compare` runs each real hook as one node of many that all send the same, and counts its
bytes as ring collectives would move them. A node's GPUs share out that work, and have one link.
"""

import json
import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import gradhook
import torch

from examples.llama_hsdp import Block

from .report import row, table

NODES = [8, 32, 128, 512]
WIDTH, STEPS = 768, 3
HOOKS = [
    "bf16",
    "int8",
    "quantize",
    "powersgd",
    "powersgd-quantized",
    "dgc",
    "topk",
    "signsgd",
    "demo",
    "sparseloco",
]


def record(trace: Path) -> None:
    shapes = {name: weight.shape for name, weight in Block(WIDTH).named_parameters()}
    reducer = gradhook.Reducer(shapes, "dense")
    reducer.record(trace, STEPS)
    for _ in range(STEPS):
        reducer.reduce(torch.randn(sum(shape.numel() for shape in shapes.values())))


def estimate(trace: Path, nodes: int) -> dict[str, Any]:
    flags = [f"--replay={trace}", f"--world-size={nodes}", "--bucket-mb=1000", "--json"]
    output = subprocess.check_output([sys.executable, "-m", "gradhook", "compare", *HOOKS, *flags])
    return {each["label"]: each["per_step"] for each in json.loads(output)["hooks"]}


def simulation(_: Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        record(trace := Path(folder) / "block.safetensors")
        costs = {nodes: estimate(trace, nodes) for nodes in NODES}
    columns = ["rounds", *(f"{nodes} nodes" for nodes in NODES), "worse than `bf16` from"]
    table("Simulated bytes on a node's link, as a share of plain averaging's", "hook", *columns)
    for hook in HOOKS:
        shares = {
            n: cost[hook]["link_bytes"] / cost["dense"]["link_bytes"] for n, cost in costs.items()
        }
        losing = [
            n for n, cost in costs.items() if cost[hook]["link_bytes"] > cost["bf16"]["link_bytes"]
        ]
        rounds = max(cost[hook]["messages"] for cost in costs.values())
        row(
            hook,
            f"{rounds:g}",
            *(f"{share:.1%}" for share in shares.values()),
            f"{losing[0]} nodes" if losing else "",
        )
