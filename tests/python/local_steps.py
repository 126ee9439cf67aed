"""What the tests of `LocalSGD` share: a model, its training, and DiLoCo written out by hand."""

import torch
import torch.distributed as dist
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


class DiLoCo:
    """With PyTorch's own SGD as the outer optimizer. A late result keeps the steps taken since."""

    def __init__(self, model, every, lr=1.0, momentum=0.0, overlap=0, group=None, average=mean):
        self.model = model
        self.shared = [own.clone() for own in self.own]
        self.outer = torch.optim.SGD(self.shared, lr, momentum, nesterov=momentum > 0)
        self.every, self.overlap, self.group, self.average = every, overlap, group, average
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
            for shared, own in zip(self.shared, self.own, strict=True):
                shared.grad = self.average(shared - own, self.group)
            self.sent, self.due = [own.clone() for own in self.own], self.steps + self.overlap
            self.apply_if_due()

    def apply_if_due(self):
        if self.steps == self.due:
            self.outer.step()
            for own, shared, sent in zip(self.own, self.shared, self.sent, strict=True):
                own.copy_(shared + (own - sent))
