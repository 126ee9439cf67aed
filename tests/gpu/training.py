"""Times whole training steps under DDP on one GPU, beside no hook and PyTorch's PowerSGD."""

import argparse
import functools
import gc
import math
import statistics
import sys
import tempfile
import time
from typing import Any

import gradhook
import results
import torch
import torch.distributed as dist
from language_models import CONFIGS, Config, LanguageModel
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

# DDP rebuilds its buckets in the second step, and PowerSGD starts in the third.
UNTIMED_STEPS = 4
TIMED_STEPS = 7


def low_rank(rank: int) -> dict[str, Any]:
    return {"matrix_approximation_rank": rank, "start_powerSGD_iter": 2}


# Whose hook it is, its name and its options. Those that matter most come first.
ENTRANTS: list[tuple[str, str, dict[str, Any]]] = [
    ("PyTorch", "no hook", {}),
    *[
        (owner, "powersgd", low_rank(rank))
        for rank in [32, 128, 4]
        for owner in ["gradhook", "PyTorch"]
    ],
    *[("gradhook", name, {}) for name in ["quantize", "powersgd-quantized", "int8", "topk", "dgc"]],
]


def train(
    name: str, config: Config, device: torch.device, owner: str, hook: str, options: dict[str, Any]
) -> None:
    is_gpu = device.type == "cuda"
    gc.collect()
    if is_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    held_before = torch.cuda.memory_allocated() if is_gpu else math.nan

    torch.manual_seed(0)
    with device:
        module = LanguageModel(config)
    model, handle = DistributedDataParallel(module), None
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=is_gpu)
    if owner == "gradhook":
        handle = gradhook.register(model, hook, options)
    elif hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, **options)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    times = []
    shape = (UNTIMED_STEPS + TIMED_STEPS, config.batch, config.tokens + 1)
    for tokens in torch.randint(config.vocabulary, shape, device=device):
        started = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(tokens)
        loss.backward()
        optimizer.step()
        # This waits for the GPU, so the next step starts with an idle one.
        if not math.isfinite(loss.item()):
            raise AssertionError("the loss is not finite, so the step's time means nothing")
        times.append(1e3 * (time.perf_counter() - started))

    peak = torch.cuda.max_memory_allocated() if is_gpu else math.nan
    results.row(
        *(name, owner, results.title(hook, options)),
        results.kernels_of(handle, device) if handle else "",
        statistics.median(times[UNTIMED_STEPS:]),
        (peak - held_before) / 2**30,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=list(CONFIGS))
    parser.add_argument("--rehearse", action="store_true", help="tiny models, on the CPU")
    arguments = parser.parse_args()
    device = torch.device("cpu" if arguments.rehearse else "cuda:0")
    tasks = {}
    for model in arguments.models:
        config = CONFIGS[model].tiny() if arguments.rehearse else CONFIGS[model]
        name = f"{model}, {config.batch} x {config.tokens} tokens"
        name = f"a tiny {name}, on the CPU" if arguments.rehearse else name
        for owner, hook, options in ENTRANTS:
            task = functools.partial(train, name, config, device, owner, hook, options)
            tasks[f"{model} with {owner}: {results.title(hook, options)}"] = task
    with tempfile.TemporaryDirectory() as folder:
        backend = "gloo" if arguments.rehearse else "nccl"
        dist.init_process_group(backend, f"file://{folder}/store", rank=0, world_size=1)
        results.header("model", "from", "hook", "kernels", "step, ms", "peak memory, GiB")
        status = results.run_all(tasks)
        dist.destroy_process_group()
    return status


if __name__ == "__main__":
    sys.exit(main())
