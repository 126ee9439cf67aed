"""Trains a small network on made-up data through PowerSGD. It downloads nothing.

torchrun --nproc-per-node 2 examples/small.py
"""

import hashlib
import sys

import gradhook
import torch
import torch.distributed as dist
from torch import nn

STEPS = 200


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    teacher = nn.Linear(32, 10).requires_grad_(False)
    network = nn.Sequential(
        nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )
    model = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    options = {"matrix_approximation_rank": 2, "start_powerSGD_iter": 0}
    hook = gradhook.register(model, "powersgd", options, optimizer=optimizer)

    held_out = torch.randn(1000, 32)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(STEPS):
        inputs = torch.randn(64, 32)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), teacher(inputs).argmax(1)).backward()
        optimizer.step()

    accuracy = (network(held_out).argmax(1) == teacher(held_out).argmax(1)).float().mean()
    weights = nn.utils.parameters_to_vector(network.parameters()).tolist()
    stats = hook.stats()
    sys.stdout.write(
        f"rank {dist.get_rank()}: accuracy {accuracy:.1%}, "
        f"{stats['dense_bytes'] / stats['sent_bytes']:.1f} times fewer bytes, "
        f"weights {hashlib.sha256(repr(weights).encode()).hexdigest()[:16]}\n"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
