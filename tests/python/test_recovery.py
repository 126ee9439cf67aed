"""Steps that the trainer doesn't apply, and residuals that change hands, under DDP."""

import emulated_gpu
import gradhook
import pytest
import torch
import torch.distributed as dist
from models import AT_ONCE, POWERSGD, backward, batch, ddp_mlp, exact_mean, mean_residuals, total
from ranks import assert_same_on_all_ranks, on_ranks


def register(device, standin, *arguments):
    if device == "cpu":
        return gradhook.register(*arguments)
    emulated_gpu.install(standin, dist.get_rank())
    return emulated_gpu.register(*arguments)


def norm(gradients):
    return torch.cat([each.flatten() for each in gradients.values()]).norm().item()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", ["topk", "powersgd"])
@on_ranks(2)
def test_a_spike_leaves_no_trace_if_it_overflows_or_is_discarded(standin, device, name):
    model = ddp_mlp()
    hook = register(device, standin, model, name, AT_ONCE[name])
    usual = [norm(backward(model, step)) for step in range(10)][-1]
    factor = 1e5 if dist.get_rank() == 1 else 1.0

    assert norm(backward(model, 10, factor)) > 100 * usual
    hook.discard_step()
    assert norm(backward(model, 11)) < 2 * usual

    overflow = model.module[4].bias.register_hook(lambda gradient: gradient / 0)
    assert not norm(backward(model, 12, factor)) < float("inf")
    overflow.remove()
    assert norm(backward(model, 13)) < 2 * usual


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@on_ranks(2)
def test_a_swap_levels_the_residuals_and_can_spread_them(standin, device):
    model = ddp_mlp()
    hook = register(device, standin, model, "powersgd", POWERSGD)
    for step in range(4):
        backward(model, step)
    owed = mean_residuals(hook)
    hook.swap("dense", spread_over=3)
    assert_same_on_all_ranks(hook.state_dict()["0.weight/<payout>"])
    for steps in [[4], [5], [6], [7, 8]]:
        paid = total(backward(model, step) for step in steps)["0.weight"]
        paid -= total(exact_mean(step) for step in steps)["0.weight"]
        share = owed["0.weight"].double() / 3 * (steps[0] < 7)
        torch.testing.assert_close(paid, share, rtol=0, atol=1e-7)


@on_ranks(2)
def test_powersgds_residual_is_levelled_in_a_live_job_on_a_gpu(standin):
    emulated_gpu.install(standin, dist.get_rank())
    reducer = gradhook.Reducer({"w": (16, 16)}, "powersgd", POWERSGD, device="cuda")
    gradient = torch.outer(torch.arange(16.0), torch.ones(16)).flatten()
    own = gradient * (1 + 4 * dist.get_rank())
    # Two steps past the first check.
    for _ in range(213):
        reducer.reduce(flat := emulated_gpu.upload(own))
        torch.testing.assert_close(flat.read(), 3 * gradient, rtol=1e-3, atol=1e-2)
    assert reducer.state_dict()["w/residual"].norm() < 5 * gradient.norm()


@on_ranks(2)
def test_set_options_keeps_the_others_and_is_refused_on_all_ranks_alike():
    reducer = gradhook.Reducer({"w": (32, 32)}, "powersgd", POWERSGD)
    reducer.set_options({"matrix_approximation_rank": 3})
    with pytest.raises(gradhook.UsageError, match="rank 1.*must be a dict"):
        reducer.set_options([{}, "rank=4"][dist.get_rank()])
    with pytest.raises(gradhook.UsageError, match="spread_over"):
        reducer.swap("dense", spread_over=-1)
    reducer.reduce(flat := batch(0, 1024))
    assert torch.linalg.matrix_rank(flat.view(32, 32)) == 3
