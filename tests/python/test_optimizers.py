"""What gradhook learns from the optimizer: its learning rate, and whether it has used a result."""

import json

import gradhook
import torch
from models import backward, batch, ddp_mlp, mlp
from ranks import on_ranks, warnings

DROPPED = "zeroed with no optimizer step"


def lr_of(hook):
    return float(json.loads(hook.state_dict()["gradhook"])["values"]["lr"])


@on_ranks(1)
def test_the_hook_gets_its_own_models_rate_until_the_user_sets_one():
    model = ddp_mlp()
    other, own = (torch.optim.SGD(each.parameters(), lr=9) for each in (mlp(), model))
    hook = gradhook.register(model, "topk", optimizer=[other, own])
    for rate in [0.5, torch.tensor(0.25)]:
        own.param_groups[0]["lr"] = rate
        backward(model, 0)
        assert lr_of(hook) == rate
    hook.set_value("lr", 2)
    backward(model, 0)
    assert lr_of(hook) == 2


@on_ranks(2)
def test_passing_the_rate_does_not_hold_up_async_steps():
    optimizer = torch.optim.SGD(mlp().parameters())
    reducer = gradhook.Reducer({"w": (4,)}, "dense", optimizer=optimizer)
    for turn in range(2):
        if turn == torch.distributed.get_rank():
            for rate in [0.5, 0.25]:
                optimizer.param_groups[0]["lr"] = rate
                reducer.reduce(torch.ones(4), async_op=True)
        torch.distributed.barrier()
    assert lr_of(reducer) == 0.25


def test_a_rate_on_another_device_is_not_read(repository, caplog):
    optimizer = torch.optim.SGD(mlp().parameters())
    optimizer.param_groups[0]["lr"] = torch.empty((), device="meta")
    for hook, count in [("dense", 0), (repository / "tests/frozen/1.0.0.wasm", 1)]:
        reducer = gradhook.Reducer({"w": (4,)}, hook, optimizer=optimizer)
        for _ in range(3):
            reducer.reduce(torch.ones(4))
        assert caplog.text.count("learning rate") == count


def gan_warnings(name, is_told=True, is_cured=False, set_to_none=True, **ddp):
    critic, logged = ddp_mlp(**ddp), warnings()
    generator = torch.optim.SGD(mlp().parameters())
    optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
    gradhook.register(critic, name, optimizer=[generator, optimizer] if is_told else None)
    for step in range(5):
        (critic.module if is_cured else critic)(batch(step)).mean().backward()
        generator.step()
        optimizer.zero_grad(set_to_none)
        critic(batch(step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none)
    return logged().count(DROPPED)


@on_ranks(2)
def test_a_gans_discarded_result_gets_one_warning():
    assert gan_warnings("topk") == 1
    assert gan_warnings("topk", is_told=False) == 1
    assert gan_warnings("topk", set_to_none=False, gradient_as_bucket_view=True) == 1
    assert gan_warnings("topk", is_cured=True) == 0
    assert gan_warnings("dense") == 0


@on_ranks(2)
def test_steps_that_a_scaler_skips_get_no_warning():
    logged = warnings()
    for is_told in [True, False]:
        model, scaler = ddp_mlp(), torch.amp.GradScaler("cpu", init_scale=4.0)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        gradhook.register(model, "topk", optimizer=optimizer, scaler=scaler if is_told else None)
        for step in range(12):
            factor = torch.inf if step in (0, 1, 4, 7, 8) else 1
            overflow = model.module[0].bias.register_hook(lambda grad, by=factor: grad * by)
            optimizer.zero_grad()
            scaler.scale(model(batch(step)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            overflow.remove()
    assert DROPPED not in logged()


@on_ranks(1)
def test_other_ways_to_use_a_result_get_no_warning():
    model, logged = ddp_mlp(), warnings()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
    gradhook.register(model, "topk", optimizer=optimizer)

    def closure():
        backward(model, 0)
        return 1.0

    optimizer.step(closure)
    for step in range(3):
        backward(model, step)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.01 * parameter.grad
    for step in range(3):
        model(batch(step)).mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    assert DROPPED not in logged()
