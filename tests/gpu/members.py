"""Three ranks on one GPU over real NCCL, of which one is replaced or killed."""

import functools
import gc
import os
import signal
import sys
from pathlib import Path
from typing import Any

import gradhook
import teams
import torch
import torch.distributed as dist
from teams import Checks, Team
from torch import nn

STEPS, WIDTH = 9, 256
TIMEOUT_SECONDS = 15


class Rank(teams.Member):
    def __init__(self, device: torch.device, folder: Path) -> None:
        super().__init__(device, folder)
        self.survivors, self.surviving_gloo = (
            dist.new_group([0, 1]),
            dist.new_group([0, 1], backend="gloo"),
        )
        self.config = folder / f"{dist.get_rank()}.toml"
        limits = f"[limits]\ncollective_timeout_seconds = {TIMEOUT_SECONDS}\n"
        self.config.write_text(f'[hook]\nuse = "topk"\n{limits}')
        generator = torch.Generator().manual_seed(dist.get_rank())
        self.batches = torch.randn(STEPS, 64, WIDTH, generator=generator).to(device)

    def start(self, seed: int = 0, **keywords: Any) -> None:
        gc.collect()
        torch.manual_seed(seed)
        self.model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.hook = gradhook.LocalSGD(
            self.model, self.optimizer, self.config, every=3, stream=True, **keywords
        )

    def train(self) -> None:
        for batch in self.batches:
            self.optimizer.zero_grad()
            self.model(batch).square().mean().backward()
            self.optimizer.step()
            self.hook.step()

    def finish(self) -> str:
        self.train()
        self.hook.synchronize()
        weights = nn.utils.parameters_to_vector(self.model.parameters())
        assert weights.isfinite().all(), "the weights are not finite"
        self.require_identical(weights)
        return "replicas are identical"


def takes_a_newcomer(rank: Rank, _: str) -> str:
    rank.start()
    rank.train()
    # A communicator closes on all its ranks together.
    leaver = rank.hook
    if dist.get_rank() == 0:
        rank.start(seed=1, elastic=True)
    rejoined = rank.hook.rejoin(state=[rank.optimizer])
    assert (rejoined.behind, rank.hook.steps) == ([0], STEPS), rejoined
    del leaver
    return rank.finish()


def outlives_a_peer(rank: Rank, _: str, has_queued_work: bool) -> str:
    rank.start(elastic=True)
    rank.hook.rejoin()
    rank.train()
    if dist.get_rank() == 2:
        if has_queued_work:
            # It agrees to an exchange, and dies before its GPU has come to the collectives.
            session, start = rank.hook._session, rank.hook._session.start_exchange
            session.start_exchange = lambda *all: (torch.cuda._sleep(10**10), start(*all))[1]
            rank.hook.step()
        os.kill(os.getpid(), signal.SIGKILL)
    try:
        rank.train()
    except gradhook.TransportError:
        rank.hook.rejoin(rank.survivors)
    else:
        raise AssertionError("the survivors trained on without their peer")
    state = rank.hook.state_dict()["hook"]
    residuals = [each for key, each in state.items() if key.endswith("/residual")]
    assert any(each.any() for each in residuals), "the residual is lost"
    rank.gloo = rank.surviving_gloo
    return rank.finish()


def averages_between_unequal_nodes(rank: Rank, _: str) -> str:
    shapes = {"a": (WIDTH, WIDTH), "b": (WIDTH,)}
    rank.hook = gradhook.Reducer(
        shapes, "dense", device=rank.device, between="nodes", ranks_per_node=2
    )
    flat = torch.full((WIDTH * (WIDTH + 1),), 3.0 * dist.get_rank(), device=rank.device)
    rank.hook.reduce(flat)
    torch.testing.assert_close(flat, torch.full_like(flat, 3.0))
    return "the mean is over ranks"


def trios(rehearse: bool) -> list[Team]:
    checks: Checks = {
        ("a newcomer joins streamed rounds", "nccl"): takes_a_newcomer,
        ("nodes of two ranks and one", "nccl"): averages_between_unequal_nodes,
    }

    def killed(when: str, has_queued_work: bool) -> Team:
        check = functools.partial(outlives_a_peer, has_queued_work=has_queued_work)
        name = f"a rejoin after a peer is killed {when}"
        return Team(Rank, 3, {(name, "nccl"): check}, loses_a_rank=True)

    queued = [] if rehearse else [killed("with collectives queued", True)]
    return [*queued, Team(Rank, 3, checks), killed("between steps", False)]


if __name__ == "__main__":
    sys.exit(teams.main(__doc__, trios))
