"""A script that restores its optimizer, and not its hook, is told so."""

import gradhook
import torch
from models import backward, ddp_mlp
from ranks import on_ranks, warnings

NOTICE = "the optimizer has already taken steps"


@on_ranks(2)
def test_a_hook_that_starts_in_mid_run_says_so_once():
    def notices(hook, make, steps_before=3, is_passed=False, is_restored=False):
        logged, model = warnings(), ddp_mlp()
        optimizer = make(model.parameters(), lr=0.1)

        def train(steps):
            for step in range(steps):
                backward(model, step)
                optimizer.step()

        train(steps_before)
        registered = gradhook.register(model, hook, optimizer=optimizer if is_passed else None)
        if is_restored:
            earlier = gradhook.register(other := ddp_mlp(), hook)
            backward(other, 0)
            registered.load_state_dict(earlier.state_dict())
        train(4)
        return logged().count(NOTICE)

    def with_momentum(parameters, lr):
        return torch.optim.SGD(parameters, lr, momentum=0.5)

    assert notices("topk", torch.optim.AdamW) == 1
    assert notices("powersgd", with_momentum, is_passed=True) == 1
    assert notices("topk", torch.optim.AdamW, is_restored=True) == 0
    assert notices("fp16", torch.optim.AdamW) == 0
    # It has state before its first step, and another model's optimizer is no concern of this hook.
    other = torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))])
    other.param_groups[0]["params"][0].grad = torch.ones(1)
    other.step(), other.step()
    assert notices("topk", torch.optim.Adagrad, steps_before=0) == 0


def test_a_reducer_says_so_too(caplog):
    weight = torch.nn.Parameter(torch.ones(64, 64))
    optimizer, weight.grad = torch.optim.AdamW([weight]), torch.ones(64, 64)
    for steps, notices in [(0, 0), (3, 1)]:
        for _ in range(steps):
            optimizer.step()
        reducer = gradhook.Reducer({"weight": (64, 64)}, "topk", optimizer=optimizer)
        for _ in range(2):
            reducer.reduce(torch.ones(64 * 64))
        assert caplog.text.count(NOTICE) == notices
