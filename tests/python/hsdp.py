"""A model with all that makes sharding awkward, on a mesh of replicas and shards."""

import torch
import torch.distributed as dist
from models import batch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import Shard

HAS_2D_ROUTE = hasattr(FSDPModule, "set_custom_all_reduce")


class Block(nn.Module):
    """Its rows don't divide, and one weight has a single row, so that some shards are empty."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.gate = nn.Linear(32, 45), nn.Linear(45, 32), nn.Linear(32, 1)

    def forward(self, inputs):
        return inputs + self.down(self.up(inputs).tanh()) * self.gate(inputs).sigmoid()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.blocks = nn.Linear(32, 32), nn.Sequential(Block(), Block())
        self.sometimes, self.uses_all = nn.Linear(32, 32), True
        self.first.bias.requires_grad_(False)

    def forward(self, inputs):
        outputs = self.blocks(self.first(inputs))
        return self.sometimes(outputs) if self.uses_all else outputs


def mesh(replicas=2):
    shape = (replicas, dist.get_world_size() // replicas)
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))


def sharded(on, model=None, **keywords):
    model = model or Net()
    fully_shard(model.blocks[0].up, mesh=on, shard_placement_fn=by_columns, **keywords)
    for block in model.blocks:
        fully_shard(block, mesh=on, **keywords)
    return fully_shard(model, mesh=on, **keywords)


def by_columns(parameter):
    return Shard(parameter.ndim - 1)


def shards(model):
    named = model.named_parameters()
    return {name: p.grad.to_local().clone() for name, p in named if p.grad is not None}


def backward(model, step, factor=1.0):
    model.zero_grad()
    (model(batch(step)).float().square().mean() * factor).backward()
    return shards(model)


def whole(model):
    named = model.named_parameters()
    return {name: p.grad.full_tensor() for name, p in named if p.grad is not None}
