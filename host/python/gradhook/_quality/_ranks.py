"""Starts a process for each rank of a run, and leaves none behind."""

import multiprocessing
import os
import pickle
import signal
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing import start_processes

from gradhook._errors import Error, or_raise
from gradhook._quality import _text
from gradhook._quality._runs import Run
from gradhook._quality._sizes import SIZES

POLL_SECONDS = 0.2

Outcome = TypeVar("Outcome")


def start_on_loopback(
    work: Callable[[int], None], run: Run, meanwhile: Callable[[], object] = lambda: None
) -> None:
    """Returns once all ranks have ended, and calls `meanwhile` a few times a second until then."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    # Forked ranks start with PyTorch and the text at hand, but CUDA may not survive a fork.
    how = "fork" if run.device == "cpu" else "spawn"
    others = set(multiprocessing.active_children())
    try:
        ranks = start_processes(work, (), run.ranks, join=False, start_method=how)
        while not ranks.join(POLL_SECONDS):
            meanwhile()
    finally:
        for rank in set(multiprocessing.active_children()) - others:
            rank.kill()
            rank.join()


def on_ranks(
    work: Callable[[Run], Outcome], run: Run, start: Callable[..., None] = start_on_loopback
) -> Outcome:
    """Calls `work(run)` in a new process for each rank, and returns the first rank's outcome."""
    _text.of(SIZES[run.size])
    # A process's first optimizer imports PyTorch's compiler, which would take seconds in each rank.
    torch.optim.SGD([torch.zeros(1)])
    with tempfile.TemporaryDirectory() as name:
        start(partial(_as_rank, work, run, Path(name)), run)
        outcome: Outcome | Error = pickle.loads(Path(name, "outcome").read_bytes())
    return or_raise(outcome)


def _as_rank(work: Callable[[Run], object], run: Run, folder: Path, rank: int) -> None:
    # A handler in Python would not run while a rank waits for its peers. PyTorch sends SIGINT to
    # the ranks of a parent that has died.
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, signal.SIG_DFL)
    # Gloo, since NCCL refuses ranks that share a GPU.
    store = dist.FileStore(str(folder / "store"), run.ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=run.ranks)
    if run.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    try:
        outcome = work(run)
    except Error as error:
        outcome = error
    if rank == 0:
        (folder / "outcome").write_bytes(pickle.dumps(outcome))
    dist.barrier()
    dist.destroy_process_group()
