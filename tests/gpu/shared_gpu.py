"""Runs real NCCL between two processes that share one GPU, and kills some of them."""

import faulthandler
import functools
import gc
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import gradhook
import teams
import torch
import torch.distributed as dist
from teams import Checks, Team
from torch import nn
from torch.nn.parallel import DistributedDataParallel

# Enough for PowerSGD's segments to run as graphs.
STEPS = 10
TIMEOUT_SECONDS = 20
# Where only the timeout can tell, the error comes after an abort, which gets up to 5 s.
ABORT_SECONDS = 7
LOW_RANK = {"matrix_approximation_rank": 2, "start_powerSGD_iter": 0}
HOOKS: dict[str, dict[str, Any]] = {
    "powersgd": LOW_RANK,
    "powersgd-batched": LOW_RANK,
    "powersgd-adaptive": {"start_powerSGD_iter": 0, "period": 3, "target_compression": 4},
    "powersgd-quantized": LOW_RANK,
    "dgc": {"compress_ratio": 0.05},
    **{name: {} for name in ["auto", "quantize", "sparseloco"]},
    **{name: {} for name in ["topk", "int8", "signsgd", "demo", "dense", "fp16", "bf16"]},
}


class Rank(teams.Member):
    def __init__(self, device: torch.device, folder: Path) -> None:
        super().__init__(device, folder)
        self.config = folder / f"{dist.get_rank()}.toml"
        limits = f"[limits]\ncollective_timeout_seconds = {TIMEOUT_SECONDS}\n"
        self.config.write_text(f'[hook]\nuse = "powersgd"\n{limits}')
        generator = torch.Generator().manual_seed(dist.get_rank())
        # Copied now, since a copy to the GPU waits for it.
        self.batches = torch.randn(STEPS, 64, 257, generator=generator).to(device)

    def start(self, transport: str, norm: nn.Module | None = None) -> None:
        torch.manual_seed(0)
        layers = [nn.Linear(257, 512), norm or nn.Tanh(), nn.Linear(512, 300), nn.Linear(300, 10)]
        self.model = DistributedDataParallel(
            nn.Sequential(*layers).to(self.device),
            bucket_cap_mb=0.25,
            find_unused_parameters=norm is not None,
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        keywords = {"optimizer": self.optimizer, "transport": transport}
        self.hook = gradhook.register(self.model, self.config, LOW_RANK, **keywords)
        # Both ranks close the last job's communicator here, and not in the middle of a step.
        gc.collect()

    def loss(self, step: int) -> torch.Tensor:
        self.optimizer.zero_grad()
        return self.model(self.batches[step % STEPS]).square().mean()

    def weights(self) -> torch.Tensor:
        return nn.utils.parameters_to_vector(self.model.parameters()).detach().cpu()

    def train(self) -> str:
        before = self.weights()
        for step in range(STEPS):
            self.loss(step).backward()
            self.optimizer.step()
        own = self.weights()
        assert own.isfinite().all() and not torch.equal(own, before), "the weights did not train"
        self.require_identical(own)
        return "replicas are identical"


def trains(rank: Rank, transport: str, hook: str) -> str:
    # One job serves all hooks, since connecting takes longer than training.
    if hook == next(iter(HOOKS)):
        rank.start(transport)
    else:
        rank.hook.swap(hook, HOOKS[hook])
    return rank.train()


def shares_backward(rank: Rank, transport: str) -> str:
    """SyncBatchNorm and find_unused_parameters both use PyTorch's communicator in backward."""
    is_gpu = rank.device.type == "cuda"
    rank.start(transport, nn.SyncBatchNorm(512) if is_gpu else nn.BatchNorm1d(512))
    if is_gpu:
        waits = transport == "nccl" and os.environ["NCCL_LAUNCH_ORDER_IMPLICIT"] != "1"
        assert rank.hook._session.gpu.holds_up_caller() == waits, (
            "gradhook misjudged NCCL's launch order"
        )
    return rank.train()


def outlives_its_peer(rank: Rank, transport: str, has_queued_work: bool) -> str:
    rank.start(transport)
    rank.train()
    if dist.get_rank() == 1:
        if has_queued_work:
            # It agrees to every bucket, and dies before its GPU has come to their collectives.
            loss, awake = rank.loss(0), torch.cuda.Event()
            torch.cuda._sleep(10**10)
            awake.record()
            loss.backward()
            assert not awake.query(), "backward waited for the GPU, so nothing is left queued"
        os.kill(os.getpid(), signal.SIGKILL)

    started, limit = time.monotonic(), TIMEOUT_SECONDS + ABORT_SECONDS * has_queued_work
    faulthandler.dump_traceback_later(limit, exit=True)
    try:
        for step in range(2):
            loss = rank.loss(step)
            loss.backward()
            loss.item()
    except gradhook.TransportError:
        faulthandler.cancel_dump_traceback_later()
        return f"TransportError after {time.monotonic() - started:.1f} s"
    raise AssertionError("the survivor trained on without its peer")


def pairs(rehearse: bool) -> list[Team]:
    transports = ["torch"] if rehearse else ["torch", "nccl"]
    shared = "collectives during backward"
    checks: Checks = {(shared, transport): shares_backward for transport in transports}
    for transport in transports:
        checks |= {(hook, transport): functools.partial(trains, hook=hook) for hook in HOOKS}
    found = [Team(Rank, 2, checks)]

    def killed(when: str, transport: str, has_queued_work: bool) -> Team:
        check = functools.partial(outlives_its_peer, has_queued_work=has_queued_work)
        return Team(Rank, 2, {(f"a peer killed {when}", transport): check}, loses_a_rank=True)

    found += [killed("between steps", transport, False) for transport in transports]
    if not rehearse:
        # In PyTorch's group, a stuck collective is for PyTorch's watchdog, which ends the process.
        found.append(killed("with collectives queued", "nccl", True))
        implicit: Checks = {(f"{shared}, in NCCL's implicit order", "nccl"): shares_backward}
        found.append(Team(Rank, 2, implicit, {"NCCL_LAUNCH_ORDER_IMPLICIT": "1"}))
    return found


if __name__ == "__main__":
    sys.exit(teams.main(__doc__, pairs))
