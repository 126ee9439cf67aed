"""One model, laid out over the job's ranks in each way that `register` takes."""

import functools
from typing import Any, NamedTuple

import gradhook
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

WIDTH, EXPERTS = 32, 4


class Experts(nn.Module):
    """A rank's tokens go to the experts that it has."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH)

    def forward(self, inputs):
        return torch.einsum("bsi,eio->ebso", inputs, local(self.weight)).tanh().sum(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.experts = Experts()

    def forward(self, inputs):
        hidden = self.down(self.up(self.norm(self.first(inputs))).tanh())
        return hidden + self.experts(hidden)


class Layout(NamedTuple):
    model: nn.Module
    weights: dict[str, torch.Tensor]
    data_rank: int
    replicas: Any
    """The ranks that hold the same as this one."""
    tensor: Any = None
    keywords: dict[str, Any] = {}  # noqa: RUF012

    def register(self, hook, options=None, **keywords):
        return gradhook.register(self.model, hook, options, **self.keywords | keywords)

    def backward(self, step, factor=1.0):
        generator = torch.Generator().manual_seed(1000 * step + self.data_rank)
        inputs = torch.randn(2, 4, WIDTH, generator=generator)
        for weight in self.weights.values():
            weight.grad = None
        ((self.model(inputs) - inputs).square().mean() * factor).backward()
        return {name: local(each.grad).clone() for name, each in self.weights.items()}

    def assert_equal_where_held_twice(self, tensors):
        _assert_equal(tensors.values(), self.replicas)
        if self.tensor is not None:
            _assert_equal([each for name, each in tensors.items() if name in COPIES], self.tensor)


# Plain tensors, a sequence-parallel norm, and a replicated DTensor.
COPIES = ["first.weight", "first.bias", "experts.weight", "norm.weight", "norm.bias", "down.bias"]


def _assert_equal(tensors, group):
    own = torch.cat([local(each).detach().flatten() for each in tensors])
    dist.all_gather(others := [own.clone() for _ in range(group.size())], own, group=group)
    for other in others:
        torch.testing.assert_close(other, others[0], rtol=0, atol=0, equal_nan=True)


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@functools.cache
def mesh(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def tensor_parallel(on):
    model = Net()
    sequence, whole = Shard(1), Replicate()
    model.norm.register_forward_pre_hook(
        lambda _, inputs: DTensor.from_local(inputs[0], on, [whole]).redistribute(on, [sequence])
    )
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=sequence),
        "down": RowwiseParallel(),
    }
    return parallelize_module(model, on, plan)


def _layout(model, *rest, **keywords):
    weights = dict(getattr(model, "module", model).named_parameters())
    return Layout(model, weights, *rest, keywords=keywords)


def ddp(**keywords):
    model = DistributedDataParallel(Net(), bucket_cap_mb=0.01)
    return _layout(model, dist.get_rank(), dist.group.WORLD, **keywords)


def nodes():
    return ddp(between="nodes", ranks_per_node=2)


def ddp_tensor():
    on = mesh(replicate=dist.get_world_size() // 2, tensor=2)
    model = tensor_parallel(on["tensor"])
    model = DistributedDataParallel(model, device_mesh=on["replicate"], bucket_cap_mb=0.01)
    groups = on.get_group("replicate"), on.get_group("tensor")
    return _layout(model, on.get_local_rank("replicate"), *groups)


def _shard(model, on, inner, is_one_d, data_rank, tensor=None):
    """`inner` is the experts' mesh."""
    fully_shard(model.experts, mesh=inner)
    for module in model.up, model:
        fully_shard(module, mesh=on["shard"] if is_one_d else on["replicate", "shard"])
    replicas = on.get_group("replicate")
    keywords = {"replicate_group": replicas} if is_one_d else {}
    return _layout(model, data_rank, replicas, tensor, **keywords)


def hsdp(is_one_d=False, replicas=2):
    on = mesh(replicate=replicas, shard=dist.get_world_size() // replicas)
    return _shard(Net(), on, on["shard"] if is_one_d else on, is_one_d, dist.get_rank())


def hsdp_tensor(is_one_d=False):
    on = mesh(replicate=2, shard=dist.get_world_size() // 4, tensor=2)
    inner = on["shard"] if is_one_d else on["replicate", "shard"]
    model, data_rank = tensor_parallel(on["tensor"]), dist.get_rank() // 2
    return _shard(model, on, inner, is_one_d, data_rank, on.get_group("tensor"))


def with_split_experts(on, axis=0):
    model = Net()
    split = distribute_tensor(model.experts.weight.detach(), on["expert"], [Shard(axis)])
    model.experts.weight = nn.Parameter(split)
    return model


def experts(is_one_d=False):
    """As torchtitan has them: the experts' mesh divides the others' shard dimension."""
    shards = dist.get_world_size() // 2
    sparse = mesh(replicate=2, expert_shard=shards // 2, expert=2)
    inner = sparse["expert_shard"] if is_one_d else sparse["replicate", "expert_shard"]
    dense = mesh(replicate=2, shard=shards)
    return _shard(with_split_experts(sparse), dense, inner, is_one_d, dist.get_rank())


def experts_with_fewer_replicas():
    """Every rank has the other layers, as under DDP."""
    sparse = mesh(replicate=dist.get_world_size() // 2, expert_shard=1, expert=2)
    model, dense = with_split_experts(sparse), mesh(replicate=dist.get_world_size(), shard=1)
    layout = _shard(model, dense, sparse["replicate", "expert_shard"], False, dist.get_rank())
    return layout._replace(replicas=sparse.get_group("replicate"))


ONE_D = {
    "hsdp_1d": functools.partial(hsdp, is_one_d=True),
    "hsdp_1d_tensor": functools.partial(hsdp_tensor, is_one_d=True),
    "experts_1d": functools.partial(experts, is_one_d=True),
}
TWO_D = {each.__name__: each for each in (hsdp, hsdp_tensor, experts, experts_with_fewer_replicas)}
ALL = {each.__name__: each for each in (ddp, nodes, ddp_tensor)} | ONE_D | TWO_D
