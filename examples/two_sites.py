"""Trains a small language model with Muon at two sites, over whatever link joins them.

It learns to continue Python's own source, so it downloads nothing. It needs PyTorch 2.9 or later.
On one machine, two processes stand in for the sites:

torchrun --nproc-per-node 2 examples/two_sites.py

At two real sites, run this at each, with SITE as 0 or 1. A site's GPUs share one replica:

torchrun --nnodes 2 --node-rank SITE --master-addr FIRST_SITE --nproc-per-node gpu examples/two_sites.py
"""

import argparse
import logging
import sys
import time
from pathlib import Path

import gradhook
import torch
import torch.distributed as dist
from llama_hsdp import BATCH, CONTEXT, Llama, shard
from torch.distributed.device_mesh import init_device_mesh

SITES = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    # gradhook logs each choice of a round's length, and the reason.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("gradhook").setLevel(logging.INFO)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    shards = dist.get_world_size() // SITES
    mesh = init_device_mesh(device, (SITES, shards), mesh_dim_names=("site", "shard"))
    torch.manual_seed(0)
    model = Llama(layers=2, width=128).to(device)
    if shards > 1:
        shard(model, mesh["shard"])

    matrices = [each for each in model.blocks.parameters() if each.ndim == 2]
    others = [each for each in model.parameters() if all(each is not one for one in matrices)]
    optimizers = [
        torch.optim.Muon(matrices, lr=8e-3, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=4e-3),
    ]
    schedules = [torch.optim.lr_scheduler.CosineAnnealingLR(each, steps) for each in optimizers]

    sync = gradhook.LocalSGD(model, optimizers, every="auto")

    source = torch.tensor(list(Path(argparse.__file__).read_bytes()), device=device)
    training, held_out = source.split(len(source) * 9 // 10)
    windows = training.unfold(0, CONTEXT + 1, 1)
    torch.manual_seed(1 + dist.get_rank())
    started = time.perf_counter()
    for _ in range(steps):
        model.zero_grad()
        model(windows[torch.randint(len(windows), (BATCH,))]).backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        sync.step()
    sync.synchronize()
    seconds, stats = time.perf_counter() - started, sync.stats()

    with torch.no_grad():
        loss = model(held_out.unfold(0, CONTEXT + 1, CONTEXT)).item()
    sys.stdout.write(
        f"rank {dist.get_rank()}: held-out loss {loss:.4f} after {seconds:.1f} s, of which "
        f"{stats['wait_seconds']:.1f} s waiting; {stats['link_bytes'] / 1e6:.1f} MB sent in "
        f"{stats['steps']} rounds\n"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
