"""Seeded random histories of `LocalSGD`, each run once whole and once with resumes."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from local_steps import (
    NESTEROV,
    adamw,
    assert_identical,
    inner_step,
    network,
    start,
    through_a_file,
)
from models import POWERSGD, batch
from ranks import assert_same_on_all_ranks, on_ranks
from test_local_sgd_loads import LOADS, through_data

WITH_ANY_OUTER_STEP = [("dense", {}), ("quantize", {}), ("int8", {})]
WITH_A_RESIDUAL = [("topk", {"compress_ratio": 0.2}), ("powersgd", POWERSGD)]
EVENTS = ["step"] * 8 + ["load", "evaluate", "bad_batch", "synchronize", "swap", "resume", "resume"]


class History:
    """All ranks draw the same events."""

    def __init__(self, seed, streams, resumes):
        self.draw, self.resumes = random.Random(seed), resumes
        every, outer = self.draw.choice([1, 3, 4]), self.draw.choice([{}, NESTEROV])
        self.settings = outer | {"every": every, "overlap": self.draw.randint(0, every)}
        self.settings |= {"stream": streams}
        self.hooks = WITH_ANY_OUTER_STEP + ([] if outer else WITH_A_RESIDUAL)
        self.hook = self.draw.choice(self.hooks)
        self.dtype = self.draw.choice([torch.float32, torch.float32, torch.bfloat16])
        self.clamps = self.draw.random() < 0.3
        self.bad_batches_left = 2
        self.may_have_load = False
        self.begin()

    def begin(self):
        self.model, self.optimizer, self.sync = start(*self.hook, self.network(0), **self.settings)

    def network(self, seed):
        return network(seed, has_norm=True).to(self.dtype)

    def some_ranks(self):
        return self.draw.choice([(0, 1, 2), (0,), (2,), (1, 2)])

    def step(self, number=None):
        inner_step(
            self.model, self.optimizer, self.draw.randrange(99) if number is None else number
        )
        for own in self.model.parameters() if self.clamps else []:
            own.data.clamp_(-0.15, 1.0)
        self.sync.step()

    def load(self):
        wanted = self.network(self.draw.randrange(1, 10**6)).state_dict()
        load, loaders = self.draw.choice(LOADS), self.some_ranks()
        if dist.get_rank() in loaders:
            load(self.model, wanted)
            self.optimizer = adamw(self.model)
        if self.draw.random() < 0.5:
            self.sync.synchronize()
            # Of two loads with no step between, neither is the later one.
            if not self.may_have_load or len(loaders) == 3:
                assert_identical(self.model[0].weight.detach(), wanted["0.weight"])
        self.may_have_load = True

    def evaluate(self):
        own = copy.deepcopy(self.model.state_dict())
        if dist.get_rank() in self.some_ranks():
            through_data(self.model, self.network(7).state_dict())
            through_data(self.model, own)

    def bad_batch(self):
        """With a load at stake, it would be an error."""
        rank = self.draw.randrange(3)
        if self.bad_batches_left and not self.may_have_load and not self.clamps:
            self.bad_batches_left -= 1
            if dist.get_rank() == rank:
                self.model(batch(0).to(self.dtype) * torch.nan).sum().backward()
                self.optimizer.step()
            self.step()

    def synchronize(self):
        more_steps = [self.draw.choice([0, 0, 1, 6]) for _ in range(3)]
        for number in range(more_steps[dist.get_rank()]):
            self.step(number)
        self.sync.synchronize()
        self.may_have_load = False
        state = self.sync.state_dict()
        assert_same_on_all_ranks([state[key] for key in ("own", "shared", "velocity")])
        assert all(each.isfinite().all() for each in state["own"].values())

    def swap(self):
        self.hook = self.draw.choice(self.hooks)
        self.sync.reducer.swap(*self.hook)

    def resume(self):
        if self.resumes:
            saved = through_a_file([part.state_dict() for part in self.parts()])
            self.begin()
            for part, state in zip(self.parts(), saved, strict=True):
                part.load_state_dict(state)

    def parts(self):
        return self.model, self.optimizer, self.sync


def run(seed, streams, resumes):
    history = History(seed, streams, resumes)
    for event in history.draw.choices(EVENTS, k=45):
        getattr(history, event)()
    history.synchronize()
    return history.model.state_dict()


@pytest.mark.parametrize(("first_seed", "streams"), [(0, False), (5, False), (10, True)])
@on_ranks(3)
def test_replicas_end_equal_and_resumes_change_nothing(first_seed, streams):
    for seed in range(first_seed, first_seed + 5):
        try:
            assert_identical(run(seed, streams, resumes=True), run(seed, streams, resumes=False))
        except Exception as error:
            raise AssertionError(f"with the seed {seed}") from error
