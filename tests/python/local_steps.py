"""What the tests of `LocalSGD` share: a model, its training, and DiLoCo written out by hand."""

import io

import gradhook
import torch
import torch.distributed as dist
from gradhook._optimizer import LateShares, OuterSGD
from models import batch
from torch import nn

NESTEROV = {"lr": 0.7, "momentum": 0.9}


def network(seed=0, has_norm=False):
    """The odd sizes leave uneven shards, and an empty one."""
    torch.manual_seed(seed)
    first = [nn.Linear(32, 33, bias=False), nn.BatchNorm1d(33)] if has_norm else [nn.Linear(32, 33)]
    return nn.Sequential(*first, nn.Tanh(), nn.Linear(33, 31), nn.Tanh(), nn.Linear(31, 1))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01)


def inner_step(model, optimizer, step):
    inputs = batch(step).to(next(model.parameters()).dtype)
    optimizer.zero_grad()
    (model(inputs) - inputs[:, :1]).square().mean().backward()
    optimizer.step()


def train(model, optimizer, sync, steps):
    for step in steps:
        inner_step(model, optimizer, step)
        sync.step()


def mean(tensor, group=None):
    total = tensor.detach().clone()
    dist.all_reduce(total, group=group)
    return total / dist.get_world_size(group)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def start(hook="dense", options=None, model=None, **settings):
    model = network() if model is None else model
    optimizer = adamw(model)
    return model, optimizer, gradhook.LocalSGD(model, optimizer, hook, options, **settings)


class DiLoCo:
    """With PyTorch's own SGD as the outer optimizer, for an inner one whose momentum is 0.9."""

    def __init__(self, model, every, lr=1.0, momentum=0.0, overlap=0, group=None, average=mean):
        self.model = model
        self.shared = [own.clone() for own in self.own]
        self.starts = [own.clone() for own in self.own]
        self.outer = torch.optim.SGD(self.shared, lr, momentum, nesterov=momentum > 0)
        self.every, self.overlap, self.group, self.average = every, overlap, group, average
        self.late = LateShares.of(every, overlap, OuterSGD(lr, momentum), 0.9)
        self.steps, self.due = 0, None

    @property
    def own(self):
        """Found anew, since FSDP may move an uneven shard at its first forward pass."""
        weights = [parameter.detach() for parameter in self.model.parameters()]
        return [own.to_local() if hasattr(own, "to_local") else own for own in weights]

    def step(self):
        self.steps += 1
        self.apply_if_due()
        if self.steps % self.every == 0:
            for shared, start, own in zip(self.shared, self.starts, self.own, strict=True):
                shared.grad = self.average(start - own, self.group)
                start.copy_(own)
            self.due = self.steps + self.overlap
            self.apply_if_due()

    def apply_if_due(self):
        if self.steps != self.due:
            return
        means = [shared - shared.grad for shared in self.shared]
        self.outer.step()
        for own, shared, start, mean in zip(self.own, self.shared, self.starts, means, strict=True):
            shared.copy_(mean.lerp(shared, self.late.outer))
            progress = own - start
            start.copy_(
                start.lerp(mean, self.late.pull) + (shared - mean) if self.overlap else shared
            )
            own.copy_(start + progress)


class Walk(torch.optim.Optimizer):
    """Moves weights by amounts that depend on the rank alone, and that add up with no rounding."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight += (1 + dist.get_rank()) / 4


def zeroed(dtype):
    model = nn.Sequential(nn.Conv2d(6, 20, 3), nn.Linear(50, 7))
    for weight in model.parameters():
        nn.init.zeros_(weight)
    return model.to(dtype, memory_format=torch.channels_last)
