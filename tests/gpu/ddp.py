"""Trains under DDP with a rank on each GPU, and compares every step with the CPU backend."""

import argparse
import copy
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import gradhook
import results
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# Enough for PowerSGD's segments to run as graphs.
STEPS = 10
LOW_RANK = {"matrix_approximation_rank": 2, "start_powerSGD_iter": 2}
# With the largest error that each may have against the CPU, relative to the gradient's norm.
# Only the order of sums differs, which moves a half by a few units in its last place.
HOOKS: dict[str, tuple[dict[str, Any], float]] = {
    "dense": ({}, 1e-6),
    "fp16": ({}, 4 * 2**-11),
    "bf16": ({}, 4 * 2**-8),
    "powersgd": (LOW_RANK, 1e-3),
    # A sum that differs in its last place can round to the next code.
    "quantize": ({}, 1e-2),
    # From then on each side rounds its own factors, so those have 8 bits here.
    "powersgd-quantized": (LOW_RANK | {"format": "int8"}, 0.1),
    "dgc": ({"compress_ratio": 0.05, "momentum": 0}, 1e-3),
}


@dataclass
class Job:
    device: torch.device
    transport: str
    gloo: dist.ProcessGroup
    latest: Any = None
    """The hook that was registered last."""

    def network(self) -> nn.Module:
        torch.manual_seed(0)
        layers = [nn.Linear(257, 512), nn.Tanh(), nn.Linear(512, 300), nn.Tanh()]
        return nn.Sequential(*layers, nn.Linear(300, 10)).to(self.device)

    def wrap(self, network: nn.Module, group: Any = None) -> DistributedDataParallel:
        return DistributedDataParallel(network, process_group=group, bucket_cap_mb=0.25)

    def register(self, hook: str, **more: Any) -> tuple[DistributedDataParallel, Any]:
        model, options = self.wrap(self.network()), HOOKS[hook][0]
        handle = gradhook.register(model, hook, options=options, transport=self.transport, **more)
        self.latest = handle
        return model, handle

    def batch(self, step: int) -> torch.Tensor:
        generator = torch.Generator().manual_seed(1000 * step + dist.get_rank())
        return torch.randn(64, 257, generator=generator).to(self.device)

    def backward(self, model: nn.Module, step: int, scaler: Any = None) -> torch.Tensor:
        model.zero_grad()
        loss = model(self.batch(step)).square().mean()
        self.keep_busy()
        (scaler.scale(loss) if scaler else loss).backward()
        return gradients(model)

    def keep_busy(self) -> None:
        """Lets the host run ahead of the GPU, so that a missing wait reads stale memory."""
        if self.device.type == "cuda":
            torch.cuda._sleep(50_000_000)

    def require_identical(self, gradient: torch.Tensor) -> None:
        first = gradient.cpu().clone()
        dist.broadcast(first, 0, self.gloo)
        assert torch.equal(first, gradient.cpu()), "replicas differ"


def gradients(model: nn.Module) -> torch.Tensor:
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return float((actual.cpu() - expected.cpu()).norm() / expected.cpu().norm())


def matches_the_cpu(job: Job) -> None:
    for hook, (options, tolerance) in HOOKS.items():
        (model, handle), alone = job.register(hook), job.network()
        # A twin under DDP has the same buckets, on which rounding depends. It gets the GPU's gradients.
        twin = job.wrap(job.network().cpu(), job.gloo)
        gradhook.register(twin, hook, options)
        for own, source in zip(twin.parameters(), alone.parameters(), strict=True):
            own.register_hook(lambda _, source=source: source.grad.cpu().clone())
        for step in range(STEPS):
            gradient, _ = job.backward(model, step), job.backward(alone, step)
            twin.zero_grad()
            twin(job.batch(step).cpu()).sum().backward()
            job.require_identical(gradient)
            found = error(gradient, gradients(twin))
            assert found <= tolerance, f"{hook} is off by {found:.3g} at step {step}"
        assert handle.stats()["steps"] == STEPS


def follows_the_loss_scale(job: Job) -> None:
    scaler = torch.amp.GradScaler(job.device.type, init_scale=1024.0, growth_interval=1)
    (scaled, _), (plain, _) = job.register("powersgd", scaler=scaler), job.register("powersgd")
    optimizer = torch.optim.SGD(scaled.parameters(), lr=0)
    for step in range(STEPS):
        gradient = job.backward(scaled, step, scaler) / (1024 * 2**step)
        assert error(gradient, job.backward(plain, step)) <= 1e-5
        scaler.step(optimizer)
        scaler.update()


def resumes_from_its_state(job: Job) -> None:
    (model, handle), (resumed, resumed_handle) = job.register("powersgd"), job.register("powersgd")
    for step in range(STEPS):
        job.backward(model, step)
    resumed_handle.load_state_dict(copy.deepcopy(handle.state_dict()))
    assert error(job.backward(resumed, STEPS), job.backward(model, STEPS)) <= 1e-5


def never_waits_for_the_gpu(job: Job) -> None:
    model, _ = job.register("powersgd")
    # Without it, the passes would count as thrown away, and undoing one waits.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    # The host waits to measure the state in the eighth compressed step, and next in the 32nd.
    for step in range(2 * STEPS):
        job.backward(model, step)
        optimizer.step()
    # Adding to old gradients would load a new kernel, which can wait for the GPU.
    model.zero_grad()
    loss, busy = model(job.batch(STEPS)).square().mean(), torch.cuda.Event()
    torch.cuda.synchronize()
    for _ in range(40):
        job.keep_busy()
    busy.record()
    loss.backward()
    assert not busy.query(), "backward returned only after the GPU had caught up"


def allocates_through_pytorch(job: Job) -> None:
    taken = {}
    for hook in ["dense", "powersgd"]:
        before = torch.cuda.memory_allocated()
        model, handle = job.register(hook)
        for step in range(STEPS):
            job.backward(model, step)
        taken[hook] = model, handle, torch.cuda.memory_allocated() - before
    residual = 4 * (257 * 512 + 512 * 300)
    assert taken["powersgd"][2] - taken["dense"][2] >= residual, "PyTorch did not count the state"


def checks_for(backend: str) -> dict[str, tuple[Callable[[Job], None], str]]:
    """Each check and its transport, by a name for both."""
    checks = [matches_the_cpu, follows_the_loss_scale, resumes_from_its_state]
    if backend == "nccl":
        checks += [never_waits_for_the_gpu, allocates_through_pytorch]
    return {
        f"{check.__name__} ({backend} group, {transport})": (check, transport)
        for transport in (["torch", "nccl"] if backend == "nccl" else ["torch"])
        for check in checks
    }


def one_rank(rank: int, devices: list[str], backend: str, folder: str) -> None:
    device, size = torch.device(devices[rank]), len(devices)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend,
        f"file://{folder}/store",
        timedelta(seconds=120),
        size,
        rank,
        device_id=device if backend == "nccl" else None,
    )
    gloo = dist.new_group(backend="gloo")
    for name, (check, transport) in checks_for(backend).items():
        check(job := Job(device, transport, gloo))
        kernels, job.latest = results.kernels_of(job.latest, device), None
        if rank == 0:
            words = check.__name__.replace("_", " ")
            results.row(words, ", ".join(devices), backend, transport, kernels, "passed")
            results.finish(name)
    dist.barrier(gloo)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="two ranks on the CPU")
    if parser.parse_args().rehearse:
        jobs = [(["cpu", "cpu"], "gloo")]
    elif count := min(torch.cuda.device_count(), 4):
        # NCCL needs a GPU for each rank. Gloo lets even a machine with one have two ranks.
        jobs = [([f"cuda:{rank}" for rank in range(count)], "nccl"), (["cuda:0"] * 2, "gloo")]
    else:
        raise SystemExit(f"PyTorch {torch.__version__} sees no GPU")
    results.plan(name for _, backend in jobs for name in checks_for(backend))
    results.header("check", "ranks", "group", "transport", "kernels", "result")
    for devices, backend in jobs:
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(one_rank, (devices, backend, folder), len(devices))


if __name__ == "__main__":
    main()
