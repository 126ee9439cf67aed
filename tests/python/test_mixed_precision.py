import gradhook
import pytest
import torch
import torch.distributed as dist
from models import AT_ONCE, backward, batch, ddp_mlp
from ranks import assert_same_on_all_ranks, on_ranks


def train(name, overflows_at=None, **scaling):
    model = ddp_mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    scaler = torch.amp.GradScaler("cpu", **scaling)
    gradhook.register(model, name, AT_ONCE[name], optimizer=optimizer, scaler=scaler)
    weights = []
    for step in range(6):
        optimizer.zero_grad()
        overflows = step == overflows_at and dist.get_rank() == 1
        loss = model(batch(step)).square().mean() * (1e38 if overflows else 1.0)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        weights.append(torch.nn.utils.parameters_to_vector(model.parameters()).detach())
    return weights, scaler.get_scale()


@pytest.mark.parametrize("name", AT_ONCE)
@on_ranks(2)
def test_an_overflow_on_one_rank_skips_that_step_on_all(name):
    weights, scale = train(name, overflows_at=2, init_scale=4096.0)
    assert scale == 2048
    assert torch.equal(weights[2], weights[1])
    assert weights[5].isfinite().all() and not torch.equal(weights[3], weights[2])
    assert_same_on_all_ranks(weights)


@pytest.mark.parametrize("name", AT_ONCE)
@on_ranks(2)
def test_results_do_not_depend_on_the_loss_scale(name):
    steady, _ = train(name, init_scale=1024.0)
    growing, scale = train(name, init_scale=256.0, growth_interval=1)
    assert scale == 16384
    # `fp16` sends scaled values, so the scale decides which of them are subnormal.
    tolerance = 2**-24 / 256 if name == "fp16" else 0
    torch.testing.assert_close(growing, steady, rtol=2**-22 * bool(tolerance), atol=tolerance)


@on_ranks(2)
def test_fp16_keeps_small_gradients_by_the_loss_scale():
    model, plain, scaler = ddp_mlp(), ddp_mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    gradhook.register(model, "fp16", scaler=scaler)
    factor = 2.0**-24 * scaler.get_scale()
    actual, expected = backward(model, 0, factor), backward(plain, 0, factor)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-3 * expected["4.bias"].abs().max())
