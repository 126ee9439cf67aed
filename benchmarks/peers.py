"""What gradhook is measured against. Each peer reduces a flat gradient in place, on one rank."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

from . import Shapes

# DDP's default.
BUCKET_BYTES = 25 << 20
# By the name of the built-in that does the same. PyTorch's batched PowerSGD is missing, as it fails
# an assertion on its first compressed step.
HOOKS: dict[str, Callable[..., Any]] = {
    "dense": default_hooks.allreduce_hook,
    "fp16": default_hooks.fp16_compress_hook,
    "bf16": default_hooks.bf16_compress_hook,
    "powersgd": powerSGD_hook.powerSGD_hook,
}


@dataclass
class Bucket:
    """The part of `dist.GradBucket`, which Python can't construct, that PyTorch's hooks use."""

    position: int
    last: bool
    flat: torch.Tensor
    shapes: list[tuple[int, ...]]

    def index(self) -> int:
        return self.position

    def is_last(self) -> bool:
        return self.last

    def buffer(self) -> torch.Tensor:
        return self.flat

    def gradients(self) -> list[torch.Tensor]:
        return self.views

    @functools.cached_property
    def views(self) -> list[torch.Tensor]:
        parts = self.flat.split([math.prod(shape) for shape in self.shapes])
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]


class PyTorch:
    """One of PyTorch's hooks, at the rank in our built-in's options, on buckets of DDP's size."""

    def __init__(self, shapes: Shapes, hook: str, options: dict[str, Any]) -> None:
        self.hook, self.state = HOOKS[hook], None
        if hook == "powersgd":
            self.state = powersgd_state(options["matrix_approximation_rank"])
        self.groups: list[list[tuple[int, ...]]] = []
        self.lengths: list[int] = []
        for shape in shapes.values():
            if not self.groups or 4 * self.lengths[-1] >= BUCKET_BYTES:
                self.groups.append([])
                self.lengths.append(0)
            self.groups[-1].append(shape)
            self.lengths[-1] += math.prod(shape)

    def buckets(self, flat: torch.Tensor) -> list[Bucket]:
        parts = enumerate(zip(flat.split(self.lengths), self.groups, strict=True))
        return [Bucket(at, at + 1 == len(self.groups), *part) for at, part in parts]

    def reduce(self, buckets: list[Bucket]) -> None:
        for bucket in buckets:
            self.hook(self.state, bucket).wait()

    def __call__(self, flat: torch.Tensor) -> None:
        self.reduce(self.buckets(flat))


def powersgd_state(rank: int) -> powerSGD_hook.PowerSGDState:
    # It allows no earlier start. The untimed rounds cover the dense steps.
    return powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=rank, start_powerSGD_iter=2)


class Dgc:
    """This project's own DGC in plain PyTorch ops, with the `dgc` hook's default options.

    It works in place, and after the first selection it only looks at the whole tensor again
    if the threshold has to fall.
    """

    RATIO, SAMPLE_RATIO, MOMENTUM, UPPER, LOWER, ROUNDS = 0.001, 0.01, 0.9, 1.3, 0.8, 10

    def __init__(self, shapes: Shapes) -> None:
        self.lengths = [math.prod(shape) for shape in shapes.values()]
        self.momenta = [torch.zeros(length) for length in self.lengths]
        self.residuals = [
            torch.zeros(math.prod(shape)) if len(shape) > 1 else None for shape in shapes.values()
        ]
        self.magnitudes = torch.empty(max(self.lengths))
        self.marks = torch.empty(max(self.lengths), dtype=torch.bool)

    def __call__(self, flat: torch.Tensor) -> None:
        sparse, whole = [], []
        for g, u, v in zip(flat.split(self.lengths), self.momenta, self.residuals, strict=True):
            if v is None:
                whole.append((g, u))
                continue
            torch.add(g, u, alpha=self.MOMENTUM, out=u)
            indices = self.select(v.add_(u))
            sparse.append((g, indices, v[indices]))
            u.index_fill_(0, indices, 0)
            v.index_fill_(0, indices, 0)

        outputs, all_indices, all_values = zip(*sparse, strict=True)
        counts = [len(indices) for indices in all_indices]
        gathered = (self.gather(parts).split(counts) for parts in (all_indices, all_values))
        for output, indices, values in zip(outputs, *gathered, strict=True):
            output.zero_().index_add_(0, indices, values)

        means = torch.cat([g for g, _ in whole])
        dist.all_reduce(means)
        for (g, u), mean in zip(whole, means.split([len(g) for g, _ in whole]), strict=True):
            g.copy_(torch.add(mean, u, alpha=self.MOMENTUM, out=u))

    @staticmethod
    def gather(parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
        own = torch.cat(parts)
        gathered = torch.empty_like(own)
        dist.all_gather([gathered], own)
        return gathered

    def select(self, v: torch.Tensor) -> torch.Tensor:
        n = len(v)
        k, fewest_samples = math.ceil(n * self.RATIO), math.ceil(2 / self.RATIO)
        magnitudes = torch.abs(v, out=self.magnitudes[:n])
        if n <= fewest_samples:
            return magnitudes.topk(k, sorted=False).indices

        wanted = max(math.ceil(n * self.SAMPLE_RATIO), fewest_samples)
        stride = 32 * math.ceil(n / wanted / 32) + 1
        while n // stride < wanted:
            stride -= 8
        samples = magnitudes[int(torch.randint(stride, ())) :: stride]
        largest = samples.topk(math.ceil(n // stride * self.RATIO), sorted=False).values
        threshold = float(largest.min())
        for _ in range(self.ROUNDS + 1):
            indices = torch.ge(magnitudes, threshold, out=self.marks[:n]).nonzero().flatten()
            if len(indices) > k * self.UPPER:
                return indices[magnitudes[indices].topk(k, sorted=False).indices]
            if len(indices) >= k * self.LOWER:
                break
            threshold *= self.LOWER
        return indices[:k]
