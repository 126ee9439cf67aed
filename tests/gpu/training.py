"""Times whole training steps under DDP on one GPU, beside no hook and PyTorch's PowerSGD."""

import argparse
import functools
import gc
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import gradhook
import pretended
import results
import torch
import torch.distributed as dist
from gradhook._quality._models import Config, LanguageModel
from targets import RANKS, TARGETS, verdict
from torch.nn.parallel import DistributedDataParallel

from benchmarks import peers
from benchmarks.models import CONFIGS

# DDP rebuilds its buckets in the second step. PowerSGD starts in the third, measures its state, and
# makes its graphs.
UNTIMED_STEPS = 6
TIMED_STEPS = 7
# Each step of a round has a fragment of its own to plan, so the first rounds aren't timed.
ROUND, UNTIMED_ROUNDS = 7, 3


class Candidate(NamedTuple):
    owner: str
    hook: str
    options: dict[str, Any]
    ranks: int = 1
    target: float | None = None
    every: int = 0
    """With it, the model has no DDP, and takes streamed rounds if the hook is gradhook's."""

    def title(self) -> str:
        loop = ", no DDP" if self.owner == "PyTorch" else f", streamed every {self.every}"
        return results.title(self.hook, self.options, self.ranks) + loop * bool(self.every)


def candidates(model: str) -> list[Candidate]:
    """Those that matter most come first."""
    found = [Candidate("PyTorch", "no hook", {})]
    if model == "llama":
        found += [Candidate("gradhook", hook, own, RANKS, most) for hook, own, most in TARGETS]
    found += [
        Candidate("PyTorch", "no hook", {}, every=ROUND),
        Candidate("gradhook", "quantize", {}, RANKS, every=ROUND),
        Candidate("gradhook", "auto", {"schedule": "exact"}, RANKS),
        Candidate("gradhook", "quantize", {}),
    ]
    for rank in [32, 128, 4]:
        options = {"matrix_approximation_rank": rank, "start_powerSGD_iter": 2}
        found += [Candidate(owner, "powersgd", options) for owner in ["gradhook", "PyTorch"]]
    others = ["powersgd-quantized", "int8", "topk"]
    found += [Candidate("gradhook", hook, {}) for hook in others]
    # AdamW has the momentum.
    return [*found, Candidate("gradhook", "dgc", {"momentum": 0})]


def train(config: Config, device: torch.device, candidate: Candidate) -> tuple[str, float, float]:
    """Returns the kind of kernel, a step's milliseconds, and the peak memory in GiB."""
    owner, hook, options, *_ = candidate
    is_gpu = device.type == "cuda"
    gc.collect()
    if is_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    held_before = torch.cuda.memory_allocated() if is_gpu else math.nan

    torch.manual_seed(0)
    with device:
        module = LanguageModel(config)
    model = module if candidate.every else DistributedDataParallel(module)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=is_gpu)
    handle = sync = None
    untimed = UNTIMED_STEPS
    if owner == "gradhook" and candidate.every:
        sync = gradhook.LocalSGD(
            model, optimizer, hook, options, every=candidate.every, stream=True
        )
        handle, untimed = sync, UNTIMED_ROUNDS * candidate.every
    elif owner == "gradhook":
        handle = gradhook.register(model, hook, options)
    elif hook == "powersgd":
        state = peers.powersgd_state(options["matrix_approximation_rank"])
        model.register_comm_hook(state, peers.HOOKS[hook])

    times = []
    shape = (untimed + TIMED_STEPS, config.batch, config.tokens + 1)
    for tokens in torch.randint(config.vocabulary, shape, device=device):
        started = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(tokens)
        loss.backward()
        optimizer.step()
        if sync:
            sync.step()
        # This waits for the GPU, so the next step starts with an idle one.
        if not math.isfinite(loss.item()):
            raise AssertionError("the loss is not finite, so the step's time means nothing")
        times.append(1e3 * (time.perf_counter() - started))

    peak = torch.cuda.max_memory_allocated() if is_gpu else math.nan
    kernels = results.kernels_of(handle, device) if handle else ""
    return kernels, statistics.median(times[untimed:]), (peak - held_before) / 2**30


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=list(CONFIGS))
    parser.add_argument("--rehearse", action="store_true", help="tiny models, on the CPU")
    arguments = parser.parse_args()
    device = torch.device("cpu" if arguments.rehearse else "cuda:0")
    gpu = "" if arguments.rehearse else torch.cuda.get_device_name(device)
    without_hook: dict[tuple[str, int], float] = {}

    def task(name: str, config: Config, candidate: Candidate) -> None:
        with pretended.ranks(candidate.ranks):
            kernels, step, peak = train(config, device, candidate)
        if candidate.hook == "no hook":
            without_hook[name, candidate.every] = step
        added = step - without_hook.get((name, candidate.every), math.nan)
        target = verdict(added, candidate.target, gpu) if candidate.target else ""
        results.row(name, candidate.owner, candidate.title(), kernels, step, added, target, peak)

    tasks: dict[str, Callable[[], None]] = {}
    for model in arguments.models:
        config = CONFIGS[model].tiny() if arguments.rehearse else CONFIGS[model]
        name = f"{model}, {config.batch} x {config.tokens} tokens"
        name = f"a tiny {name}, on the CPU" if arguments.rehearse else name
        for candidate in candidates(model):
            key = f"{model} with {candidate.owner}: {candidate.title()}"
            tasks[key] = functools.partial(task, name, config, candidate)
    with tempfile.TemporaryDirectory() as folder:
        backend = "gloo" if arguments.rehearse else "nccl"
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        results.header(
            "model",
            "from",
            "hook",
            "kernels",
            "step, ms",
            "added, ms",
            "target, ms",
            "peak memory, GiB",
        )
        status = results.run_all(tasks)
        dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(main())
