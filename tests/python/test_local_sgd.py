import copy
import io

import gradhook
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from local_steps import NESTEROV, DiLoCo, adamw, inner_step, mean, network, train
from models import POWERSGD, batch
from ranks import assert_same_on_all_ranks, gathered, on_ranks, warnings
from torch import nn


def start(hook="dense", options=None, model=None, **settings):
    model = network() if model is None else model
    optimizer = adamw(model)
    return model, optimizer, gradhook.LocalSGD(model, optimizer, hook, options, **settings)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@on_ranks(3)
def test_dense_rounds_are_diloco_written_by_hand():
    for settings in [{}, NESTEROV, NESTEROV | {"overlap": 2}, {"lr": 0.5, "overlap": 3}]:
        model, optimizer, sync = start(every=3, **settings)
        plain = network()
        plain_optimizer, by_hand = adamw(plain), DiLoCo(plain, every=3, **settings)
        for step in range(13):
            train(model, optimizer, sync, [step])
            train(plain, plain_optimizer, by_hand, [step])
            torch.testing.assert_close(model.state_dict(), plain.state_dict())
        sync.synchronize()
        assert_same_on_all_ranks(model.state_dict())
        assert sync.stats()["steps"] == 5


@on_ranks(2)
def test_the_change_goes_through_the_hook():
    model, optimizer, sync = start("topk", {"compress_ratio": 0.1}, every=2)
    plain = network()
    reducers = {
        own.shape: gradhook.Reducer({"w": own.shape}, "topk", {"compress_ratio": 0.1})
        for own in plain.parameters()
    }

    def through_topk(change, group):
        reducers[change.shape].reduce(change)
        return change

    train(model, optimizer, sync, range(8))
    train(plain, adamw(plain), DiLoCo(plain, every=2, average=through_topk), range(8))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert sync.stats()["sent_bytes"] < sync.stats()["dense_bytes"] / 4


@on_ranks(2)
def test_all_ranks_start_from_the_first_ones_tensors_and_frozen_ones_are_not_sent():
    def build(seed):
        model = network(seed, has_norm=True)
        model[0].requires_grad_(False)
        model.register_buffer("order", torch.randperm(9))
        model.register_buffer("strided", torch.randn(3, 4).T, persistent=False)
        return model

    model, optimizer, sync = start(model=build(dist.get_rank()), every=1)
    assert_identical(model.state_dict(), build(0).state_dict())
    assert_identical(model.strided, build(0).strided)
    train(model, optimizer, sync, [0])
    trainable = sum(own.numel() for own in model.parameters() if own.requires_grad)
    assert sync.stats()["dense_bytes"] == 4 * (trainable + 2 * 33)


@on_ranks(3)
def test_buffers_get_their_exact_mean_whatever_the_hook_and_the_outer_step():
    masks = torch.tensor([0.1, -torch.inf, torch.finfo().min])
    for overlap in [0, 1]:
        model = network(has_norm=True)
        model.register_buffer("masks", masks.clone())
        _, optimizer, sync = start("signsgd", model=model, every=2, overlap=overlap, **NESTEROV)
        train(model, optimizer, sync, range(3))
        inner_step(model, optimizer, 3)
        # A module may replace its buffer.
        model[1].running_var = model[1].running_var + dist.get_rank()
        expected = mean(model[1].running_var)
        sync.step()
        sync.synchronize()
        torch.testing.assert_close(model[1].running_var, expected)
        assert_identical(model.masks, masks)
        assert model[1].num_batches_tracked == 4


@on_ranks(2)
def test_buffers_keep_their_progress_under_overlap():
    for overlap in [2, 3]:
        model = network()
        for name in ["count", "variance", "spiking"]:
            model.register_buffer(name, torch.ones(1))
        _, _, sync = start(model=model, every=3, overlap=overlap)
        for step in range(61):
            model.count += 1 + 2 * dist.get_rank()
            model.variance.fill_(5 + dist.get_rank())
            model.spiking.fill_(100 if step % 3 == 2 and dist.get_rank() else 1)
            sync.step()
            assert model.spiking > 0 and 4.9 < model.variance < 6.1
        # Alone, the ranks would be 122 apart.
        assert (model.count - 123).abs() < 15
        sync.synchronize()
        assert (model.count.item(), model.variance.item()) == pytest.approx((123, 5.5))


@on_ranks(2)
def test_a_round_mends_a_buffer_that_became_nan():
    for is_dropped in [False, True]:
        model = network(has_norm=True)
        model.register_buffer("unset", torch.tensor([torch.nan]))
        _, _, sync = start(model=model, every=1)
        if dist.get_rank() == 0:
            model[1].running_var.fill_(torch.nan)
            model[0].weight.detach().mul_(torch.nan if is_dropped else 1)
        sync.step()
        assert_identical(model[1].running_var, torch.ones(33))
        sync.synchronize()
        assert model.unset.isnan() and sync.stats()["steps"] == 1


@on_ranks(2)
def test_other_dtypes_and_layouts_get_their_mean():
    for dtype in [torch.bfloat16, torch.float64, torch.complex64]:
        model = nn.Conv2d(2, 3, 2, dtype=dtype).to(memory_format=torch.channels_last)
        model.scalar = nn.Parameter(torch.ones((), dtype=dtype))
        model, _, sync = start(model=model, every=1)
        for own in model.parameters():
            own.detach().add_(0.01 * batch(0, own.numel()).view(own.shape))
        both = gathered(model.state_dict())
        sync.step()
        expected = {name: torch.lerp(both[0][name], both[1][name], 0.5) for name in both[0]}
        torch.testing.assert_close(model.state_dict(), expected)
        assert_same_on_all_ranks(model.state_dict())


@on_ranks(2)
def test_an_overlapping_round_does_not_wait_for_a_peer():
    model, optimizer, sync = start(every=3, overlap=2)
    train(model, optimizer, sync, range(2))
    if dist.get_rank() == 0:
        train(model, optimizer, sync, [2, 3])
        assert sync.stats()["steps"] == 0
    dist.barrier()
    if dist.get_rank() == 1:
        train(model, optimizer, sync, [2, 3])
    train(model, optimizer, sync, [4])
    assert sync.stats()["steps"] == 1


@on_ranks(2)
def test_synchronize_takes_a_round_only_if_some_rank_has_moved():
    model, optimizer, sync = start(every=4, overlap=2, **NESTEROV)
    train(model, optimizer, sync, range(4))
    for _ in range(2):
        sync.synchronize()
        assert_same_on_all_ranks(model.state_dict())
        assert sync.stats()["steps"] == 1
    train(model, optimizer, sync, range(dist.get_rank()))
    sync.synchronize()
    assert_same_on_all_ranks(model.state_dict())
    assert sync.stats()["steps"] == 2
    model[0].bias.detach().add_(dist.get_rank())
    sync.synchronize()
    assert_same_on_all_ranks(model.state_dict())


@on_ranks(2)
def test_a_round_that_is_not_finite_is_dropped_on_all_ranks():
    logged = warnings()
    model, optimizer, sync = start("int8", every=2, **NESTEROV)
    train(model, optimizer, sync, range(2))
    before = copy.deepcopy(model.state_dict())
    train(model, optimizer, sync, [2])
    if dist.get_rank() == 1:
        model[0].weight.detach()[0, 0] = torch.nan
    sync.step()
    assert_identical(model.state_dict(), before)
    assert "this round is dropped" in logged()
    train(model, optimizer, sync, range(4, 6))
    assert all(own.isfinite().all() for own in model.parameters())
    assert not torch.equal(model[0].weight, before["0.weight"])


@on_ranks(2)
def test_a_checkpoint_of_any_step_resumes_bit_for_bit():
    def begin(seed):
        model = network(seed, has_norm=True)
        return start("powersgd", POWERSGD, model, every=3, overlap=2, **NESTEROV)

    unbroken = begin(0)
    train(*unbroken, range(13))
    saver, saved = begin(0), {}
    for step in range(13):
        if step in (0, 6, 7, 8):
            saved[step] = through_a_file([part.state_dict() for part in saver])
        train(*saver, [step])
    assert_identical(saver[0].state_dict(), unbroken[0].state_dict())

    for step, (weights, optimizer_state, state) in saved.items():
        model, optimizer, sync = begin(1)
        # As when only the first rank has saved the model.
        model.load_state_dict(gathered(weights)[0])
        optimizer.load_state_dict(optimizer_state)
        sync.load_state_dict(state)
        train(model, optimizer, sync, range(step, 13))
        assert_identical(model.state_dict(), unbroken[0].state_dict())


@on_ranks(2)
def test_dcp_keeps_each_ranks_state(tmp_path):
    model, optimizer, sync = start("topk", every=3, overlap=2)
    train(model, optimizer, sync, range(4))
    dcp.save({"sync": sync}, checkpoint_id=tmp_path)
    resumed = start("topk", model=network(1), every=3, overlap=2)
    dcp.load({"sync": resumed[2]}, checkpoint_id=tmp_path)
    resumed[1].load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for run in [(model, optimizer, sync), resumed]:
        train(*run, range(4, 9))
    assert_identical(resumed[0].state_dict(), model.state_dict())


@on_ranks(2)
def test_a_wrong_checkpoint_is_refused_on_all_ranks_and_changes_nothing():
    model, optimizer, sync = start("topk", every=3)
    states = []
    for step in range(5):
        train(model, optimizer, sync, [step])
        states.append(sync.state_dict())
    own, before = states[3], copy.deepcopy(model.state_dict())
    of_another_model = start(model=nn.Linear(2, 2), every=3)[2].state_dict()
    for wrong, words in [
        (model.state_dict(), "on rank 1: this is not what"),
        (gathered(own)[0], "that of rank 0 with 2 replicas"),
        (of_another_model, "no tensor for `0.weight`"),
        (own | {"shared": None}, "has no 'shared'"),
        (states[4], "1 and 2 steps into a round"),
        (states[0], "step"),
    ]:
        with pytest.raises(gradhook.Error, match=words) as raised:
            sync.load_state_dict(wrong if dist.get_rank() else own)
        assert_same_on_all_ranks(str(raised.value))
        assert_identical(model.state_dict(), before)
    train(model, optimizer, sync, [5])
    assert_same_on_all_ranks(model.state_dict())


@on_ranks(2)
def test_one_ranks_mistake_is_an_error_on_all():
    wrapped = nn.parallel.DistributedDataParallel(network())
    with torch.device("meta"):
        empty = network()
    for mistake, words in [
        ({"every": 0}, "on rank 1: every must be"),
        ({"every": 3}, "rank 0 has every=2, and rank 1 has every=3"),
        ({"overlap": 3}, "from 0 to every=2"),
        ({"overlap": True}, "overlap must be a number of steps"),
        ({"lr": "0.7"}, "lr must be a positive number"),
        ({"momentum": 1}, "momentum must be"),
        ({"hook": "nothing"}, "rank 1.*nothing"),
        ({"optimizer": None}, "optimizer must be"),
        ({"optimizer": adamw(network())}, "none of the model's"),
        ({"model": wrapped}, "averages at every step"),
        ({"model": empty}, "`0.weight` has no values yet"),
        ({"model": network(has_norm=True)}, r"`0.bias` as .* where rank 1's has `1.weight`"),
    ]:
        given = {"model": network(), "hook": "dense", "every": 2}
        given |= mistake if dist.get_rank() else {}
        with pytest.raises(gradhook.Error, match=words) as raised:
            gradhook.LocalSGD(**{"optimizer": adamw(given["model"])} | given)
        assert_same_on_all_ranks(str(raised.value))

    model, optimizer, sync = start(every=1)
    model[0].bias.requires_grad_(dist.get_rank() == 0)
    with pytest.raises(gradhook.UsageError, match="rank 1.*`0.bias` has been"):
        sync.step()


def test_a_hook_that_applies_momentum_refuses_outer_momentum():
    with pytest.raises(gradhook.ConfigError, match="LocalSGD would apply it again"):
        start("dgc", every=2, **NESTEROV)
    with pytest.raises(gradhook.ConfigError, match="LocalSGD would apply it again"):
        start(every=2, **NESTEROV)[2].reducer.swap("dgc")
    train(*start("dgc", every=2), range(2))


@pytest.mark.parametrize(
    "hook, options, settings, words",
    [
        ("topk", None, NESTEROV, "outer momentum can make training diverge"),
        ("powersgd", POWERSGD, NESTEROV, "outer momentum can make training diverge"),
        ("powersgd", None, {}, "1000 rounds, or 2000 steps"),
        ("demo", None, {}, "not meant to have the size of the mean"),
        ("topk", None, {}, None),
        ("bf16", None, NESTEROV, None),
        ("int8", None, NESTEROV, None),
        ("powersgd", POWERSGD | {"use_error_feedback": False}, NESTEROV, None),
    ],
)
def test_a_hook_that_does_not_suit_rounds_gets_one_warning(hook, options, settings, words, caplog):
    train(*start(hook, options, every=2, **settings), range(6))
    assert caplog.text.count(words) == 1 if words else not caplog.text


def test_a_warm_up_that_comes_with_a_swap_gets_the_warning_too(caplog):
    run = start(every=2)
    run[2].reducer.swap("powersgd")
    train(*run, range(4))
    assert caplog.text.count("1000 rounds, or 2000 steps") == 1


@pytest.mark.parametrize("loads_own_state", [False, True])
def test_weights_that_are_loaded_later_get_a_warning(loads_own_state, caplog):
    saver, resumed = (start(model=network(has_norm=True), every=2) for _ in range(2))
    train(*saver, range(3))
    resumed[0].load_state_dict(saver[0].state_dict())
    if loads_own_state:
        resumed[2].load_state_dict(saver[2].state_dict())
    train(*resumed, range(3))
    assert caplog.text.count("after LocalSGD was made") == (not loads_own_state)
