"""One run: a process for each rank trains the model with AdamW, through a hook."""

import itertools
import math
import os
import pickle
import tempfile
import time
from pathlib import Path

import gradhook
import torch
import torch._dynamo  # Optimizers import it, which would take seconds in each rank.
import torch.distributed as dist
from torch.multiprocessing import start_processes
from torch.nn.parallel import DistributedDataParallel

from ..models import LanguageModel
from .runs import Result, Run, split
from .sizes import SIZES
from .text import batches, read

WARM_UP_SHARE = 0.1
LAST_RATE_SHARE = 0.05
HELD_OUT_SEED = 0


def train(run: Run) -> Result:
    # Forked ranks start with PyTorch and the text at hand, but CUDA may not survive a fork.
    read()
    method = "fork" if run.device == "cpu" else "spawn"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as name:
        start_processes(as_rank, (run, Path(name)), run.ranks, start_method=method)
        outcome = pickle.loads(Path(name, "outcome").read_bytes())
    if isinstance(outcome, gradhook.Error):
        raise outcome
    return outcome


def as_rank(rank: int, run: Run, folder: Path) -> None:
    # Gloo, since NCCL refuses ranks that share a GPU.
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=run.ranks)
    device = torch.device("cpu")
    if run.device == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
    try:
        outcome: Result | gradhook.Error = train_rank(run, device)
    except gradhook.Error as error:
        outcome = error
    if rank == 0:
        (folder / "outcome").write_bytes(pickle.dumps(outcome))
    dist.barrier()
    dist.destroy_process_group()


def train_rank(run: Run, device: torch.device) -> Result:
    size, started = SIZES[run.size], time.monotonic()
    torch.manual_seed(run.seed)
    network = LanguageModel(size).to(device)
    optimizer = torch.optim.AdamW(
        network.parameters(), size.lr, betas=(0.9, 0.95), weight_decay=0.1, fused=True
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda at: rate_share(at, run.steps))
    hook, options, local = split(run.method)
    if local:
        model = network
        job = gradhook.LocalSGD(model, optimizer, hook, options, seed=run.seed, **local)
    else:
        model = DistributedDataParallel(network, gradient_as_bucket_view=True)
        job = gradhook.register(model, hook, options, optimizer=optimizer, seed=run.seed)

    stream = batches(read().training, size, run.seed, dist.get_rank(), run.ranks)
    for batch in itertools.islice(stream, run.steps):
        optimizer.zero_grad()
        loss_of(model, batch, device).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
        optimizer.step()
        schedule.step()
        if local:
            job.step()
    if local:
        job.synchronize()

    gradient_bytes = sum(parameter.nbytes for parameter in network.parameters())
    return Result(
        loss=held_out_loss(network, run, device),
        link_bytes=job.stats()["link_bytes"] / run.steps,
        dense_link_bytes=gradient_bytes * 2 * (run.ranks - 1) / run.ranks,
        seconds=time.monotonic() - started,
    )


def rate_share(step: int, steps: int) -> float:
    """A linear warm-up, and then a cosine."""
    warm_up = WARM_UP_SHARE * steps
    if step < warm_up:
        return min(1.0, (step + 1) / warm_up)
    cosine = (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
    return LAST_RATE_SHARE + (1 - LAST_RATE_SHARE) * cosine


def loss_of(model: torch.nn.Module, batch: torch.Tensor, device: torch.device) -> torch.Tensor:
    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        return model(batch.to(device))


@torch.no_grad()
def held_out_loss(network: LanguageModel, run: Run, device: torch.device) -> float:
    """On the same sequences, whatever the seed and the number of ranks."""
    size = SIZES[run.size]
    stream = batches(read().held_out, size, HELD_OUT_SEED, rank=0, ranks=1)
    own = itertools.islice(stream, dist.get_rank(), size.held_out_batches, run.ranks)
    total = torch.tensor(sum(loss_of(network, batch, device).item() for batch in own), dtype=float)
    dist.all_reduce(total)
    return total.item() / size.held_out_batches
