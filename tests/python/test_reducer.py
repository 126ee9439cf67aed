import json
import subprocess
import sys
import threading

import gradhook
import pytest
import torch
import torch.distributed as dist
from models import AT_ONCE, POWERSGD, backward, batch, ddp_mlp, mlp
from ranks import assert_same_on_all_ranks, gathered, on_ranks
from safetensors.torch import load_file

SHAPES = {"fc.weight": (10, 64), "fc.bias": (10,)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@on_ranks(2)
def test_it_averages_in_place(dtype):
    flat = torch.full((300_000,), 1.0 + dist.get_rank(), dtype=dtype)
    gradhook.Reducer({"w": (600, 500)}, "dense").reduce(flat)
    assert torch.equal(flat, torch.full_like(flat, 1.5))


@on_ranks(2)
def test_a_large_model_goes_in_several_buckets():
    reducer = gradhook.Reducer(
        {"a": (3000, 3000), "b": (0,), "c": (7_000_000,), "d": (5,)}, "dense"
    )
    flat = torch.arange(16_000_005.0) * 2 * dist.get_rank()
    reducer.reduce(flat)
    assert torch.equal(flat, torch.arange(16_000_005.0))
    assert (reducer.stats()["steps"], reducer.stats()["messages"]) == (1, 3)


@on_ranks(3)
def test_every_built_in_gives_all_ranks_the_same_bits():
    for name, options in AT_ONCE.items():
        reducer = gradhook.Reducer(SHAPES, name, options)
        for step in range(3):
            flat = batch(step, 650)
            reducer.reduce(flat)
            assert_same_on_all_ranks(flat)
            assert flat.isfinite().all() and flat.any(), name


def test_it_works_without_a_process_group_from_a_config_file(tmp_path):
    config = tmp_path / "gradhook.toml"
    config.write_text('[hook]\nuse = "powersgd"\n[hook.options]\nmatrix_approximation_rank = 3\n')
    reducer, flat = gradhook.Reducer(SHAPES, config, {"start_powerSGD_iter": 0.0}), batch(0, 650)
    reducer.reduce(flat)
    assert torch.linalg.matrix_rank(flat[:640].view(10, 64)) == 3
    assert reducer.state_dict()["fc.weight/residual"].shape == (10, 64)


@pytest.mark.parametrize(
    "flat, words",
    [
        (torch.ones(649), "649 elements"),
        (torch.ones(1300)[::2], "contiguous"),
        (torch.frombuffer(bytearray(2601), dtype=torch.float32, offset=1), "not aligned"),
        (torch.ones(650).to_sparse(), "dense"),
        (torch.ones(650, dtype=torch.float64), "float64"),
        (torch.ones(650, device="meta"), "meta"),
        ([1.0] * 650, "torch.Tensor"),
    ],
)
def test_a_wrong_tensor_is_refused_and_the_next_is_fine(flat, words):
    reducer = gradhook.Reducer(SHAPES, "dense")
    with pytest.raises(gradhook.UsageError, match=words):
        reducer.reduce(flat)
    reducer.reduce(torch.ones(650))
    assert reducer.stats()["steps"] == 1


@pytest.mark.parametrize("shapes", [[(2, 2)], {"w": (-1, 2)}, {"w": 3}, {1: (2,)}, {"w": (2.5,)}])
def test_wrong_shapes_are_refused(shapes):
    with pytest.raises(gradhook.UsageError, match="shapes|size"):
        gradhook.Reducer(shapes, "dense")


@on_ranks(2)
def test_one_ranks_wrong_tensor_is_an_error_on_all():
    with pytest.raises(gradhook.UsageError, match="rank 1.*651") as raised:
        gradhook.Reducer(SHAPES, "dense").reduce(torch.ones(650 + dist.get_rank()))
    assert_same_on_all_ranks(str(raised.value))


def test_the_epoch_and_named_values_reach_the_hook():
    reducer = gradhook.Reducer(SHAPES, "dgc", {"warmup_epochs": 1, "warmup_coeff": [0.5]})
    counts = []
    for epoch in range(2):
        reducer.set_epoch(epoch)
        reducer.reduce(flat := batch(epoch, 650))
        counts.append(flat[:640].count_nonzero())
    assert counts[0] >= 256 and counts[1] == 1
    reducer.set_value("lr", torch.tensor(0.5))
    assert json.loads(reducer.state_dict()["gradhook"])["values"] == {"lr": "0.5"}
    for call in [lambda: reducer.set_epoch(-1), lambda: reducer.set_value("lr", None)]:
        with pytest.raises(gradhook.UsageError):
            call()


def test_the_gil_is_free_while_the_hook_runs(test_hooks, tmp_path):
    config = tmp_path / "gradhook.toml"
    config.write_text(f"[hook]\nuse = '{test_hooks}/misbehaving.wasm'\n[limits]\nguest_seconds = 1")
    reducer = gradhook.Reducer(SHAPES, config, {"fault": "endless_loop"})
    flat, engine, order = torch.ones(650), reducer._session.engine, []
    bucket = reducer._session._describe_bucket(flat, [0, 1])
    # With this interval, the other thread runs only if this one gives the GIL up.
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        threading.Timer(0.1, order.append, ["other thread"]).start()
        with pytest.raises(gradhook.HookError):
            engine.reduce(bucket, 1)
        order.append("hook")
    finally:
        sys.setswitchinterval(interval)
    assert order == ["other thread", "hook"]


@on_ranks(2)
def test_a_recorded_trace_holds_each_ranks_gradients_and_replays(tmp_path):
    model, trace = ddp_mlp(), tmp_path / "trace.safetensors"
    hook = gradhook.register(model, "powersgd", POWERSGD)
    backward(model, 0)
    hook.record(trace, steps=2)
    for step in range(1, 4):
        backward(model, step)
    local = gathered([backward(mlp(), step) for step in (1, 2)])
    expected = {
        f"{step}/{rank}/{name}": gradient
        for rank, steps in enumerate(local)
        for step, gradients in enumerate(steps)
        for name, gradient in gradients.items()
    }
    torch.testing.assert_close(load_file(trace), expected, rtol=0, atol=0)
    command = [sys.executable, "-m", "gradhook", "run", "--hook=dense", "--json", "--replay", trace]
    assert json.loads(subprocess.check_output(command))["steps"] == 2


def test_a_recording_that_the_script_outlives_is_written_at_exit(tmp_path):
    script = """
import sys, torch, gradhook
reducer = gradhook.Reducer({"w": (4,)}, "dense", exclude=None)
reducer.record(sys.argv[1], steps=3)
reducer.reduce(torch.ones(4))
"""
    trace = tmp_path / "trace.safetensors"
    done = subprocess.run([sys.executable, "-c", script, trace], capture_output=True, text=True)
    assert "1 of the 3 steps" in done.stderr
    assert list(load_file(trace)) == ["0/0/w"]


def test_a_trace_may_begin_before_the_dtype_is_known(tmp_path):
    reducer, flat = gradhook.Reducer(SHAPES, "dense", exclude=None), batch(0, 650).bfloat16()
    reducer.record(tmp_path / "trace.safetensors", steps=1)
    reducer.reduce(flat.clone())
    assert torch.equal(load_file(tmp_path / "trace.safetensors")["0/0/fc.bias"], flat[640:].float())


@on_ranks(2)
def test_an_attempt_that_one_rank_made_alone_does_not_spoil_the_next(tmp_path):
    config = tmp_path / "gradhook.toml"
    for lonely_rank in range(2):
        if dist.get_rank() == lonely_rank:
            config.write_text('[hook]\nuse = "dense"\n[limits]\ncollective_timeout_seconds = 0.2')
            with pytest.raises(gradhook.TransportError, match=f"for rank {1 - lonely_rank}"):
                gradhook.Reducer(SHAPES, config)
        dist.barrier()
        gradhook.Reducer(SHAPES, "dense").reduce(flat := batch(0, 650))
        assert_same_on_all_ranks(flat)
