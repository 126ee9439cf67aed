"""Trains a small Llama-style model under HSDP, and compresses only between its replicas.

It learns to continue Python's own source, so it downloads nothing. Each node is a replica. On one
machine, two groups of ranks stand in for nodes:

torchrun --nproc-per-node 4 examples/llama_hsdp.py --shards 2
"""

import argparse
import os
import sys
from pathlib import Path

import gradhook
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

HEAD_WIDTH, CONTEXT, BATCH = 32, 64, 8


def rotate(heads: torch.Tensor) -> torch.Tensor:
    """Rotary position embedding."""
    places, pairs = (torch.arange(n, device=heads.device) for n in (heads.size(2), HEAD_WIDTH // 2))
    angles = places[:, None] * 1e4 ** (-2 * pairs / HEAD_WIDTH)
    (first, second), cos, sin = heads.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        hidden = 8 * width // 3
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.key, self.value, self.out = (
            nn.Linear(width, width, False) for _ in "qkvo"
        )
        self.gate, self.up = nn.Linear(width, hidden, False), nn.Linear(width, hidden, False)
        self.down = nn.Linear(hidden, width, False)

    def forward(self, stream: torch.Tensor) -> torch.Tensor:
        normed = self.attention_norm(stream)
        query, key, value = (
            layer(normed).unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        heads = nn.functional.scaled_dot_product_attention(
            rotate(query), rotate(key), value, is_causal=True
        )
        stream = stream + self.out(heads.transpose(1, 2).flatten(2))
        normed = self.mlp_norm(stream)
        return stream + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


class Llama(nn.Module):
    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.RMSNorm(width), nn.Linear(width, 256, False)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next byte."""
        logits = self.head(self.norm(self.blocks(self.embedding(text[:, :-1]))))
        return nn.functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def shard(model: Llama, mesh: DeviceMesh) -> Llama:
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hook", default="quantize", help="a built-in's name, a .wasm or a .toml")
    parser.add_argument("--shards", type=int, default=os.environ.get("LOCAL_WORLD_SIZE"))
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(
        device,
        (dist.get_world_size() // arguments.shards, arguments.shards),
        mesh_dim_names=("replicate", "shard"),
    )
    torch.manual_seed(0)
    # Older PyTorch can't hand over its average between replicas, so it is told of none.
    is_old = not hasattr(FSDPModule, "set_custom_all_reduce")
    model = shard(Llama(layers=2, width=128), mesh["shard"] if is_old else mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    replicas = mesh.get_group("replicate") if is_old else None
    hook = gradhook.register(model, arguments.hook, optimizer=optimizer, replicate_group=replicas)

    source = torch.tensor(list(Path(argparse.__file__).read_bytes()), device=device)
    windows = source.unfold(0, CONTEXT + 1, 1)
    torch.manual_seed(1 + dist.get_rank())
    for step in range(arguments.steps):
        optimizer.zero_grad()
        loss = model(windows[torch.randint(len(windows), (BATCH,))])
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if dist.get_rank() == 0 and (step % 20 == 0 or step + 1 == arguments.steps):
            sys.stdout.write(f"step {step}: loss {loss.item():.3f}\n")

    if dist.get_rank() == 0:
        stats = hook.stats()
        ratio = stats["dense_bytes"] / stats["sent_bytes"]
        sys.stdout.write(f"{ratio:.1f} times fewer bytes handed to collectives between replicas\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
