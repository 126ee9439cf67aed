"""PyTorch's `powerSGD_hook` as an oracle, and the cases in which it goes wrong."""

import io

import gradhook
import pytest
import torch
import torch.distributed as dist
from models import POWERSGD, backward, batch, ddp_mlp, exact_mean, relative_error, unheld
from ranks import assert_same_on_all_ranks, on_ranks
from scenarios import SCENARIOS
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as pytorch


@pytest.mark.parametrize("rank", [1, 2, 4])
@on_ranks(2)
def test_gradients_match_from_the_same_q(rank):
    ours, theirs = ddp_mlp(bucket_cap_mb=25), ddp_mlp(bucket_cap_mb=25)
    options = {"matrix_approximation_rank": rank, "start_powerSGD_iter": 2}
    hook = gradhook.register(ours, "powersgd", options)
    names = {id(parameter): name for name, parameter in theirs.module.named_parameters()}

    def from_our_q(state, bucket):
        if state.iter == 2:
            qs = [first[f"{names[id(p)]}/q"].flatten() for p in bucket.parameters() if p.dim() > 1]
            state.q_memory_dict[0] = torch.cat(qs)
            state.p_memory_dict[0] = torch.empty_like(state.q_memory_dict[0])
        return pytorch.powerSGD_hook(state, bucket)

    theirs.register_comm_hook(pytorch.PowerSGDState(None, **options), from_our_q)
    for step in range(2 + 5):
        actual = backward(ours, step)
        if step == 0:
            first = hook.state_dict()
        for name, expected in backward(theirs, step).items():
            assert relative_error(actual[name], expected) < 1e-4, (step, name)
    assert torch.linalg.matrix_rank(actual["0.weight"]) == rank


def compressing(layers=3, **keywords):
    model = ddp_mlp(layers, **keywords)
    return model, gradhook.register(model, "powersgd", POWERSGD)


def assert_has_full_rank(gradients):
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert torch.linalg.matrix_rank(gradients["0.weight"]) == 2


@on_ranks(2)
def test_six_buckets_on_gloo_do_not_hang(tmp_path):
    model = ddp_mlp(6)
    hook = gradhook.register(model, unheld("powersgd", tmp_path), POWERSGD)
    for step in range(20):
        before = hook.stats()["messages"]
        assert_same_on_all_ranks(backward(model, step))
    assert hook.stats()["messages"] - before >= 12


@on_ranks(2)
def test_an_infinity_spoils_one_step_only():
    model, _ = compressing()
    backward(model, 0)
    spoiled = backward(model, 1, float("inf") if dist.get_rank() == 1 else 1.0)
    assert not any(gradient.isfinite().any() for gradient in spoiled.values())
    assert_has_full_rank(backward(model, 2))


@on_ranks(2)
def test_a_first_gradient_of_zeros_leaves_no_nan():
    model, _ = compressing()
    assert not any(gradient.any() for gradient in backward(model, 0, 0.0).values())
    assert_has_full_rank(backward(model, 1))


@on_ranks(2)
def test_state_loads_into_a_new_ddp_with_its_residual_in_place():
    model, hook = compressing()
    for step in range(3):
        backward(model, step)
    file = io.BytesIO()
    torch.save(hook.state_dict(), file)
    file.seek(0)
    resumed, new_hook = compressing()
    new_hook.load_state_dict(torch.load(file, weights_only=True))
    for step in range(3, 6):
        torch.testing.assert_close(backward(resumed, step), backward(model, step))


@on_ranks(2)
def test_sparse_and_float64_gradients_get_their_exact_mean():
    run = SCENARIOS["sparse_and_float64"]
    actual = run(lambda model: gradhook.register(model, "powersgd", POWERSGD))
    for ours, exact in zip(actual, run(lambda model: None), strict=True):
        for name in ["table.weight", "precise.weight"]:
            assert torch.equal(ours[name], exact[name])


@on_ranks(2)
def test_a_scalar_parameter_is_averaged():
    module = torch.nn.PReLU()
    module.weight = torch.nn.Parameter(torch.tensor(0.5))
    model = torch.nn.parallel.DistributedDataParallel(module)
    gradhook.register(model, "powersgd", POWERSGD)
    model(batch(0) * 0 - dist.get_rank()).mean().backward()
    assert module.weight.grad == -0.5


@on_ranks(2)
def test_steps_before_the_start_are_exact():
    model = ddp_mlp()
    gradhook.register(model, "powersgd", {"start_powerSGD_iter": 1})
    torch.testing.assert_close(backward(model, 0), exact_mean(0))
    assert torch.linalg.matrix_rank(backward(model, 1)["0.weight"]) == 1
