import gradhook
import pytest
import torch
import torch.distributed as dist
from models import AT_ONCE, backward, batch, ddp_mlp, mlp
from ranks import assert_same_on_all_ranks, on_ranks, warnings

SHAPES = {"w": (32, 32)}


def weights():
    return mlp().parameters()


@pytest.mark.parametrize(
    "optimizer",
    [
        torch.optim.SGD(weights(), lr=0.1, momentum=0.9),
        torch.optim.AdamW(weights()),
        torch.optim.RMSprop(weights(), momentum=0.5),
    ],
)
def test_an_optimizer_with_momentum_is_refused_by_name(optimizer):
    with pytest.raises(gradhook.ConfigError, match=f"{type(optimizer).__name__}.*gradhook.DGCSGD"):
        gradhook.Reducer(SHAPES, "dgc", optimizer=optimizer)
    gradhook.Reducer(SHAPES, "dgc", {"momentum": 0}, optimizer=optimizer)


def test_without_an_optimizer_it_warns_once(caplog):
    reducer = gradhook.Reducer(SHAPES, "dgc")
    reducer.reduce(torch.ones(1024))
    reducer.swap("dgc")
    assert caplog.text.count("Pass optimizer=") == 1


@on_ranks(2)
def test_an_optimizer_that_was_not_given_is_refused_before_it_steps():
    model, other = ddp_mlp(), torch.optim.AdamW(weights())
    gradhook.register(model, "dgc")
    backward(model, 0)
    other.step()
    with pytest.raises(gradhook.ConfigError, match="AdamW would apply it again"):
        torch.optim.AdamW(model.parameters()).step()
    torch.testing.assert_close(model.module.state_dict(), mlp().state_dict(), rtol=0, atol=0)


@on_ranks(2)
def test_one_ranks_optimizer_is_refused_on_all():
    model = ddp_mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9 * dist.get_rank())
    with pytest.raises(gradhook.ConfigError, match="rank 1.*momentum=0.9") as raised:
        gradhook.register(model, "dgc", optimizer=optimizer)
    assert_same_on_all_ranks(str(raised.value))
    optimizer.param_groups[0]["momentum"] = 0
    gradhook.register(model, "dgc", optimizer=optimizer)
    assert_same_on_all_ranks(backward(model, 0))


@on_ranks(2)
def test_the_check_applies_again_on_swap_load_and_step(tmp_path):
    model = ddp_mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    hook = gradhook.register(model, "dense", optimizer=optimizer)
    with pytest.raises(gradhook.ConfigError, match="momentum=0.9"):
        hook.swap("dgc")
    backward(model, 0)
    assert hook.stats()["sent_bytes"] == hook.stats()["dense_bytes"]

    optimizer.param_groups[0]["momentum"] = 0
    hook.swap("dgc", AT_ONCE["dgc"])
    hook.save(tmp_path)
    optimizer.param_groups[0]["momentum"] = 0.8
    for call in [
        lambda: hook.load(tmp_path),
        lambda: hook.load_state_dict(hook.state_dict()),
        lambda: backward(model, 1),
    ]:
        with pytest.raises(gradhook.ConfigError, match="momentum=0.8"):
            call()


@pytest.mark.parametrize("momentum, nesterov", [(0.9, False), (0.9, True), (0.0, False)])
@on_ranks(2)
def test_dgcsgd_with_dgc_takes_the_steps_of_sgd(momentum, nesterov):
    both = {"momentum": momentum, "nesterov": nesterov}
    model, plain = ddp_mlp(), ddp_mlp()
    ours = gradhook.DGCSGD(model.parameters(), lr=0.1, weight_decay=0.1, **both)
    theirs = torch.optim.SGD(plain.parameters(), lr=0.1, weight_decay=0.1, **both)
    gradhook.register(model, "dgc", {"compress_ratio": 1, **both}, optimizer=ours)
    for step in range(8):
        for network, optimizer in [(model, ours), (plain, theirs)]:
            backward(network, step)
            optimizer.step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("as_views", [False, True])
@on_ranks(2)
def test_accumulating_without_no_sync_is_refused_before_the_weights_change(as_views):
    model = ddp_mlp(gradient_as_bucket_view=as_views)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    gradhook.register(model, "dgc")
    for step in range(6):
        if step % 3 == 2:
            for parameter in model.parameters():
                parameter.grad.data.zero_()
        else:
            model.zero_grad(set_to_none=step % 3 == 0)
        with model.no_sync():
            model(batch(step)).sum().backward()
        model(batch(step)).sum().backward()
        optimizer.step()
    model.zero_grad()
    for step in range(2):
        model(batch(step)).sum().backward()
    with pytest.raises(gradhook.UsageError, match="no_sync"):
        optimizer.step()


@on_ranks(2)
def test_excluded_parameters_need_the_optimizers_momentum():
    logged = warnings()
    for momentum in [0.9, 0]:
        model = ddp_mlp()
        seen, excluded = model.module[:4].parameters(), model.module[4].parameters()
        optimizer = torch.optim.SGD([{"params": seen}, {"params": excluded, "momentum": momentum}])
        gradhook.register(model, "dgc", optimizer=optimizer, exclude=["4.*"])
        assert ("get no momentum" in logged()) == (momentum == 0)


def test_dgcsgd_with_a_hook_that_has_no_momentum_gets_a_warning(caplog):
    gradhook.Reducer(SHAPES, "powersgd", optimizer=gradhook.DGCSGD(weights(), lr=0.1))
    assert "neither this hook nor DGCSGD" in caplog.text


@pytest.mark.parametrize(
    "hook, lr, momentum, warnings_given",
    [("topk", 0.7, 0.9, 1), ("topk", 0.7, 0, 0), ("topk", 0.1, 0.9, 0), ("bf16", 0.7, 0.9, 0)],
)
@pytest.mark.parametrize("async_op", [False, True])
def test_a_residual_under_an_outer_optimizers_momentum_gets_one_warning(
    hook, lr, momentum, warnings_given, async_op, caplog
):
    reducer = gradhook.Reducer(SHAPES, hook, optimizer=torch.optim.SGD(weights(), lr, momentum))
    for _ in range(2):
        if handle := reducer.reduce(torch.ones(1024), async_op):
            handle.wait()
        assert caplog.text.count("outer momentum can make training diverge") == warnings_given
