"""Runs checks on teams of processes that share one GPU, over real NCCL.

NCCL refuses two ranks on one GPU of one host. With a host id each, they talk through sockets.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import results
import torch
import torch.distributed as dist


class Member:
    """One process of a team."""

    hook: Any
    """The hook or reducer that the last check used."""

    def __init__(self, device: torch.device, folder: Path) -> None:
        self.device, self.folder, self.gloo = device, folder, dist.new_group(backend="gloo")

    def require_identical(self, values: torch.Tensor) -> None:
        own = values.detach().cpu()
        everyones = [torch.empty_like(own) for _ in range(self.gloo.size())]
        dist.all_gather(everyones, own, self.gloo)
        assert all(torch.equal(own, other) for other in everyones), "replicas differ"


Checks = dict[tuple[str, str], Callable[[Any, str], str]]
"""By name and transport. Each takes a member and the transport, and says what it has shown."""


@dataclass
class Team:
    member: type[Member]
    size: int
    checks: Checks
    settings: dict[str, str] = field(default_factory=dict)
    loses_a_rank: bool = False


def one_rank(team: Team, number: int, folder: Path, rehearse: bool) -> None:
    device, backend = torch.device("cpu" if rehearse else "cuda:0"), "gloo" if rehearse else "nccl"
    if not rehearse:
        torch.cuda.set_device(device)
    # Without `device_id`, newer PyTorch binds an NCCL group to the GPU of the rank's number.
    store, bound = f"file://{folder}/store", None if rehearse else device
    dist.init_process_group(
        backend, store, timedelta(seconds=120), team.size, number, device_id=bound
    )
    member = team.member(device, folder)
    for (name, transport), check in team.checks.items():
        outcome = check(member, transport)
        kernels = results.kernels_of(member.hook, device)
        if number == 0:
            results.row(name, backend, transport, kernels, outcome)
            results.finish(f"{name} ({transport})")
    if not team.loses_a_rank:
        dist.barrier(member.gloo)


def start(index: int, team: Team, folder: Path) -> list[subprocess.Popen[bytes]]:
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
            env=os.environ | settings | team.settings | {"NCCL_HOSTID": f"gradhook-{number}"},
        )
        for number in range(team.size)
    ]


def main(description: str | None, teams_for: Callable[[bool], list[Team]]) -> int:
    """`teams_for` is told whether this is a rehearsal, and lists the slowest team first."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--rehearse", action="store_true", help="over Gloo, on the CPU")
    parser.add_argument("--rank", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    teams = teams_for(arguments.rehearse)
    if arguments.rank:
        index, number, folder = arguments.rank
        # With no clean-up, in which PyTorch's NCCL group can wait for a dead peer.
        try:
            one_rank(teams[int(index)], int(number), Path(folder), arguments.rehearse)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)

    results.plan(f"{name} ({transport})" for team in teams for name, transport in team.checks)
    results.header("check", "group", "transport", "kernels", "result")
    status = 0
    with tempfile.TemporaryDirectory() as folder:
        # All at once, since most of a team's time goes to starting and compiling.
        running = [start(at, team, Path(folder, str(at))) for at, team in enumerate(teams)]
        # The others' failures should not wait for the slowest.
        for team, ranks in reversed(list(zip(teams, running, strict=True))):
            statuses = [rank.wait() for rank in ranks]
            if statuses != [0] * (team.size - 1) + [-signal.SIGKILL if team.loses_a_rank else 0]:
                name, transport = next(iter(team.checks))
                results.say(f"- FAILED: the ranks of {name} ({transport}) ended with {statuses}")
                status = 1
    return status
