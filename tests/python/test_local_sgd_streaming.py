"""Streamed rounds, beside the same rounds written out by hand."""

import itertools
import math
import random
import re

import gradhook
import pytest
import torch
import torch.distributed as dist
from gradhook._local_sgd._pieces import cut
from gradhook._local_sgd._replica import BUFFER_PREFIX
from gradhook._optimizer import LateShares, OuterSGD
from local_steps import (
    NESTEROV,
    Walk,
    adamw,
    assert_identical,
    inner_step,
    mean,
    network,
    start,
    through_a_file,
    train,
    zeroed,
)
from ranks import assert_same_on_all_ranks, gathered, on_ranks


def test_slices_cover_each_element_once_and_are_about_equal():
    draw = random.Random(0)
    for _ in range(100):
        slices, width = draw.choice([2, 3, 7, 10, 25, 60]), draw.choice([256, 384, 1000])
        shapes = {"scalar": (), "empty": (0, 3), BUFFER_PREFIX + "mean": (5,)}
        for number in range(draw.randint(2, 12)):
            sides = [width * draw.choice([1, 3, 4]), width]
            shapes[f"matrix{number}"] = (*draw.sample(sides, 2), *draw.choice([(), (), (3, 3)]))
        covered, sizes = dict.fromkeys(shapes, 0), [0] * slices
        for piece in cut(shapes, slices):
            whole = shapes[piece.tensor]
            assert piece.of(torch.empty(whole, device="meta")).shape == piece.shape
            assert piece.start == covered[piece.tensor]
            covered[piece.tensor] += piece.shape[piece.axis] if piece.shape != whole else math.inf
            if covered[piece.tensor] == max(whole, default=0):
                covered[piece.tensor] = math.inf
            sizes[piece.slice] += math.prod(piece.shape)
        assert set(covered.values()) == {math.inf}
        assert max(sizes) < 1.26 * sum(sizes) / slices, (shapes, slices)


def test_copies_are_cut_alike_whatever_else_a_rank_holds():
    def copied(other):
        pieces = cut({"split": other, "copy": (100, 20), "bias": (20,)}, 7, [{"copy", "bias"}])
        return [piece for piece in pieces if piece.tensor != "split"]

    assert copied((33, 40)) == copied((2, 40))
    assert {piece.slice for piece in copied((33, 40))} == set(range(7))


class ByHand:
    """Each piece has a round of DiLoCo of its own, whose result comes when the next one starts."""

    def __init__(self, model, every, overlap=1, pull=1.0, lr=1.0, momentum=0.0):
        self.own = {name: each.detach() for name, each in model.named_parameters()}
        self.fragments, self.every, self.pull = every // overlap, every, pull
        self.pieces = cut(
            {name: tuple(each.shape) for name, each in self.own.items()}, self.fragments
        )
        self.shared = {piece: self.weight(piece).clone() for piece in self.pieces}
        self.starts = {piece: self.weight(piece).clone() for piece in self.pieces}
        self.outer = torch.optim.SGD(self.shared.values(), lr, momentum, nesterov=momentum > 0)
        delay = math.ceil(every / self.fragments)
        self.share = LateShares.of(every, delay, OuterSGD(lr, momentum), 0.9).outer
        self.steps, self.under_way = 0, []

    def weight(self, piece):
        return piece.of(self.own[piece.tensor])

    def step(self):
        self.steps = self.steps % self.every + 1
        ends = [(number + 1) * self.every // self.fragments for number in range(self.fragments)]
        if self.steps not in ends:
            return
        means = [self.shared[piece] - self.shared[piece].grad for piece in self.under_way]
        self.outer.step()
        self.outer.zero_grad()
        for piece, average in zip(self.under_way, means, strict=True):
            shared, begun, own = self.shared[piece], self.starts[piece], self.weight(piece)
            shared.copy_(average.lerp(shared, self.share))
            progress = own - begun
            begun.copy_(begun.lerp(average, self.pull) + (shared - average))
            own.copy_(begun + progress)
        self.under_way = [piece for piece in self.pieces if piece.slice == ends.index(self.steps)]
        for piece in self.under_way:
            self.shared[piece].grad = mean(self.starts[piece] - self.weight(piece))
            self.starts[piece].copy_(self.weight(piece))


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.02, 0.9)


@on_ranks(3)
def test_rounds_are_as_by_hand():
    cases = itertools.product([(4, 1), (7, 2), (3, 3)], [{}, NESTEROV], [adamw, sgd])
    for ((every, overlap), outer, inner), dtype in zip(
        cases, itertools.cycle([torch.float32, torch.float32, torch.float64])
    ):
        ours, theirs = network().to(dtype), network().to(dtype)
        optimizer, settings = inner(ours), {"every": every, "overlap": overlap, **outer}
        sync = gradhook.LocalSGD(ours, optimizer, "dense", stream=True, **settings)
        delay = math.ceil(every / (every // overlap))
        pull = LateShares.of(every, delay, OuterSGD(1, 0), 0.9).pull if inner is sgd else 1
        train(ours, optimizer, sync, range(15))
        train(theirs, inner(theirs), ByHand(theirs, pull=pull, **settings), range(15))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=2e-5)
        assert sync.reducer.stats()["steps"] == 15 // every and sync.every == every


@on_ranks(2)
def test_a_result_that_is_long_on_its_way_is_taken_by_half():
    for every, overlap, pull in [(8, 8, 0.5), (16, 8, 0.5), (7, 7, 1), (24, 8, 1)]:
        ours, theirs = network(), network()
        optimizer = adamw(ours)
        sync = gradhook.LocalSGD(
            ours, optimizer, "dense", every=every, overlap=overlap, stream=True
        )
        train(ours, optimizer, sync, range(34))
        train(theirs, adamw(theirs), ByHand(theirs, every, overlap, pull), range(34))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=2e-5)


@on_ranks(2)
def test_no_progress_is_lost_when_ranks_stop_at_different_steps():
    dtypes = itertools.cycle([torch.float32, torch.bfloat16, torch.float16])
    for steps, every, dtype in zip(
        [(0, 0), (0, 3), (5, 5), (2, 14), (11, 4), (1, 19), (9, 0)],
        [5] * 5 + ["auto"] * 2,
        dtypes,
        strict=False,
    ):
        model = zeroed(dtype)
        sync = gradhook.LocalSGD(model, walk := Walk(model), "dense", every=every, stream=True)
        for times in (1, 2):
            for _ in range(steps[dist.get_rank()]):
                walk.step()
                sync.step()
            sync.synchronize()
            for weight in model.parameters():
                assert weight.eq(times * (steps[0] + 2 * steps[1]) / 8).all(), (steps, times)
        sent = sync.stats()["sent_bytes"]
        sync.synchronize()
        assert sync.stats()["sent_bytes"] == sent


AT_ONCE = {"start_powerSGD_iter": 0}
HOOKS = {
    "quantize": {"format": "int2", "use_error_feedback": True},
    "powersgd": {"matrix_approximation_rank": 1, "start_powerSGD_iter": 1},
    "powersgd-adaptive": {"period": 2, "target_compression": 3.0, **AT_ONCE},
    "powersgd-batched": AT_ONCE,
    "powersgd-quantized": {"matrix_approximation_rank": 2},
    "signsgd": {},
    "sparseloco": {},
}


@on_ranks(2)
def test_a_resume_at_any_step_is_exact_and_a_hooks_steps_are_rounds():
    for hook, options in HOOKS.items():
        whole = start(hook, options, every=3, stream=True)
        resumed = start(hook, options, every=3, stream=True)
        for step in range(14):
            saved = through_a_file([part.state_dict() for part in whole])
            train(*whole, [step])
            # A run from earlier on stands for a new one, which is slow to make.
            train(*resumed, [99])
            for part, state in zip(resumed, saved, strict=True):
                part.load_state_dict(state)
            train(*resumed, [step])
            first, second = (each[2].state_dict() for each in (whole, resumed))
            for key in ("own", "shared", "sent", "change"):
                assert_identical(second[key], first[key])
            assert resumed[2].stats()["steps"] == (step + 1) // 3, (hook, step)


@on_ranks(2)
def test_only_a_fragment_is_held_and_rules_find_its_pieces():
    rules = [{"match": ["2.weight"], "use": "dense"}]
    model, optimizer, sync = start("quantize", every=8, stream=True, rules=rules, measure_every=1)
    total = sum(weight.numel() for weight in model.parameters())
    for step in range(17):
        train(model, optimizer, sync, [step])
        state = sync.state_dict()
        for key in ("sent", "change"):
            assert 0 < sum(each.numel() for each in state[key].values()) < total / 5
    hooks = {name: layer["hook"] for name, layer in sync.reducer.layers().items()}
    assert sum(name.startswith("2.weight[:, ") for name in hooks) > 1
    assert all((hook == "dense") == name.startswith("2.weight") for name, hook in hooks.items())


@on_ranks(2)
def test_a_load_in_the_middle_of_a_round_reaches_all_ranks_exactly():
    wanted = network(5, has_norm=True).state_dict()
    for steps in range(1, 5):
        model, optimizer, sync = start("signsgd", None, network(0, True), every=4, stream=True)
        train(model, optimizer, sync, range(4 + steps))
        if dist.get_rank() == 1:
            model.load_state_dict(wanted)
        sync.synchronize()
        assert_identical(model.state_dict(), wanted)


@on_ranks(2)
def test_a_bad_batch_costs_a_round_and_no_more():
    model, optimizer, sync = start("quantize", every=4, stream=True)
    train(model, optimizer, sync, range(6))
    if dist.get_rank() == 0:
        model(torch.full((1, 32), torch.nan)).sum().backward()
        optimizer.step()
    sync.step()
    train(model, optimizer, sync, [7])
    assert_same_on_all_ranks(recovered := through_a_file(model.state_dict()))
    train(model, optimizer, sync, range(8, 14))
    sync.synchronize()
    assert all(each.isfinite().all() for each in model.parameters())
    assert not any(map(torch.equal, recovered.values(), model.state_dict().values()))


@on_ranks(2)
def test_a_swap_in_the_middle_of_a_round_loses_no_residual_and_counts_no_round():
    model = zeroed(torch.float32)
    options = {"compress_ratio": 0.1}
    sync = gradhook.LocalSGD(model, walk := Walk(model), "topk", options, every=4, stream=True)
    for step in range(24):
        walk.step()
        sync.step()
        if step == 5:
            sync.reducer.swap("dense", spread_over=2)
    assert sync.reducer.stats()["steps"] == 6
    sync.synchronize()
    for weight in model.parameters():
        torch.testing.assert_close(weight, torch.full_like(weight, 24 * 3 / 8))


@on_ranks(2)
def test_bad_settings_and_states_are_refused_on_all_ranks():
    for settings, message in [
        ({"every": "Auto"}, 'a number of steps from 1, or "auto"'),
        ({"every": 4, "stream": "yes"}, "stream must be True or False"),
        ({"every": "auto", "overlap": 2}, "leave out overlap"),
        ({"every": 4, "stream": dist.get_rank() == 0}, "rank 1 has stream=False"),
        ({"every": ["auto", 4][dist.get_rank()]}, "rank 0 has every=auto"),
    ]:
        with pytest.raises(gradhook.Error, match=re.escape(message)):
            start(**settings)
    model, optimizer, sync = start(every=4, stream=True)
    states = []
    for step in range(2):
        inner_step(model, optimizer, step)
        sync.step()
        states.append(sync.state_dict())
    with pytest.raises(gradhook.MismatchError, match="different fragments"):
        sync.load_state_dict(states[dist.get_rank()])
    for settings, message in [({}, "don't stream"), ({"stream": True, "overlap": 2}, "in 2 parts")]:
        with pytest.raises(gradhook.CheckpointError, match=f"in 4 parts, and these .*{message}"):
            start(every=4, **settings)[2].load_state_dict(states[0])
    sync.synchronize()
    assert gathered(sync.stats()["steps"]) == [2, 2]


class Centre(torch.nn.Module):
    """Each pass puts another tensor in its buffer's place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(32))

    def forward(self, inputs):
        self.mean = self.mean.lerp(inputs.mean(0), 0.1)
        return inputs - self.mean


@on_ranks(2)
def test_bad_batches_count_by_the_round_and_spare_no_buffer():
    model, optimizer, sync = start(
        model=torch.nn.Sequential(Centre(), network()), every=10, stream=True
    )

    def take_steps(count, value):
        for _ in range(count):
            optimizer.zero_grad()
            model(torch.full((2, 32), value if dist.get_rank() else 1.0)).sum().backward()
            optimizer.step()
            sync.step()

    take_steps(17, torch.nan)
    take_steps(40, 2.0)
    assert all(each.isfinite().all() for each in model.state_dict().values())
    with pytest.raises(gradhook.UsageError, match=r"in 5 of the last \d+ rounds"):
        take_steps(40, torch.nan)


@on_ranks(2)
def test_a_partial_write_on_one_rank_loses_no_progress():
    for at in (8, 11, 14):
        model = torch.nn.Linear(64, 64, bias=False)
        torch.nn.init.ones_(model.weight)
        sync = gradhook.LocalSGD(model, walk := Walk(model), "dense", every=8, stream=True)
        for step in range(16):
            walk.step()
            sync.step()
            if step == at and dist.get_rank() == 0:
                model.weight.data[:2] += 100
        sync.synchronize()
        assert model.weight[:2].eq(57).all() and model.weight[2:].eq(7).all(), at


@on_ranks(2)
def test_what_outer_momentum_would_spoil_is_refused_before_it_does():
    model, optimizer, sync = start("topk", every=4, stream=True, **NESTEROV)
    before = sync.state_dict()["shared"]
    with pytest.raises(gradhook.ConfigError, match="has not been applied"):
        train(model, optimizer, sync, range(9))
    assert_identical(sync.state_dict()["shared"], before)

    model = torch.nn.ParameterList([torch.nn.Parameter(each) for each in [torch.zeros(4, 4)] * 2])
    with pytest.raises(gradhook.UsageError, match="`0` and `1` share their memory"):
        start(model=model, every=4, stream=True, **NESTEROV)


@on_ranks(2)
def test_weights_may_start_at_any_byte_as_those_mapped_from_a_file_do():
    for settings in ({}, {"stream": True}):
        model = torch.nn.Linear(4096, 2048, bias=False)
        mapped = torch.frombuffer(bytearray(1 + model.weight.nbytes), dtype=torch.float32, offset=1)
        model.weight.data = mapped.view_as(model.weight)
        sync = gradhook.LocalSGD(model, walk := Walk(model), "dense", every=2, **settings)
        for _ in range(2):
            walk.step()
            sync.step()
        sync.synchronize()
        assert mapped.eq(0.75).all()
