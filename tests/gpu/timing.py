"""Times each hook on one GPU, beside PyTorch's hook and a device-to-device copy."""

import argparse
import functools
import json
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradhook
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.profiler import ProfilerActivity, profile

Shapes = dict[str, tuple[int, ...]]
Step = Callable[[], object]

# DDP's default.
BUCKET_ELEMENTS = 25 * 2**20 // 4
# Each step's gradient starts somewhere else in a pool of noise that is this much longer.
SPARE_NOISE = 2**20
# PyTorch's PowerSGD can't start sooner.
START = {"start_powerSGD_iter": 2}
HOOKS: list[tuple[str, dict[str, Any]]] = [
    *[("powersgd", {"matrix_approximation_rank": rank, **START}) for rank in [1, 4, 32]],
    ("powersgd-batched", {"matrix_approximation_rank": 4, **START}),
    ("powersgd-adaptive", START),
    *[(name, {}) for name in ["dgc", "topk", "signsgd", "int8", "demo", "dense", "fp16", "bf16"]],
]
# PyTorch's batched PowerSGD is missing, as it fails an assertion on its first compressed step.
PEERS: dict[str, Any] = {
    "powersgd": powerSGD_hook.powerSGD_hook,
    "dense": default_hooks.allreduce_hook,
    "fp16": default_hooks.fp16_compress_hook,
    "bf16": default_hooks.bf16_compress_hook,
}


class Bucket:
    """What PyTorch's hooks use of a `GradBucket`, which Python can't make."""

    def __init__(self, number: int, shapes: Shapes, ends_step: bool, device: torch.device) -> None:
        self.number, self.ends_step = number, ends_step
        sizes = list(map(math.prod, shapes.values()))
        self.flat = torch.empty(sum(sizes), device=device)
        self.views = list(map(torch.Tensor.view, self.flat.split(sizes), shapes.values()))

    def index(self) -> int:
        return self.number

    def buffer(self) -> torch.Tensor:
        return self.flat

    def gradients(self) -> list[torch.Tensor]:
        return self.views

    def is_last(self) -> bool:
        return self.ends_step


@dataclass
class Times:
    """Milliseconds for a step."""

    device: float
    host: float
    whole: float


class Bench:
    def __init__(self, shapes: Shapes, device: str, steps: int) -> None:
        self.shapes, self.steps = shapes, steps
        self.flat = torch.empty(sum(map(math.prod, shapes.values())), device=device)
        self.noise = 1e-3 * torch.randn(len(self.flat) + SPARE_NOISE, device=device)
        self.is_gpu = self.noise.is_cuda
        groups: list[Shapes] = [{}]
        for name, shape in shapes.items():
            if sum(map(math.prod, groups[-1].values())) >= BUCKET_ELEMENTS:
                groups.append({})
            groups[-1][name] = shape
        self.buckets = [
            Bucket(number, group, group is groups[-1], self.noise.device)
            for number, group in enumerate(groups)
        ]

    def copy(self) -> Times:
        return self.measure(functools.partial(self.flat.copy_, self.noise[: len(self.flat)]))

    def ours(self, hook: str, options: dict[str, Any]) -> Times:
        """A reducer cuts the same buckets."""
        reducer = gradhook.Reducer(self.shapes, hook, options, device=self.flat.device)
        return self.measure(lambda: reducer.reduce(self.flat))

    def pytorch(self, hook: str, options: dict[str, Any]) -> Times:
        state = powerSGD_hook.PowerSGDState(None, **options) if options else None
        return self.measure(lambda: [PEERS[hook](state, bucket).wait() for bucket in self.buckets])

    def measure(self, step: Step) -> Times:
        host, whole = [], []
        for _ in range(START["start_powerSGD_iter"] + 2 * self.steps):
            self.refill()
            started = time.perf_counter()
            step()
            host.append(1e3 * (time.perf_counter() - started))
            self.synchronize()
            whole.append(1e3 * (time.perf_counter() - started))
        results = [self.flat, *(bucket.flat for bucket in self.buckets)]
        if not all(result.isfinite().all() for result in results):
            raise SystemExit("a hook's result is not finite, so its time means nothing")
        device = [self.device_time(step) for _ in range(3)] if self.is_gpu else [math.nan]
        return Times(*(statistics.median(times[-self.steps :]) for times in [device, host, whole]))

    def device_time(self, step: Step) -> float:
        """Sums the kernels, copies and fills. Events would count the gaps that the host leaves."""
        self.refill()
        with profile(activities=[ProfilerActivity.CUDA]) as profiler:
            step()
            self.synchronize()
        on_gpu = [event for event in profiler.events() if event.device_type.name == "CUDA"]
        microseconds = sum(e.time_range.elapsed_us() for e in on_gpu if not e.is_user_annotation)
        return microseconds / 1e3 or math.nan

    def refill(self) -> None:
        """Also leaves the GPU idle."""
        start = 128 * random.randrange(SPARE_NOISE // 128)
        self.flat.copy_(self.noise[start : start + len(self.flat)])
        for bucket in self.buckets:
            bucket.flat.copy_(self.noise[start : (start := start + len(bucket.flat))])
        self.synchronize()

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()


def row(*cells: str | float) -> None:
    texts = [cell if isinstance(cell, str) else f"{cell:.3f}".replace("nan", "") for cell in cells]
    print("|", " | ".join(texts), "|", flush=True)


def compare(model: str, bench: Bench) -> None:
    copy = bench.copy()
    row(model, "a copy", copy.device, copy.host, copy.whole, *[""] * 5)
    for hook, options in HOOKS:
        ours = bench.ours(hook, options)
        peer = bench.pytorch(hook, options) if hook in PEERS else Times(*[math.nan] * 3)
        rank = options.get("matrix_approximation_rank")
        row(
            model,
            f"{hook}, rank {rank}" if rank else hook,
            *(ours.device, ours.host, ours.whole, ours.device / copy.device),
            *(peer.device, peer.host, peer.whole, peer.whole / ours.whole),
        )
    if bench.is_gpu and math.isnan(copy.device):
        row(model, "PyTorch's profiler saw nothing on the GPU, so device times are missing")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a few layers, on the CPU")
    rehearse = parser.parse_args().rehearse
    random.seed(0)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        backend = "gloo" if rehearse else "nccl"
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        stages = ["device, ms", "host, ms", "whole step, ms"]
        theirs = [f"PyTorch's {stage}" for stage in stages]
        row("model", "hook", *stages, "device time in copies", *theirs, "times faster")
        row(*["---"] * 10)
        for model in ["resnet50", "gpt2"]:
            text = (Path(__file__).resolve().parents[1] / f"vectors/{model}.json").read_text()
            shapes = [(name, tuple(shape)) for name, shape in json.loads(text)["parameters"]]
            if rehearse:
                compare(f"part of {model} on the CPU", Bench(dict(shapes[2:8]), "cpu", steps=1))
            else:
                compare(model, Bench(dict(shapes), "cuda", steps=21))
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
