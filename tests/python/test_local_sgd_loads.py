"""`LocalSGD` compresses training, and nothing else that writes to the weights."""

import copy
import itertools

import gradhook
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from local_steps import (
    NESTEROV,
    DiLoCo,
    adamw,
    assert_identical,
    inner_step,
    mean,
    network,
    start,
    train,
)
from models import batch
from ranks import assert_same_on_all_ranks, gathered, on_ranks
from torch import nn


def weights(model):
    return copy.deepcopy(model.state_dict())


def through_data(model, state):
    for name, own in model.state_dict(keep_vars=True).items():
        own.data.copy_(state[name])


def as_new_data(model, state):
    for name, own in model.state_dict(keep_vars=True).items():
        own.data = state[name].clone()


@torch.no_grad()
def without_grad(model, state):
    for name, own in model.state_dict(keep_vars=True).items():
        own.copy_(state[name])


def assigned(model, state):
    model.load_state_dict(copy.deepcopy(state), assign=True)


LOADS = [nn.Module.load_state_dict, through_data, as_new_data, without_grad, assigned]


def rounds(model):
    return start("quantize", model=model, every=3, overlap=2, **NESTEROV)


@on_ranks(2)
def test_weights_stay_as_they_were_loaded_at_any_step_and_in_any_way():
    trained = start(model=network(5, has_norm=True), every=2)
    train(*trained, range(2))
    wanted = weights(trained[0])
    model, _, sync = rounds(network(has_norm=True))
    loaders = itertools.cycle([(0, 1), (1,), (0, 1), (0,)])
    for load, steps, is_before_step in itertools.product(LOADS, range(7), [False, True]):
        # It comes in the same round, and the later load counts.
        if steps:
            through_data(model, network(10 + steps, has_norm=True).state_dict())
        else:
            sync.synchronize()
        optimizer = adamw(model)
        train(model, optimizer, sync, range(steps))
        if is_before_step:
            inner_step(model, optimizer, steps)
        if dist.get_rank() in next(loaders):
            load(model, wanted)
        if is_before_step:
            sync.step()
        sync.synchronize()
        assert_identical(model.state_dict(), wanted)
        # Loads in step after step would be a way to train.
        train(model, adamw(model), sync, range(2))


@on_ranks(2)
def test_a_load_in_place_by_dcp(tmp_path):
    wanted = network(5).state_dict()
    dcp.save(wanted, checkpoint_id=tmp_path)
    model, optimizer, sync = rounds(network())
    train(model, optimizer, sync, range(4))
    dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    sync.synchronize()
    assert_identical(model.state_dict(), wanted)


@on_ranks(2)
def test_training_after_a_load_gets_its_exact_mean_and_nothing_from_before():
    for hook, outer in [("topk", {}), ("quantize", NESTEROV), ("sparseloco", {})]:
        model, optimizer, sync = start(hook, every=4, **outer)
        train(model, optimizer, sync, range(9))
        through_data(model, network(5).state_dict())
        train(model, optimizer, sync, range(2))
        inner_step(model, optimizer, 2)
        expected = {name: mean(each) for name, each in model.state_dict().items()}
        sync.step()
        torch.testing.assert_close(dict(model.state_dict()), expected)

        # Neither a residual nor a velocity is left to move them.
        loaded = weights(model)
        for _ in range(8):
            sync.step()
        assert_identical(model.state_dict(), loaded)


@on_ranks(2)
def test_a_rollback_of_any_size_is_a_load():
    for back, has_spike in itertools.product([1, 2, 3, 6], [False, True]):
        model, optimizer, sync = rounds(network())
        history = []
        for step in range(10):
            history.append(gathered(weights(model))[0])
            optimizer.param_groups[0]["lr"] = 10 if has_spike and step == 9 else 0.01
            train(model, optimizer, sync, [step])
        through_data(model, history[-back])
        sync.synchronize()
        assert_identical(model.state_dict(), history[-back])


@on_ranks(2)
def test_a_load_of_one_row_column_or_element_or_of_a_frozen_layer_is_exact():
    model = network()
    model[4].requires_grad_(False)
    _, optimizer, sync = rounds(model)
    for steps, place in [(4, (7, slice(None))), (2, (slice(None), 30)), (0, (3, 4))]:
        train(model, optimizer, sync, range(steps))
        model[2].weight.data[place] = 0.75
        sync.synchronize()
        assert (model[2].weight[place] == 0.75).all()
        assert_same_on_all_ranks(model.state_dict())

    train(model, optimizer, sync, range(2))
    if dist.get_rank() == 1:
        through_data(model[4], network(5)[4].state_dict())
    train(model, optimizer, sync, range(3))
    assert_identical(model[4].state_dict(), network(5)[4].state_dict())


@on_ranks(2)
def test_a_swap_and_its_reversal_leave_the_run_alone():
    unbroken = rounds(network(has_norm=True))
    train(*unbroken, range(10))
    for load, swappers in [(LOADS[0], (0,)), (through_data, (0, 1)), (as_new_data, (1,))]:
        model, optimizer, sync = rounds(network(has_norm=True))
        for step in range(10):
            train(model, optimizer, sync, [step])
            if dist.get_rank() in swappers:
                own = weights(model)
                load(model, network(5, has_norm=True).state_dict())
                sync.state_dict()
                load(model, own)
        assert_identical(model.state_dict(), unbroken[0].state_dict())


@on_ranks(2)
def test_averaged_weights_can_be_swapped_in_around_synchronize():
    model, optimizer, sync = rounds(network())
    average = weights(model)
    for step in range(12):
        train(model, optimizer, sync, [step])
        average = {name: each.lerp(model.state_dict()[name], 0.3) for name, each in average.items()}
        if step % 4 == 3:
            own = weights(model)
            for state in (average, own):
                through_data(model, state)
                sync.synchronize()
                expected = {name: mean(each) for name, each in state.items()}
                torch.testing.assert_close(dict(model.state_dict()), expected)


def clamp(model):
    for own in model.parameters():
        own.data.clamp_(-0.1, 0.1)


@torch.no_grad()
def renormalize(model):
    for layer in model[::2]:
        layer.weight.copy_(nn.functional.normalize(layer.weight))


def limit_norm(model):
    for layer in model[::2]:
        layer.weight.data = layer.weight.data.renorm(2, 0, 0.6)


def decay(model):
    for own in model.parameters():
        own.data.mul_(0.999)


@pytest.mark.parametrize("constrain", [clamp, renormalize, limit_norm, decay])
@on_ranks(2)
def test_a_constraint_after_every_step_is_training(constrain):
    for is_first, every, overlap in itertools.product([True, False], [1, 5], [0, 1]):
        settings = NESTEROV | {"every": every, "overlap": overlap}
        model, plain = network(), network()
        constrain(model), constrain(plain)
        _, optimizer, sync = start(model=model, **settings)
        runs = [(model, optimizer, sync), (plain, adamw(plain), DiLoCo(plain, **settings))]
        for step in range(15):
            for each, each_optimizer, each_sync in runs:
                inner_step(each, each_optimizer, step)
                constrain(each) if is_first else each_sync.step()
                each_sync.step() if is_first else constrain(each)
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)

        # It doesn't hide a load of recent weights.
        recent = gathered(weights(model))[0]
        for step in range(3):
            inner_step(model, optimizer, step)
            constrain(model)
            sync.step()
        through_data(model, recent)
        sync.synchronize()
        assert_identical(model.state_dict(), recent)


@on_ranks(2)
def test_steps_by_hand_or_by_many_optimizers_go_through_the_hook():
    def by_hand(model):
        for own in model.parameters():
            own.data.sub_(0.01 * batch(step, *own.shape).sign())

    def with_one_for_each(model):
        for each, own in zip(optimizers, model.parameters(), strict=True):
            own.grad = batch(step, *own.shape)
            each.step()

    for take_step in (by_hand, with_one_for_each):
        model = network()
        optimizers = [torch.optim.SGD([own], 0.01) for own in model.parameters()]
        sync = gradhook.LocalSGD(model, optimizers, "topk", {"compress_ratio": 0.1}, every=4)
        for step in range(12):  # noqa: B007
            if step == 8:
                before = model[0].weight.clone()
            take_step(model)
            sync.step()
        assert 0 < model[0].weight.ne(before).float().mean() < 0.25
        through_data(model, network(5).state_dict())
        take_step(model)
        expected = mean(model[0].weight)
        sync.step()
        sync.synchronize()
        torch.testing.assert_close(model[0].weight, expected)


@on_ranks(2)
def test_a_load_that_a_bad_batch_destroys_is_not_lost_in_silence():
    for bad_ranks in [(1,), (0, 1)]:
        model, optimizer, sync = start("quantize", every=4)
        model.load_state_dict(wanted := network(5).state_dict())
        if dist.get_rank() in bad_ranks:
            (model(batch(0)).sum() * torch.nan).backward()
        optimizer.step()
        sync.step()
        if len(bad_ranks) == 2:
            with pytest.raises(gradhook.UsageError, match="load finite weights again"):
                sync.synchronize()
            model.load_state_dict(wanted)
        sync.synchronize()
        assert_identical(model.state_dict(), wanted)
        train(model, optimizer, sync, range(4))
        assert not torch.equal(model[0].weight, wanted["0.weight"])


def test_a_compiled_optimizer_step_is_training():
    model, optimizer, sync = start("topk", {"compress_ratio": 0.1}, every=2)
    compiled = torch.compile(lambda: optimizer.step(), backend="eager")
    for step in range(2):
        model(batch(step)).sum().backward()
        compiled()
        sync.step()
    assert 0 < model[0].weight.ne(network()[0].weight).float().mean() < 0.15


class Lookahead(torch.optim.Optimizer):
    """Like timm's, it doesn't call the base's constructor, so PyTorch runs no hooks for its step."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.steps = inner, inner.param_groups, 0
        self.slow = {own: own.detach().clone() for own in self.param_groups[0]["params"]}

    def step(self):
        self.inner.step()
        self.steps += 1
        for own, slow in self.slow.items() if self.steps % 5 == 0 else ():
            own.data.copy_(slow.lerp_(own.data, 0.5))

    def zero_grad(self):
        self.inner.zero_grad()


@pytest.mark.parametrize("schedules_first", [True, False])
def test_what_a_wrapper_writes_in_its_step_is_training(schedules_first):
    model = network()
    optimizer = Lookahead(adamw(model))
    schedules = [torch.optim.lr_scheduler.StepLR(optimizer, 1)] if schedules_first else []
    sync = gradhook.LocalSGD(model, optimizer, "topk", {"compress_ratio": 0.1}, every=6)
    schedules.append(torch.optim.lr_scheduler.StepLR(optimizer, 1))
    train(model, optimizer, sync, range(6))
    assert 0 < model[0].weight.ne(network()[0].weight).float().mean() < 0.15
    assert optimizer.steps == 6 and optimizer._opt_called
