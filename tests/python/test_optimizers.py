"""What gradhook learns from the optimizer: its learning rate."""

import json

import gradhook
import torch
from models import backward, ddp_mlp, mlp
from ranks import on_ranks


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
