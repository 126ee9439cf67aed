"""A hook's state holds only what the trainer applied: no loss scale, discarded pass or clipped spike."""

import copy
import functools
import json
import math

import emulated_gpu
import gradhook
import layouts
import pytest
import ranks
import torch
import torch.distributed as dist
from models import AT_ONCE, batch, mlp
from ranks import assert_same_on_all_ranks, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP

WITH_RESIDUAL = ["powersgd", "powersgd-quantized", "topk"]


def prepare(layout, name, is_told=True, model=None, lr=0.05, **keywords):
    model = model or mlp()
    if layout == "hsdp":
        fully_shard(model, mesh=mesh()["shard"])
        keywords["replicate_group"] = mesh().get_group("replicate")
    else:
        model = DDP(model, gradient_as_bucket_view=layout == "views")
    if layout == "nodes":
        keywords |= {"between": "nodes", "ranks_per_node": 2}
    optimizer = torch.optim.SGD(model.parameters(), lr)
    register = emulated_gpu.register if layout == "cuda" else gradhook.register
    hook = register(
        model, name, AT_ONCE[name], optimizer=optimizer if is_told else None, **keywords
    )
    return model, optimizer, hook


@functools.cache
def mesh():
    shape = (2, dist.get_world_size() // 2)
    return init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard"))


def weights(model):
    whole = (getattr(each, "full_tensor", each.detach)() for each in model.parameters())
    return torch.cat([each.detach().flatten() for each in whole])


def loss(model, step, passes_through=False):
    return model(batch(step).requires_grad_(passes_through)).square().mean()


def gan(layout, name, discards, passes_through=True, set_to_none=True, steps=5, **keywords):
    """`discards` says where in an iteration the pass that is thrown away comes, if it does."""
    critic, optimizer, hook = prepare(layout, name, **keywords)
    for step in range(steps):
        if discards == "first":
            loss(critic, 100 + step, passes_through).backward()
        optimizer.zero_grad(set_to_none)
        loss(critic, step).backward()
        optimizer.step()
        for _ in range({"last": 1, "twice": 2}.get(discards, 0)):
            loss(critic, 100 + step, passes_through).backward()
        if discards == "late" and step >= 20:
            loss(critic, 100 + step, passes_through).backward()
    return critic, hook


def tensors(hook):
    return {key: value for key, value in hook.state_dict().items() if torch.is_tensor(value)}


def assert_same_run(found, expected):
    torch.testing.assert_close(weights(found[0]), weights(expected[0]), rtol=0, atol=0)
    torch.testing.assert_close(tensors(found[1]), tensors(expected[1]), rtol=0, atol=0)


@on_ranks(2)
def test_a_discarded_pass_leaves_no_trace_under_any_hook():
    for name in AT_ONCE:
        assert_same_run(gan("ddp", name, "last"), gan("ddp", name, None))


@pytest.mark.parametrize("layout", ["views", "nodes", "hsdp", "cuda"])
def test_nor_in_any_layout_or_order(standin, layout):
    ranks.run(4 if layout in ("nodes", "hsdp") else 2, discard_in_every_way, standin, layout)


def discard_in_every_way(standin, layout):
    if layout == "cuda":
        emulated_gpu.install(standin, dist.get_rank())
    clean = gan(layout, "topk", None)
    for keywords in [
        {"discards": "first"},
        {"discards": "first", "is_told": False},
        {"discards": "twice", "set_to_none": False},
        {"discards": "last", "passes_through": False, "is_told": False},
    ]:
        assert_same_run(gan(layout, "topk", **keywords), clean)
    assert_same_run(gan(layout, "topk", "late", steps=23), gan(layout, "topk", None, steps=23))


@on_ranks(4)
def test_nor_with_tensor_or_expert_parallelism():
    def train(name, discards):
        layout = layouts.ALL[name]()
        optimizer = torch.optim.SGD(layout.weights.values(), 0.2, foreach=False)
        layout.register("topk")
        for step in range(4):
            layout.backward(step)
            optimizer.step()
            if discards:
                layout.backward(100 + step)
        return [layouts.local(each).detach() for each in layout.weights.values()]

    for name in ["ddp_tensor", "hsdp_1d_tensor", "experts_1d"]:
        torch.testing.assert_close(train(name, True), train(name, False), rtol=0, atol=0)


@on_ranks(2)
def test_a_checkpoint_or_a_swap_after_the_generators_pass_lacks_it(tmp_path):
    (_, hook), (_, clean) = gan("ddp", "topk", "last"), gan("ddp", "topk", None)
    hook.save(tmp_path)
    resumed = prepare("ddp", "topk")[2]
    resumed.load(tmp_path)
    torch.testing.assert_close(tensors(resumed), tensors(clean), rtol=0, atol=0)
    for each in (hook, clean):
        each.swap("int8")
    torch.testing.assert_close(tensors(hook), tensors(clean), rtol=0, atol=0)


@on_ranks(2)
def test_a_discarded_pass_takes_no_share_of_a_payout():
    def train(discards):
        model, optimizer, hook = prepare("ddp", "topk")
        for step in range(8):
            if step == 4:
                hook.swap("int8")
            optimizer.zero_grad()
            loss(model, step).backward()
            optimizer.step()
            if discards:
                loss(model, 100 + step, True).backward()
        assert "0.weight/<payout>" in hook.state_dict()
        return model, hook

    assert_same_run(train(True), train(False))


@on_ranks(2)
def test_one_optimizer_may_apply_the_pass_that_another_throws_away():
    def train(reaches_critic):
        model = DDP(nn.Sequential(mlp(1), mlp(2)), find_unused_parameters=True)
        generator, critic = (torch.optim.SGD(part.parameters(), 0.05) for part in model.module)
        gradhook.register(model, "topk", optimizer=[generator, critic])
        for step in range(6):
            for part, optimizer in enumerate([generator, critic]):
                model.module[1 - part].requires_grad_(reaches_critic)
                optimizer.zero_grad()
                loss(model, 2 * step + part).backward()
                optimizer.step()
                model.requires_grad_(True)
        return weights(model)

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


@on_ranks(2)
def test_results_that_a_loop_uses_in_its_own_way_stay_in_the_state():
    def by_hand(model, optimizer, step):
        optimizer.zero_grad()
        loss(model, step, True).backward()
        for parameter in model.parameters():
            parameter.data -= 0.05 * parameter.grad

    def by_closure(model, optimizer, step):
        optimizer.step(lambda: optimizer.zero_grad() or loss(model, step, True).backward())

    def by_adding_copies(model, optimizer, step):
        optimizer.zero_grad()
        loss(model, 100 + step, True).backward()
        copies = [parameter.grad.clone() for parameter in model.parameters()]
        optimizer.zero_grad()
        loss(model, step, True).backward()
        for parameter, first in zip(model.parameters(), copies, strict=True):
            parameter.grad += first
        optimizer.step()

    # Until the first step, copies can't be told from results that are thrown away.
    for train, passes in [(by_hand, 6), (by_closure, 6), (by_adding_copies, 11)]:
        model, optimizer, hook = prepare("ddp", "topk")
        for step in range(6):
            train(model, optimizer, step)
        assert hook.stats()["steps"] == passes, train.__name__
        copy.deepcopy(model)


def scaled_run(layout, name, is_passed, **keywords):
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    model, optimizer, _ = prepare(layout, name, scaler=scaler if is_passed else None, **keywords)
    for step in range(10):
        optimizer.zero_grad()
        scaler.scale(loss(model, step) * (math.inf if 4 <= step < 7 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    return weights(model)


@on_ranks(4)
def test_a_scaler_that_is_not_passed_is_found():
    for layout in ["ddp", "nodes", "hsdp"]:
        found = scaled_run(layout, "topk", False, is_told=False)
        torch.testing.assert_close(found, scaled_run(layout, "topk", True), rtol=0, atol=0)


@on_ranks(2)
def test_each_model_gets_its_own_scale_or_none():
    def train(is_scaled):
        jobs = [prepare("ddp", "topk") for _ in range(3)]
        scalers = [
            torch.amp.GradScaler("cpu", growth_factor=factor, growth_interval=1, enabled=is_scaled)
            for factor in (2.0, 4.0)
        ] + [torch.amp.GradScaler("cpu", enabled=False)]
        for step in range(4):
            for (model, optimizer, _), scaler in zip(jobs, scalers, strict=True):
                optimizer.zero_grad()
                scaler.scale(loss(model, step)).backward()
            for (_, optimizer, _), scaler in zip(jobs, scalers, strict=True):
                scaler.step(optimizer)
                scaler.update()
        return [weights(model) for model, _, _ in jobs]

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


@on_ranks(2)
def test_a_scale_that_cannot_be_found_is_refused_unless_it_is_passed():
    def train(is_passed):
        scaler = torch.amp.GradScaler("cpu", growth_interval=1)
        scaler.scale(torch.ones(()))
        model, optimizer, _ = prepare("ddp", "topk", scaler=scaler if is_passed else None)
        for step in range(2):
            optimizer.zero_grad()
            (loss(model, step) * scaler.get_scale()).backward()
            scaler.step(optimizer)
            scaler.update()

    train(True)
    with pytest.raises(gradhook.UsageError, match="pass scaler="):
        train(False)


@on_ranks(2)
def test_a_fallback_in_a_discarded_pass_stands(test_hooks):
    model = DDP(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    options = {"fault": "trap", "rank": 1, "step": 1, "gain": 2}
    hook = gradhook.register(model, test_hooks / "misbehaving.wasm", options, on_failure="dense")
    for step in range(2):
        optimizer.zero_grad()
        loss(model, step).backward()
        optimizer.step()
        loss(model, 100 + step, True).backward()
    # Only the second discarded pass is taken back.
    assert json.loads(hook.state_dict()["gradhook"])["step"] == 3


def reduce_gradients(reducer, model):
    flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    reducer.reduce(flat)
    parts = flat.split([parameter.numel() for parameter in model.parameters()])
    for parameter, part in zip(model.parameters(), parts, strict=True):
        parameter.grad.copy_(part.view_as(parameter))


def reducer_for(model, name):
    shapes = {key: parameter.shape for key, parameter in model.named_parameters()}
    return gradhook.Reducer(shapes, name, AT_ONCE[name])


@pytest.mark.parametrize("unscales_first", [False, True])
def test_a_reducer_knows_whether_gradients_are_still_scaled(unscales_first):
    def train(is_scaled):
        model, scaler = mlp(), torch.amp.GradScaler("cpu", growth_interval=1, enabled=is_scaled)
        optimizer, reducer = torch.optim.SGD(model.parameters(), 0.05), reducer_for(model, "topk")
        for step in range(5):
            optimizer.zero_grad()
            scaler.scale(loss(model, step)).backward()
            if unscales_first:
                scaler.unscale_(optimizer)
            reduce_gradients(reducer, model)
            scaler.step(optimizer)
            scaler.update()
        return weights(model)

    torch.testing.assert_close(train(True), train(False), rtol=0, atol=0)


def clipped_steps(layout, name, clip=nn.utils.clip_grad_norm_, is_scaled=False, resumes=False):
    """The steps whose norm is over 1, with a spike on the last rank in step 12."""
    scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
    if layout == "reducer":
        model = mlp()
        optimizer, hook = torch.optim.SGD(model.parameters(), 0.01), reducer_for(model, name)
    else:
        model, optimizer, hook = prepare(layout, name, is_told=False, lr=0.01)
    clipped = []
    for step in range(24):
        optimizer.zero_grad()
        is_bad = (step, dist.get_rank()) == (12, dist.get_world_size() - 1)
        scaler.scale(loss(model, step) * (1e5 if is_bad else 1)).backward()
        if layout == "reducer":
            reduce_gradients(hook, model)
        scaler.unscale_(optimizer)
        clipped += [step] * bool(nn.utils.get_total_norm([p.grad for p in model.parameters()]) > 1)
        clip(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        if resumes:
            hook.load_state_dict(hook.state_dict())
    assert_same_on_all_ranks(weights(model))
    return clipped


@on_ranks(2)
def test_a_spike_that_is_clipped_stays_clipped_under_any_hook():
    for name in [*WITH_RESIDUAL, "powersgd-batched", "powersgd-adaptive", "signsgd", "int8"]:
        assert clipped_steps("ddp", name) == [12], name


@on_ranks(4)
def test_and_in_any_layout_and_however_it_is_clipped():
    def through_data(parameters, most):
        gradients = [parameter.grad.data for parameter in parameters]
        torch._foreach_mul_(gradients, min(1, most / nn.utils.get_total_norm(gradients).item()))

    def by_value(parameters, most):
        nn.utils.clip_grad_value_(parameters, most / 100)

    for layout in ["nodes", "hsdp", "reducer"]:
        assert clipped_steps(layout, "powersgd") == [12], layout
    for keywords in [
        {"clip": through_data},
        {"clip": by_value},
        {"is_scaled": True},
        {"resumes": True},
    ]:
        assert clipped_steps("ddp", "powersgd-quantized", **keywords) == [12], keywords


@on_ranks(2)
def test_steady_clipping_costs_no_state():
    def train(divisor):
        model, optimizer, hook = prepare("ddp", "topk", lr=0.05 * divisor)
        for step in range(8):
            optimizer.zero_grad()
            loss(model, step).backward()
            torch._foreach_div_([parameter.grad for parameter in model.parameters()], divisor)
            optimizer.step()
        return model, hook

    assert_same_run(train(16), train(1))


@on_ranks(2)
def test_a_spike_that_is_only_zeroed_needs_no_call():
    model, optimizer, _ = prepare("ddp", "topk", is_told=False)
    for step in range(16):
        optimizer.zero_grad()
        (loss(model, step) * (1e5 if step == 10 else 1)).backward()
        if step != 10:
            assert nn.utils.get_total_norm([each.grad for each in model.parameters()]) < 1
            optimizer.step()


def test_a_loop_with_no_optimizer_can_tell_of_its_clipping():
    reducer = gradhook.Reducer({"w": (32, 32)}, "topk")
    for step in range(12):
        reducer.reduce(flat := batch(step, 1024) * (1e3 if step == 8 else 0.01))
        assert (flat.norm() > 1) == (step == 8)
        reducer.note_clipping((1 / flat.norm()).clamp(max=1))
    for bad in [2, -1, math.nan, "none", None]:
        with pytest.raises(gradhook.UsageError, match="from 0 to 1"):
            reducer.note_clipping(bad)


def take_steps(model, optimizer, steps, set_to_none=True, passes=1):
    for step in range(steps):
        optimizer.zero_grad(set_to_none)
        for _ in range(passes):
            (model(batch(step)) - 1).square().mean().backward()
        optimizer.step()


@on_ranks(2)
def test_layers_may_be_frozen_in_mid_run_and_keep_their_gradients():
    model = DDP(nn.Sequential(mlp(1), mlp(2)), find_unused_parameters=True)
    optimizer, hook = torch.optim.SGD(model.parameters(), 0.05), gradhook.register(model, "topk")
    take_steps(model, optimizer, 2, set_to_none=False)
    model.module[0].requires_grad_(False)
    take_steps(model, optimizer, 6, set_to_none=False)
    assert hook.stats()["steps"] == 8


@on_ranks(2)
def test_a_result_of_zeros_is_not_taken_for_one_that_was_zeroed():
    model = nn.Sequential(mlp(1), mlp(2))
    nn.init.zeros_(list(model.parameters())[-2])
    model, optimizer, hook = prepare("views", "topk", model=model)
    take_steps(model, optimizer, 3, passes=4)
    assert hook.stats()["steps"] == 12


@on_ranks(2)
def test_an_optimizer_that_is_done_with_does_not_rule_out_a_hooks_momentum():
    model, plain, hook = prepare("ddp", "topk", is_told=False)
    adam = torch.optim.Adam(model.parameters())
    take_steps(model, adam, 2)
    hook.swap("dgc")
    take_steps(model, plain, 2)
    with pytest.raises(gradhook.ConfigError, match="Adam would apply it again"):
        take_steps(model, adam, 1)


@on_ranks(2)
def test_a_step_that_takes_the_model_gets_the_model():
    class TakesModel(torch.optim.SGD):
        def step(self, given):
            assert given is model

    model, _, _ = prepare("ddp", "topk", is_told=False)
    TakesModel(model.parameters(), 0.05).step(model)


@on_ranks(2)
def test_gradients_that_no_optimizer_uses_need_no_zeroing_under_a_hooks_momentum():
    model, _, _ = prepare("ddp", "dgc", is_told=False, model=nn.Sequential(mlp(1), mlp(2)))
    optimizer = torch.optim.SGD(model.module[1].parameters(), 0.05)
    take_steps(model, optimizer, 4)
    with pytest.raises(gradhook.UsageError, match="no_sync"):
        take_steps(model, optimizer, 1, passes=2)


@on_ranks(2)
def test_a_rank_may_join_at_once_after_a_discarded_pass():
    model, optimizer, hook = prepare("ddp", "topk")
    take_steps(model, optimizer, 1)
    loss(model, 100, True).backward()
    with model.join():
        take_steps(model, optimizer, 2 * dist.get_rank())
    take_steps(model, optimizer, 2)
    assert hook.stats()["steps"] == 6
    assert_same_on_all_ranks(weights(model))


@on_ranks(2)
def test_one_rank_may_swap_weights_out_and_in_after_a_discarded_pass():
    model, optimizer, hook = prepare("ddp", "topk")
    average = copy.deepcopy(model.state_dict())
    for step in range(4):
        take_steps(model, optimizer, 1)
        loss(model, 100 + step, True).backward()
        if dist.get_rank() == 0:
            for state in [average, copy.deepcopy(model.state_dict())]:
                model.load_state_dict(state)
    take_steps(model, optimizer, 1)
    assert hook.stats()["steps"] == 5
