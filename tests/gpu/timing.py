"""Times each hook on one GPU, beside PyTorch's hook and a device-to-device copy."""

import argparse
import functools
import json
import math
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gradhook
import pretended
import results
import torch
import torch.distributed as dist
from gradhook._quality._models import LanguageModel
from targets import RANKS, TARGETS
from torch.profiler import ProfilerActivity, profile

from benchmarks import Shapes, peers
from benchmarks.models import CONFIGS

Step = Callable[[], object]
Kernels = dict[str, list[float]]
"""The milliseconds of each launch, by the kernel's name."""

# Each step's gradient starts somewhere else in a pool of noise that is this much longer.
SPARE_NOISE = 2**20
# PyTorch's PowerSGD can't start sooner.
START = {"start_powerSGD_iter": 2}
MAIN_HOOKS: list[tuple[str, dict[str, Any]]] = [
    ("quantize", {}),
    *[("powersgd", {"matrix_approximation_rank": rank, **START}) for rank in [4, 32, 128]],
    ("powersgd-quantized", {"matrix_approximation_rank": 32}),
    *[(name, {}) for name in ["topk", "dgc", "int8", "signsgd", "demo", "dense", "bf16"]],
]
OTHER_HOOKS: list[tuple[str, dict[str, Any]]] = [
    ("powersgd", {"matrix_approximation_rank": 1, **START}),
    ("powersgd-batched", {"matrix_approximation_rank": 4, **START}),
    ("powersgd-adaptive", START),
    ("fp16", {}),
    ("sparseloco", {}),
    ("auto", {"schedule": "low-rank-6"}),
]


@dataclass
class Times:
    """Milliseconds for a step."""

    device: float
    host: float
    whole: float
    slowest: float
    """Of all steps, so also of the first ones, which compile."""
    kernels: Kernels


class Bench:
    def __init__(self, shapes: Shapes, device: str, steps: int) -> None:
        self.shapes, self.steps = shapes, steps
        self.flat = torch.empty(sum(map(math.prod, shapes.values())), device=device)
        self.noise = 1e-3 * torch.randn(len(self.flat) + SPARE_NOISE, device=device)
        self.is_gpu = self.noise.is_cuda
        self.peers_flat = torch.empty_like(self.flat)

    @functools.cached_property
    def copy(self) -> Times:
        return self.measure(functools.partial(self.flat.copy_, self.noise[: len(self.flat)]))

    def ours(self, hook: str, options: dict[str, Any]) -> tuple[Times, str]:
        """With the kind of kernel. A reducer cuts the same buckets."""
        reducer = gradhook.Reducer(self.shapes, hook, options, device=self.flat.device)
        times = self.measure(lambda: reducer.reduce(self.flat))
        return times, results.kernels_of(reducer, self.flat.device)

    def pytorch(self, hook: str, options: dict[str, Any]) -> Times:
        peer = peers.PyTorch(self.shapes, hook, options)
        return self.measure(functools.partial(peer.reduce, peer.buckets(self.peers_flat)))

    def measure(self, step: Step) -> Times:
        host, whole = [], []
        for _ in range(START["start_powerSGD_iter"] + 2 * self.steps):
            self.refill()
            started = time.perf_counter()
            step()
            host.append(1e3 * (time.perf_counter() - started))
            self.synchronize()
            whole.append(1e3 * (time.perf_counter() - started))
        if not all(output.isfinite().all() for output in [self.flat, self.peers_flat]):
            raise AssertionError("a hook's result is not finite, so its time means nothing")
        profiles = sorted((self.profile(step) for _ in range(min(3, self.steps))), key=total)
        kernels = profiles[len(profiles) // 2]
        medians = (statistics.median(times[-self.steps :]) for times in [host, whole])
        return Times(total(kernels), *medians, max(whole), kernels)

    def profile(self, step: Step) -> Kernels:
        """The kernels, copies and fills. Events would count the gaps that the host leaves."""
        self.refill()
        activity = ProfilerActivity.CUDA if self.is_gpu else ProfilerActivity.CPU
        with profile(activities=[activity]) as profiler:
            step()
            self.synchronize()
        return by_kernel(profiler.events(), "CUDA")

    def refill(self) -> None:
        """Also leaves the GPU idle."""
        start = 128 * random.randrange(SPARE_NOISE // 128)
        for flat in [self.flat, self.peers_flat]:
            flat.copy_(self.noise[start : start + len(flat)])
        self.synchronize()

    def synchronize(self) -> None:
        if self.is_gpu:
            torch.cuda.synchronize()


def by_kernel(events: Iterable[Any], device_type: str) -> Kernels:
    kernels: Kernels = {}
    for event in events:
        if event.device_type.name == device_type and not event.is_user_annotation:
            kernels.setdefault(event.name, []).append(event.time_range.elapsed_us() / 1e3)
    return kernels


def total(kernels: Kernels) -> float:
    return sum(map(sum, kernels.values())) or math.nan


def describe(kernels: Kernels) -> str:
    """The slowest first. PyTorch's kernels have very long names."""
    slowest = sorted(kernels.items(), key=lambda kernel: -sum(kernel[1]))
    return "; ".join(f"`{name[:48]}` {sum(ms):.3f} ms in {len(ms)}" for name, ms in slowest)


def shapes_of(model: str, is_tiny: bool) -> Shapes:
    if model == "llama":
        with torch.device("meta"):
            llama = LanguageModel(CONFIGS[model].tiny() if is_tiny else CONFIGS[model])
        return {name: tuple(weight.shape) for name, weight in llama.named_parameters()}
    text = (Path(__file__).resolve().parents[1] / f"vectors/{model}.json").read_text()
    shapes = [(name, tuple(shape)) for name, shape in json.loads(text)["parameters"]]
    return dict(shapes[2:8] if is_tiny else shapes)


def compare(
    model: str, bench: Bench, hook: str, options: dict[str, Any], ranks: int, has_peers: bool
) -> None:
    with pretended.ranks(ranks):
        (ours, kind), name = bench.ours(hook, options), results.title(hook, options, ranks)
    has_peer = has_peers and hook in peers.HOOKS
    peer = bench.pytorch(hook, options) if has_peer else Times(*[math.nan] * 4, {})
    results.row(
        *(model, name, kind, ours.device, ours.host, ours.whole, ours.device / bench.copy.device),
        *(ours.slowest / 1e3, peer.device, peer.host, peer.whole, peer.whole / ours.whole),
    )
    if ours.kernels:
        results.say(f"- {model}, {name}, by kernel: {describe(ours.kernels)}")
    elif bench.is_gpu:
        raise AssertionError("PyTorch's profiler saw nothing on the GPU, so device time is missing")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="a few layers, on the CPU")
    parser.add_argument(
        "--brief", action="store_true", help="the main hooks on GPT-2 alone, in fewer steps"
    )
    arguments = parser.parse_args()
    rehearse, is_brief = arguments.rehearse, arguments.brief
    random.seed(0)
    torch.manual_seed(0)

    @functools.lru_cache(1)
    def bench_for(model: str) -> tuple[str, Bench]:
        shapes = shapes_of(model, is_tiny=rehearse)
        if rehearse:
            model, bench = f"part of {model} on the CPU", Bench(shapes, "cpu", steps=1)
        else:
            bench = Bench(shapes, "cuda", steps=3 if is_brief else 7 if model == "llama" else 21)
        copy = bench.copy
        results.row(model, "a copy", "", copy.device, copy.host, copy.whole, *[""] * 6)
        return model, bench

    def task(model: str, hook: str, options: dict[str, Any], ranks: int) -> None:
        compare(*bench_for(model), hook, options, ranks, has_peers=not is_brief)

    rows = [] if is_brief else [("llama", hook, options, RANKS) for hook, options, _ in TARGETS]
    rows += [
        (model, hook, options, 1)
        for model in (["gpt2"] if is_brief else ["gpt2", "resnet50"])
        for hook, options in (MAIN_HOOKS if is_brief else MAIN_HOOKS + OTHER_HOOKS)
    ]
    tasks: dict[str, Callable[[], None]] = {
        f"{row[0]}, {results.title(*row[1:])}": functools.partial(task, *row) for row in rows
    }
    with tempfile.TemporaryDirectory() as folder:
        backend = "gloo" if rehearse else "nccl"
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        stages = ["device, ms", "host, ms", "whole step, ms"]
        results.header(
            *("model", "hook", "kernels", *stages, "device time in copies", "slowest step, s"),
            *(f"PyTorch's {stage}" for stage in stages),
            "times faster",
        )
        status = results.run_all(tasks)
        dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(main())
