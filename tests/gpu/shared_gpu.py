"""Runs real NCCL between two processes that share one GPU, and kills some of them.

NCCL refuses two ranks on one GPU of one host. With a host id each, they talk through sockets.
"""

import argparse
import faulthandler
import functools
import gc
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import gradhook
import results
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 4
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
    **{name: {} for name in ["quantize", "sparseloco"]},
    **{name: {} for name in ["topk", "int8", "signsgd", "demo", "dense", "fp16", "bf16"]},
}


class Rank:
    def __init__(self, device: torch.device, folder: Path) -> None:
        self.device, self.gloo = device, dist.new_group(backend="gloo")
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
        both = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(both, own, self.gloo)
        assert own.isfinite().all() and not torch.equal(own, before), "the weights did not train"
        assert torch.equal(*both), "replicas differ"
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
        assert rank.hook._gpu.holds_up_caller() == waits, "gradhook misjudged NCCL's launch order"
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


@dataclass
class Pair:
    """Two processes, and their checks by name and transport."""

    checks: dict[tuple[str, str], Callable[[Rank, str], str]]
    settings: dict[str, str] = field(default_factory=dict)
    loses_a_rank: bool = False


def pairs(rehearse: bool) -> list[Pair]:
    transports = ["torch"] if rehearse else ["torch", "nccl"]
    shared = "collectives during backward"
    checks: dict[tuple[str, str], Callable[[Rank, str], str]] = {
        (shared, transport): shares_backward for transport in transports
    }
    for transport in transports:
        checks |= {(hook, transport): functools.partial(trains, hook=hook) for hook in HOOKS}
    found = [Pair(checks)]

    def killed(when: str, transport: str, has_queued_work: bool) -> Pair:
        check = functools.partial(outlives_its_peer, has_queued_work=has_queued_work)
        return Pair({(f"a peer killed {when}", transport): check}, loses_a_rank=True)

    found += [killed("between steps", transport, False) for transport in transports]
    if not rehearse:
        # In PyTorch's group, a stuck collective is for PyTorch's watchdog, which ends the process.
        found.append(killed("with collectives queued", "nccl", True))
        implicit = {(f"{shared}, in NCCL's implicit order", "nccl"): shares_backward}
        found.append(Pair(dict(implicit), {"NCCL_LAUNCH_ORDER_IMPLICIT": "1"}))
    return found


def one_rank(pair: Pair, number: int, folder: Path, rehearse: bool) -> None:
    device, backend = torch.device("cpu" if rehearse else "cuda:0"), "gloo" if rehearse else "nccl"
    dist.init_process_group(backend, f"file://{folder}/store", timedelta(seconds=120), 2, number)
    rank = Rank(device, folder)
    for (name, transport), check in pair.checks.items():
        outcome = check(rank, transport)
        kernels = results.kernels_of(rank.hook, device)
        if number == 0:
            results.row(name, backend, transport, kernels, outcome)
            results.finish(f"{name} ({transport})")
    if not pair.loses_a_rank:
        dist.barrier(rank.gloo)


def start(index: int, pair: Pair, folder: Path) -> list[subprocess.Popen[bytes]]:
    folder.mkdir()
    settings = {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_LAUNCH_ORDER_IMPLICIT": "0",
        "OMP_NUM_THREADS": "1",
    }
    return [
        subprocess.Popen(
            [sys.executable, *sys.argv, "--rank", str(index), str(number), str(folder)],
            env=os.environ | settings | pair.settings | {"NCCL_HOSTID": f"gradhook-{number}"},
        )
        for number in range(2)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="over Gloo, on the CPU")
    parser.add_argument("--rank", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    all_pairs = pairs(arguments.rehearse)
    if arguments.rank:
        index, number, folder = arguments.rank
        # With no clean-up, in which PyTorch's NCCL group can wait for a dead peer.
        try:
            one_rank(all_pairs[int(index)], int(number), Path(folder), arguments.rehearse)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    results.plan(f"{name} ({transport})" for pair in all_pairs for name, transport in pair.checks)
    results.header("check", "group", "transport", "kernels", "result")
    status = 0
    with tempfile.TemporaryDirectory() as folder:
        # All at once, since most of a pair's time goes to starting and compiling.
        running = [start(at, pair, Path(folder, str(at))) for at, pair in enumerate(all_pairs)]
        # The first pair takes the longest, and the others' failures should not wait for it.
        for pair, ranks in reversed(list(zip(all_pairs, running, strict=True))):
            statuses = [rank.wait() for rank in ranks]
            if statuses != [0, -signal.SIGKILL if pair.loses_a_rank else 0]:
                name, transport = next(iter(pair.checks))
                results.say(f"- FAILED: the ranks of {name} ({transport}) ended with {statuses}")
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
