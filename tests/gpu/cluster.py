"""Runs two nodes of two ranks on one GPU: between nodes, HSDP, local steps and `compare`."""

import contextlib
import functools
import gc
import io
import os
import sys
from pathlib import Path
from typing import Any

import gradhook
import teams
import torch
import torch.distributed as dist
from teams import Checks, Team
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

STEPS = 10
WIDTH = 256
# `quantize` is about 0.15 from the mean of noise, and a result that has lost a rank is over 0.4.
QUANTIZED_ERROR = 0.3
# Two roundings to bf16, of sums in another order.
BF16_ERROR = 4 * 2**-8


class Rank(teams.Member):
    def __init__(self, device: torch.device, folder: Path) -> None:
        super().__init__(device, folder)
        # As torchrun would say it.
        os.environ["GROUP_RANK"] = str(dist.get_rank() // 2)
        generator = torch.Generator().manual_seed(dist.get_rank())
        self.batches = torch.randn(STEPS, 64, WIDTH, generator=generator).to(device)

    def network(self) -> nn.Sequential:
        """Its layers are alike, so one's memory is the first choice for the next."""
        # All ranks close the last check's communicators here, and not in the middle of a step.
        gc.collect()
        torch.manual_seed(0)
        layers = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)]
        return nn.Sequential(*layers).to(self.device)

    def backward(self, model: nn.Module, step: int, is_late: bool = False) -> torch.Tensor:
        """Returns this rank's gradients, or its shards of them."""
        model.zero_grad()
        loss = model(self.batches[step]).float().square().mean()
        if is_late and self.device.type == "cuda":
            torch.cuda._sleep(100_000_000)
        loss.backward()
        gradients: list[Any] = [parameter.grad for parameter in model.parameters()]
        local = [each.to_local() if hasattr(each, "to_local") else each for each in gradients]
        return torch.cat([each.flatten() for each in local]).cpu()

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := values.detach().cpu().clone(), group=self.gloo)
        return total / dist.get_world_size()

    @functools.cached_property
    def mesh(self) -> Any:
        return init_device_mesh(self.device.type, (2, 2), mesh_dim_names=("replicate", "shard"))

    def sharded(self, mesh: Any) -> nn.Module:
        model = self.network()
        for unit in [*model, model]:
            fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
        return model


def require_near(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> None:
    error = float((found - expected).norm() / expected.norm())
    assert error <= tolerance, f"the result is off by {error:.3g}"


def between_nodes(
    rank: Rank, transport: str, hook: str, between: str | None, tolerance: float
) -> str:
    model, alone = DistributedDataParallel(rank.network(), bucket_cap_mb=0.25), rank.network()
    rank.hook = gradhook.register(model, hook, between=between, transport=transport)
    for step in range(STEPS):
        rank.require_identical(result := rank.backward(model, step))
        require_near(result, rank.mean(rank.backward(alone, step)), tolerance)
    assert rank.hook.stats()["intra_node_bytes"] > 0, "the hook ran between ranks"
    return "near the mean, and identical"


def compares(rank: Rank, transport: str) -> str:
    model, alone = DistributedDataParallel(rank.network(), bucket_cap_mb=0.25), rank.network()
    rank.hook = gradhook.register(model, "dense", transport=transport)
    with contextlib.redirect_stdout(io.StringIO()):
        dense, quantized = rank.hook.compare(lambda: rank.backward(model, 0), ["quantize"], steps=3)
    assert dense["failure"] is quantized["failure"] is None, (dense, quantized)
    assert dense["error"] < 1e-5 < quantized["error"] < QUANTIZED_ERROR, (dense, quantized)
    require_near(rank.backward(model, 1), rank.mean(rank.backward(alone, 1)), 1e-5)
    return "the job goes on"


def takes_local_steps(rank: Rank, transport: str, **settings: Any) -> str:
    model = rank.network()
    before = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    local = gradhook.LocalSGD(model, optimizer, "quantize", **settings)
    rank.hook, total = local.reducer, torch.zeros_like(before)
    for step in range(STEPS):
        total += rank.backward(model, step)
        optimizer.step()
        local.step()
    local.synchronize()
    after = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    rank.require_identical(after)
    require_near(before - after, 0.1 * rank.mean(total), QUANTIZED_ERROR)
    return "near the mean, and identical"


def streams_shards(rank: Rank, transport: str) -> str:
    model = rank.sharded(rank.mesh["shard"])

    def weights() -> torch.Tensor:
        shards: list[Any] = list(model.parameters())
        return torch.cat([each.full_tensor().detach().flatten() for each in shards]).cpu()

    before, optimizer = weights(), torch.optim.SGD(model.parameters(), lr=0.1)
    local = gradhook.LocalSGD(model, optimizer, every=3, stream=True)
    rank.hook = local.reducer
    for step in range(STEPS):
        rank.backward(model, step)
        optimizer.step()
        local.step()
    local.synchronize()
    rank.require_identical(after := weights())
    assert after.isfinite().all() and not after.equal(before), "the model has not trained"
    return "trained, and identical"


def matches_stock_hsdp(rank: Rank, transport: str, names_replicas: bool) -> str:
    stock = rank.sharded(rank.mesh)
    model = rank.sharded(rank.mesh["shard"] if names_replicas else rank.mesh)
    if names_replicas:
        # Each unit then waits for its own exchange, while FSDP2 goes on to the next.
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda _: None)
    replicas = rank.mesh.get_group("replicate") if names_replicas else None
    rank.hook = gradhook.register(model, "dense", transport=transport, replicate_group=replicas)
    for step in range(STEPS):
        if step == STEPS // 2:
            rank.hook.swap("quantize")
        # With one replica late, the other's exchanges last long enough to show memory freed too soon.
        result = rank.backward(model, step, is_late=dist.get_rank() // 2 == step % 2)
        tolerance = BF16_ERROR if step < STEPS // 2 else QUANTIZED_ERROR
        require_near(result, rank.backward(stock, step), tolerance)
    return "near FSDP2's own mean"


def takes_turns_with_fsdp(rank: Rank, transport: str, names_replicas: bool) -> str:
    outcome = matches_stock_hsdp(rank, transport, names_replicas)
    assert rank.hook._session.gpu.holds_up_caller(), "gradhook left the order of launches to NCCL"
    return outcome


def teams_for(rehearse: bool) -> list[Team]:
    partial = functools.partial
    replicated: Checks = {
        ('dense with between="nodes"', "torch"): partial(
            between_nodes, hook="dense", between="nodes", tolerance=1e-5
        ),
        ("quantize, between nodes by default", "torch"): partial(
            between_nodes, hook="quantize", between=None, tolerance=QUANTIZED_ERROR
        ),
        ("compare", "torch"): compares,
        ("LocalSGD", "torch"): partial(takes_local_steps, every=2),
        ("LocalSGD with overlap", "torch"): partial(takes_local_steps, every=2, overlap=1),
        ("LocalSGD, streaming", "torch"): partial(takes_local_steps, every=3, stream=True),
        ('LocalSGD with every="auto"', "torch"): partial(takes_local_steps, every="auto"),
        ("LocalSGD under fully_shard, streaming", "torch"): streams_shards,
    }
    routes = {"HSDP in bf16 by replicate_group": True}
    if hasattr(FSDPModule, "set_custom_all_reduce"):
        routes["HSDP in bf16"] = False
    sharded: Checks = {
        (name, transport): partial(matches_stock_hsdp, names_replicas=names_replicas)
        for transport in (["torch"] if rehearse else ["nccl", "torch"])
        for name, names_replicas in routes.items()
    }
    if rehearse:
        return [Team(Rank, 4, replicated | sharded)]
    ordered_by_streams: Checks = {
        ("HSDP in bf16, ordered by streams", "nccl"): partial(
            takes_turns_with_fsdp, names_replicas=all(routes.values())
        )
    }
    return [
        Team(Rank, 4, replicated | ordered_by_streams),
        Team(Rank, 4, sharded, {"NCCL_LAUNCH_ORDER_IMPLICIT": "1"}),
    ]


if __name__ == "__main__":
    sys.exit(teams.main(__doc__, teams_for))
