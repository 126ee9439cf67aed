import copy
import functools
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
    through_a_file,
    train,
)
from models import POWERSGD, batch
from ranks import assert_same_on_all_ranks, gathered, on_ranks, warnings
from torch import nn
from torch.distributed._composable import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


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
        _, optimizer, sync = start(
            "quantize", {"format": "sign"}, model=model, every=2, overlap=overlap, **NESTEROV
        )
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


@pytest.mark.parametrize(
    "hook, options, outer", [("powersgd", POWERSGD, {}), ("int8", {}, NESTEROV)]
)
@on_ranks(2)
def test_a_checkpoint_of_any_step_resumes_bit_for_bit(hook, options, outer):
    def begin(seed):
        return start(hook, options, network(seed, has_norm=True), every=3, overlap=2, **outer)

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
        (own | {"detector": {}}, "a part of the state is missing"),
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
        ("powersgd", None, {}, "1000 rounds, or 2000 steps"),
        ("demo", None, {"lr": 0.01}, None),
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


def test_a_hook_that_rescales_needs_an_outer_rate():
    with pytest.raises(gradhook.ConfigError, match="set lr to suit it"):
        start("demo", every=2)
    run = start(every=2)
    run[2].reducer.swap("demo")
    with pytest.raises(gradhook.ConfigError, match="set lr to suit it"):
        train(*run, range(2))


@on_ranks(2)
def test_outer_momentum_on_a_large_residual_is_refused_before_a_round_is_applied():
    for hook, options, overlap in [("topk", {}, 0), ("powersgd", POWERSGD, 1), ("signsgd", {}, 0)]:
        model, optimizer, sync = start(hook, options, every=2, overlap=overlap, **NESTEROV)
        with pytest.raises(gradhook.ConfigError, match="leave out LocalSGD's momentum"):
            train(model, optimizer, sync, range(3))
        alone = network()
        alone_optimizer = adamw(alone)
        for step in range(2 + overlap):
            inner_step(alone, alone_optimizer, step)
        assert_identical(model.state_dict(), alone.state_dict())

        # What int8 leaves to pay out is no reason to refuse the next hook.
        for step, cure in [(4, "int8"), (8, "quantize")]:
            sync.reducer.swap(cure, spread_over=3)
            train(model, optimizer, sync, range(step, step + 4))
        sync.synchronize()
        assert_same_on_all_ranks(model.state_dict())
        sync.reducer.swap(hook, options)
        with pytest.raises(gradhook.ConfigError, match="leave out LocalSGD's momentum"):
            train(model, optimizer, sync, range(3))

    rules = [{"match": ["*bias"], "use": "int8"}]
    model, optimizer, sync = start("quantize", {}, every=2, rules=rules, **NESTEROV)
    train(model, optimizer, sync, range(4))
    assert any(key.endswith("/residual") for key in sync.reducer.state_dict())


@on_ranks(3)
def test_placeholders_in_one_ranks_buffers_do_not_count():
    rank, largest = dist.get_rank(), torch.finfo().max
    for overlap in [0, 1]:
        model = network()
        model.register_buffer("lowest", torch.tensor([torch.inf, torch.inf, largest, 1.0]))
        _, optimizer, sync = start("quantize", model=model, every=2, overlap=overlap)
        if rank > 0:
            model.lowest[[0, 2]] = 2.0 * rank
        model.lowest[3] = -torch.inf if rank == 2 else 1.0
        train(model, optimizer, sync, range(2 + overlap))
        assert_identical(model.lowest, torch.tensor([3, torch.inf, 3, 1.0]))

        # A first value that comes late in a round, or during its exchange, is not lost.
        train(model, optimizer, sync, range(2 + overlap, 4))
        model.lowest[1] = 7 if rank == 1 else torch.inf
        train(model, optimizer, sync, [4])
        sync.synchronize()
        assert_identical(model.lowest, torch.tensor([3, 7, 3, 1.0]))

        model.lowest.fill_(torch.inf)
        train(model, optimizer, sync, range(5))
        sync.synchronize()
        assert model.lowest.isposinf().all()


@on_ranks(3)
def test_synchronize_waits_for_ranks_that_take_more_rounds():
    for overlap, steps in itertools.product([0, 2, 3], [(0, 7, 11), (3, 6, 9), (4, 2, 5)]):
        model = nn.Linear(1, 1, bias=False)
        nn.init.zeros_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        sync = gradhook.LocalSGD(model, optimizer, "dense", every=3, overlap=overlap)
        for turn in (1, 2):
            for _ in range(steps[(dist.get_rank() + turn) % 3]):
                model.weight.grad = -torch.ones(1, 1)
                optimizer.step()
                sync.step()
            sync.synchronize()
            assert_same_on_all_ranks(model.state_dict())
            assert model.weight.item() == pytest.approx(turn * sum(steps) / 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@on_ranks(3)
def test_progress_under_one_step_of_a_16_bit_weight_adds_up(dtype):
    gap = torch.finfo(dtype).eps
    for hook, overlap in itertools.product(["dense", "topk"], [0, 1]):
        model = nn.Linear(8, 8, bias=False, dtype=dtype)
        nn.init.constant_(model.weight, 1.25)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        options = {"compress_ratio": 0.25} if hook == "topk" else {}
        sync = gradhook.LocalSGD(model, optimizer, hook, options, every=1, overlap=overlap)
        # One rank in three moves by one step, and then none does for a long time.
        for step in range(70):
            moves = step < 31 and step % 3 == dist.get_rank()
            model.weight.grad = torch.full_like(model.weight, -gap * moves)
            optimizer.step()
            sync.step()
        sync.synchronize()
        assert_identical(model.weight.detach(), torch.full_like(model.weight, 1.25 + 10 * gap))


@on_ranks(2)
def test_training_goes_on_after_one_bad_batch():
    kinds = [adamw, sgd_with_momentum, lambda model: torch.optim.Adagrad(model.parameters(), 0.05)]
    for make_optimizer, overlap, bad_step in itertools.product(kinds, [0, 2, 4], [4, 7]):
        model = network(has_norm=True)
        optimizer = make_optimizer(model)
        sync = gradhook.LocalSGD(model, optimizer, "quantize", every=4, overlap=overlap)
        for step in range(16):
            if (dist.get_rank(), step) == (1, bad_step):
                model(batch(step) * torch.inf).sum().backward()
                optimizer.step()
            train(model, optimizer, sync, [step])
        sync.synchronize()
        before = copy.deepcopy(model.state_dict())
        train(model, optimizer, sync, range(4))
        sync.synchronize()
        assert all(each.isfinite().all() for each in model.state_dict().values())
        assert not any(torch.equal(each, before[name]) for name, each in model.state_dict().items())


def sgd_with_momentum(model):
    return torch.optim.SGD(model.parameters(), 0.01, 0.9)


@on_ranks(2)
def test_rounds_that_keep_being_dropped_are_an_error_on_all_ranks():
    for overlap in [0, 2]:
        model, optimizer, sync = start(every=2, overlap=overlap)
        if dist.get_rank() == 1:
            model[0].weight.register_hook(lambda gradient: gradient * torch.nan)
        with pytest.raises(gradhook.UsageError, match="in 5 of the last . rounds"):
            train(model, optimizer, sync, range(30))
        assert_identical(model.state_dict(), network().state_dict())


@on_ranks(2)
def test_a_model_that_ddp_also_averages_is_refused():
    refused = functools.partial(pytest.raises, gradhook.UsageError, match="averages at every step")
    wrapper = nn.parallel.DistributedDataParallel(nn.Sequential(network()))
    for model in [wrapper.module, wrapper.module[0], replicate(network())]:
        with refused():
            start(model=model, every=2)
    model = wrapper.module
    del wrapper
    train(*start(model=model, every=2), range(2))

    for wrap in [nn.parallel.DistributedDataParallel, replicate]:
        model, optimizer, sync = start(every=2)
        other = nn.parallel.DistributedDataParallel(network())
        train(model, optimizer, sync, range(3))
        with refused():
            train(wrap(nn.Sequential(model)), optimizer, sync, [3])
        del other


@on_ranks(2)
def test_ddp_within_the_only_site_is_not_refused():
    alone, _ = dist.new_subgroups(1)
    for wrap in [nn.parallel.DistributedDataParallel, replicate]:
        wrapper = wrap(model := network())
        _, optimizer, sync = start(model=model, every=2, group=alone)
        train(wrapper, optimizer, sync, range(3))
        assert sync.stats()["steps"] == 1


def checkpointed(model):
    return nn.Sequential(*(checkpoint_wrapper(each) for each in model))


def test_names_are_those_of_the_state_dict():
    saver = start("topk", model=network(has_norm=True), every=2, exclude=["0.weight"])
    train(*saver, range(3))
    model = torch.compile(checkpointed(network(1, has_norm=True)), backend="eager")
    _, _, sync = start("topk", model=model, every=2, exclude=["0.weight"])
    sync.load_state_dict(saver[2].state_dict())
    state = sync.state_dict()
    assert_identical(state["own"], saver[2].state_dict()["own"])
    assert "3.weight/residual" in state["hook"] and "0.weight/residual" not in state["hook"]


def test_a_tied_parameter_answers_to_all_its_names():
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))
    model[1].weight = model[0].weight
    _, optimizer, sync = start("topk", model=model, every=1, exclude=["1.weight"])
    train(model, optimizer, sync, [0])
    assert "0.weight/residual" not in sync.state_dict()["hook"]


@on_ranks(2)
def test_a_state_of_version_1_loads_whole(repository):
    saved = torch.load(repository / f"tests/frozen/local-sgd-1/rank-{dist.get_rank()}.pt")

    def renamed(part):
        return {name.replace("_checkpoint_wrapped_module.", ""): part[name] for name in part}

    for wrap in [checkpoint_wrapper, lambda block: block]:
        block = wrap(nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5)))
        model = nn.Sequential(block, nn.Linear(5, 1))
        _, _, sync = start("int8", model=model, every=3, overlap=2, **NESTEROV)
        sync.load_state_dict(saved)
        state = sync.state_dict()
        assert (state["steps_in_round"], sync.stats()["steps"]) == (1, 2)
        for key in ("own", "shared", "velocity", "sent", "change"):
            assert saved[key]
            assert_identical(state[key], renamed(saved[key]))
        residuals = renamed({key: each for key, each in saved["hook"].items() if "/" in key})
        assert_identical({key: state["hook"][key] for key in residuals}, residuals)

        # The exchange that was under way ends, and nothing passes for a load.
        sync.step()
        velocity = {
            name: 0.9 * each + state["change"][name] for name, each in state["velocity"].items()
        }
        torch.testing.assert_close(sync.state_dict()["velocity"], velocity)
        sync.synchronize()
        assert_same_on_all_ranks(sync.state_dict()["own"])


@on_ranks(2)
def test_a_state_of_version_1_keeps_a_buffers_placeholders():
    masks = torch.tensor([1.0, -torch.inf, torch.nan])
    for steps in (2, 3):
        model = network()
        model.register_buffer("masks", masks.clone())
        _, optimizer, sync = start(model=model, every=2, overlap=1)
        train(model, optimizer, sync, range(steps))
        state = sync.state_dict() | {"format": "gradhook.LocalSGD 1"}
        state["shared"]["<buffer> masks"].nan_to_num_(0, 0, 0)
        sync.load_state_dict(state)
        for step in range(4):
            train(model, optimizer, sync, [step])
            assert_identical(model.masks, masks)
