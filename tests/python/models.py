"""Small models, their data, and hooks set to compress at once."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

MANY_BUCKETS = 0.001

AT_ONCE = {
    "dense": {},
    "fp16": {},
    "bf16": {},
    "powersgd": {"start_powerSGD_iter": 0, "matrix_approximation_rank": 2},
    "powersgd-batched": {"start_powerSGD_iter": 0, "matrix_approximation_rank": 2},
    "powersgd-adaptive": {"start_powerSGD_iter": 0, "period": 3, "target_compression": 4},
    "dgc": {"compress_ratio": 0.05},
    "topk": {},
    "signsgd": {},
    "int8": {},
    "demo": {},
    "quantize": {},
    "powersgd-quantized": {"matrix_approximation_rank": 2, "block_size": 16},
    "sparseloco": {},
}
POWERSGD = AT_ONCE["powersgd"]
CONSERVING_DGC = {"compress_ratio": 0.05, "momentum": 0}


def unheld(hook, folder, hold_bytes=0):
    """A config in which small buckets behave as large ones do, and don't wait for each other."""
    config = folder / f"unheld-{dist.get_rank()}.toml"
    config.write_text(f"[hook]\nuse = '{hook}'\nhold_bytes = {hold_bytes}\n")
    return config


def mlp(layers=3, width=32):
    torch.manual_seed(0)
    hidden = [part for _ in range(layers - 1) for part in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*hidden, nn.Linear(width, width))


def ddp_mlp(layers=3, **keywords):
    return DistributedDataParallel(mlp(layers), **{"bucket_cap_mb": MANY_BUCKETS} | keywords)


def batch(step, *shape):
    rank = dist.get_rank() if dist.is_initialized() else 0
    generator = torch.Generator().manual_seed(1000 * step + rank)
    return torch.randn(shape or (8, 32), generator=generator)


def gradients(model):
    named = getattr(model, "module", model).named_parameters()
    return {name: p.grad.to_dense().clone() for name, p in named if p.grad is not None}


def backward(model, step, factor=1.0):
    model.zero_grad()
    (model(batch(step)).square().mean() * factor).backward()
    return gradients(model)


def exact_mean(step, layers=3):
    """What `backward` gives for `ddp_mlp` under plain averaging."""
    means = backward(mlp(layers), step)
    for mean in means.values():
        dist.all_reduce(mean.div_(dist.get_world_size()))
    return means


def mean_residuals(hook, group=None):
    state = hook.state_dict()
    residuals = {key[: -len("/residual")]: state[key] for key in state if key.endswith("/residual")}
    for residual in residuals.values():
        dist.all_reduce(residual.div_(dist.get_world_size(group)), group=group)
    return residuals


def total(steps):
    sums = {}
    for step in steps:
        for name, value in step.items():
            sums[name] = sums.get(name, 0) + value.to(
                torch.promote_types(value.dtype, torch.float64)
            )
    return sums


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
