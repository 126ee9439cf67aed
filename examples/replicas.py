"""One replica of a job that goes on when others leave and join. docs/fault-tolerance.md starts three.

It learns to continue Python's own source, so it downloads nothing. A replica's GPUs share its model:

TORCHFT_LIGHTHOUSE=http://HOST:29510 torchrun --nproc-per-node gpu examples/replicas.py
"""

import argparse
import hashlib
import logging
import math
import os
from datetime import timedelta
from pathlib import Path

import gradhook.torchft
import torch
import torch.distributed as dist
import torchft
from llama_hsdp import BATCH, CONTEXT, Llama, shard
from torch.distributed.device_mesh import init_device_mesh

RATE, WARM_UP_STEPS = 4e-3, 20
# It limits how long a frozen replica holds the others up, and must outlast an exchange.
TIMEOUT = timedelta(seconds=20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    steps = parser.parse_args().steps
    # gradhook logs each change of members.
    logging.basicConfig(format="%(message)s")
    logging.getLogger("gradhook").setLevel(logging.INFO)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # This group has only the replica's own ranks.
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    model = Llama(layers=2, width=64).to(device)
    if mesh.size() > 1:
        shard(model, mesh)
    optimizer = torch.optim.AdamW(model.parameters())

    manager = torchft.Manager(
        torchft.ProcessGroupGloo(TIMEOUT), load_state_dict=None, state_dict=None, min_replica_size=2
    )
    sync = gradhook.torchft.LocalSGD(manager, model, optimizer, every=10, state=[optimizer])
    print(f"starting at step {sync.steps}", flush=True)

    source = torch.tensor(list(Path(argparse.__file__).read_bytes()), device=device)
    windows = source.unfold(0, CONTEXT + 1, 1)
    # Replicas draw their batches apart, since none knows who else will be there.
    torch.manual_seed(int.from_bytes(os.urandom(4), "little"))
    while (step := sync.steps) < steps:
        cosine = (1 + math.cos(math.pi * step / steps)) / 2
        optimizer.param_groups[0]["lr"] = RATE * min((step + 1) / WARM_UP_STEPS, cosine)
        optimizer.zero_grad()
        model(windows[torch.randint(len(windows), (BATCH,))]).backward()
        optimizer.step()
        sync.step()
    sync.synchronize()

    with torch.no_grad():
        loss = model(windows[:: len(windows) // 64]).item()
    shared = [each.flatten() for each in sync.state_dict()["shared"].values()]
    digest = hashlib.sha256(repr(torch.cat(shared).tolist()).encode()).hexdigest()[:16]
    print(f"step {sync.steps}: loss {loss:.4f}, weights {digest}", flush=True)
    manager.shutdown(wait=False)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
