import itertools
import os

import gradhook
import hsdp
import pytest
import torch
import torch.distributed as dist
from models import (
    AT_ONCE,
    CONSERVING_DGC,
    POWERSGD,
    backward,
    batch,
    ddp_mlp,
    exact_mean,
    mean_residuals,
    relative_error,
    total,
)
from ranks import assert_same_on_all_ranks, gathered, on_ranks, run, start, warnings

SHAPES = {"a": (24, 40), "b": (24,), "c": (6, 4, 5, 5)}
LENGTH = 24 * 40 + 24 + 600


def reduce_steps(steps, folder=None, load=False):
    outputs = {}
    for name, options in AT_ONCE.items():
        reducer = gradhook.Reducer(SHAPES, name, options)
        if load:
            reducer.load(folder / name)
        for step in steps:
            reducer.reduce(outputs.setdefault((name, step), batch(step, LENGTH)))
        if folder and not load:
            reducer.save(folder / name)
    return outputs


def test_every_built_in_resumes_bit_for_bit_in_new_processes(tmp_path):
    unbroken = run(2, reduce_steps, range(20))[0]
    first = run(2, reduce_steps, range(10), tmp_path)[0]
    second = run(2, reduce_steps, range(10, 20), tmp_path, load=True)[0]
    torch.testing.assert_close(first | second, unbroken, rtol=0, atol=0)


def ddp_steps(name, steps, folder=None, load=False, **keywords):
    model = ddp_mlp(**keywords)
    hook = gradhook.register(model, name, AT_ONCE[name])
    if load:
        hook.load(folder)
    outputs = [backward(model, step) for step in steps]
    if folder and not load:
        hook.save(folder)
    return outputs, mean_residuals(hook), hook.stats()["steps"]


@pytest.mark.parametrize("name", ["powersgd", "dgc"])
def test_ddp_resumes_under_another_bucket_size(name, tmp_path):
    unbroken, _, _ = run(2, ddp_steps, name, range(20))[0]
    run(2, ddp_steps, name, range(10), tmp_path)
    resumed, _, steps = run(2, ddp_steps, name, range(10, 20), tmp_path, True, bucket_cap_mb=25)[0]
    torch.testing.assert_close(resumed, unbroken[10:], rtol=1e-5, atol=1e-8)
    assert steps == 20


def test_another_world_size_keeps_the_mean_residual(tmp_path):
    _, saved, _ = run(3, ddp_steps, "powersgd", range(4), tmp_path)[0]
    _, loaded, _ = run(2, ddp_steps, "powersgd", [], tmp_path, load=True)[0]
    assert saved["0.weight"].any()
    torch.testing.assert_close(loaded, saved, rtol=1e-5, atol=1e-8)


@on_ranks(2)
def test_swaps_lose_nothing():
    model = ddp_mlp()
    hook, outputs = gradhook.register(model, "powersgd", POWERSGD), []
    swaps = {3: ("dgc", CONSERVING_DGC), 6: ("dense", None)}
    for step in range(53):
        if step in swaps:
            # dgc gets the residual as its own, and the host pays out what dgc leaves.
            hook.swap(*swaps[step], spread_over=1 if step == 3 else None)
        outputs.append(backward(model, step))
    assert outputs[4]["0.weight"].count_nonzero() < 110
    expected = total(exact_mean(step) for step in range(53))
    for name, sent in total(outputs).items():
        assert relative_error(sent, expected[name]) < 1e-5
    assert list(hook.state_dict()) == ["gradhook"]


@on_ranks(2)
def test_a_half_written_hook_on_one_rank_leaves_the_old_one_on_all(tmp_path, repository):
    model, twin = ddp_mlp(), ddp_mlp()
    hook, _ = (gradhook.register(each, "powersgd", POWERSGD) for each in (model, twin))
    whole = (repository / "host/builtins/dense.wasm").read_bytes()
    file = tmp_path / f"{dist.get_rank()}.wasm"
    file.write_bytes(whole[: len(whole) // (1 + dist.get_rank())])
    backward(model, 0)
    backward(twin, 0)
    with pytest.raises(gradhook.HookFileError, match="rank 1") as raised:
        hook.swap(file)
    assert_same_on_all_ranks(str(raised.value))
    torch.testing.assert_close(backward(model, 1), backward(twin, 1), rtol=0, atol=0)


@on_ranks(2)
def test_a_bad_state_is_refused_on_all_ranks_and_changes_nothing(tmp_path):
    reducer = gradhook.Reducer(SHAPES, "powersgd", POWERSGD)
    reducer.reduce(batch(0, LENGTH))
    state, residual = reducer.state_dict(), "a/residual"
    other = gradhook.Reducer({"z": (2,)}, "dense").state_dict()
    reducer.reduce(batch(1, LENGTH))
    before = reducer.state_dict()
    for words, bad in [
        ("no 'gradhook' entry", {"weight": torch.ones(2)}),
        ("another model", other),
        ("is missing", {key: value for key, value in state.items() if key != residual}),
        ("has the shape", state | {residual: torch.zeros(2)}),
        ("float64", state | {residual: state[residual].double()}),
        ("NaN", state | {residual: state[residual] * torch.nan}),
        ("different steps", gathered(before)[0]),
        ("different steps", before),
    ]:
        with pytest.raises(gradhook.CheckpointError, match=words) as raised:
            reducer.load_state_dict(bad if dist.get_rank() == 1 else state)
        assert_same_on_all_ranks(str(raised.value))
    with pytest.raises(gradhook.CheckpointError, match="nowhere"):
        reducer.load(tmp_path / "nowhere")
    after = reducer.state_dict()
    del before["gradhook"], after["gradhook"]
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@on_ranks(2)
def test_rank_0s_state_alone_costs_only_the_others_residuals():
    logged = warnings()
    for name, is_warned in [("quantize", False), ("powersgd-quantized", True)]:
        model = ddp_mlp()
        hook = gradhook.register(model, name, AT_ONCE[name])
        backward(model, 0)
        expected = hook.state_dict()
        first = gathered(expected)[0]
        for key in list(expected)[1:]:
            expected[key] = expected[key] * (dist.get_rank() == 0 or key.endswith("/q"))
        for given in (first, [first], [first][dist.get_rank() :]):
            model = ddp_mlp()
            hook = gradhook.register(model, name, AT_ONCE[name])
            hook.load_state_dict(given)
            loaded = hook.state_dict() | {"gradhook": None}
            torch.testing.assert_close(loaded, expected | {"gradhook": None}, rtol=0, atol=0)
            assert_same_on_all_ranks(backward(model, 1))
            assert hook.stats()["steps"] == 2
        assert ("lacks the state of rank 1" in logged()) == is_warned


@pytest.mark.skipif(not hsdp.HAS_2D_ROUTE, reason="needs set_custom_all_reduce")
@on_ranks(4)
def test_hsdp_goes_on_from_a_folder_that_only_rank_0_can_see(tmp_path):
    on, own = hsdp.mesh(), tmp_path / str(dist.get_rank())
    for name in ("quantize", "powersgd-quantized", "powersgd"):
        saved, resumed = hsdp.sharded(on), hsdp.sharded(on)
        hooks = [gradhook.register(model, name, AT_ONCE[name]) for model in (saved, resumed)]
        hsdp.backward(saved, 0)
        hooks[0].save(own / name)
        hooks[1].load(own / (name if dist.get_rank() == 0 else "new machine"))
        found, expected = hsdp.backward(resumed, 1), hsdp.backward(saved, 1)
        assert_same_on_all_ranks(found, on.get_group("replicate"))
        assert hooks[1].stats()["steps"] == 2
        if name == "quantize":
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


def save_until_killed(folder):
    reducer = gradhook.Reducer({"w": (1000, 1000)}, "topk")
    for step in itertools.count():
        reducer.reduce(batch(step, 1_000_000))
        reducer.save(folder)


@pytest.mark.parametrize("moment", ["rank-0.safetensors.partial", "checkpoint.json.partial"])
def test_a_kill_during_a_save_leaves_a_whole_checkpoint(moment, tmp_path):
    saver = start(save_until_killed, tmp_path)
    names = []
    while "gradhook-checkpoint.json" not in names or not any(moment in name for name in names):
        assert saver.is_alive()
        names = os.listdir(tmp_path)
    saver.kill()
    saver.join()

    loaded, replayed = (gradhook.Reducer({"w": (1000, 1000)}, "topk") for _ in range(2))
    loaded.load(tmp_path)
    for step in range(loaded.stats()["steps"]):
        replayed.reduce(batch(step, 1_000_000))
    assert torch.equal(loaded.state_dict()["w/residual"], replayed.state_dict()["w/residual"])
