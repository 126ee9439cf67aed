"""CUDA buckets, with the real native module and kernels on an emulated GPU."""

import ctypes
import functools
import gc
import subprocess
import sys
import threading
from pathlib import Path

import emulated_gpu
import gradhook
import pytest
import torch
import torch.distributed as dist
from emulated_gpu import counters, install, upload
from models import AT_ONCE, POWERSGD, backward, batch, ddp_mlp, gradients, mlp, relative_error
from ranks import assert_same_on_all_ranks, on_ranks
from torch.nn.parallel import DistributedDataParallel

SHAPES = {"fc.weight": (10, 64), "fc.bias": (10,)}
# The backends add in different orders.
ROUNDING = 1e-5


def step(reducer, values):
    flat = upload(values)
    reducer.reduce(flat)
    return flat.read()


@pytest.mark.parametrize("group_has_nccl", [True, False])
@on_ranks(2)
def test_results_match_the_cpu(standin, group_has_nccl):
    gpu = install(standin, dist.get_rank(), group_has_nccl)
    for name in ["dense", "powersgd", "dgc", "topk", "signsgd"]:
        on_gpu = gradhook.Reducer(SHAPES, name, AT_ONCE[name], device="cuda")
        on_cpu = gradhook.Reducer(SHAPES, name, AT_ONCE[name])
        for number in range(3):
            expected = batch(number, 650)
            result = step(on_gpu, expected)
            on_cpu.reduce(expected)
            assert_same_on_all_ranks(result)
            assert relative_error(result, expected) < ROUNDING, name
    assert bool(gpu.collectives) == group_has_nccl


@on_ranks(3)
def test_all_four_collectives_go_through_the_group_from_this_thread(standin, test_hooks):
    gpu = install(standin, dist.get_rank())
    reducer = gradhook.Reducer(SHAPES, test_hooks / "tour.wasm", device="cuda")
    result = step(reducer, torch.full((650,), 3.0 * dist.get_rank()))
    assert torch.allclose(result, torch.full((650,), 3.0))
    names = ["all_reduce", "all_gather_into_tensor", "all_to_all_single", "broadcast"]
    assert set(gpu.collectives) == {(name, threading.get_ident()) for name in names}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@on_ranks(2)
def test_a_large_bucket_is_averaged_where_it_lies(standin, dtype):
    install(standin, dist.get_rank())
    whole = upload(torch.full((301, 1000), 1.0 + dist.get_rank(), dtype=dtype))
    reducer = gradhook.Reducer({"w": (600, 500)}, "dense", device="cuda")
    reducer.reduce(whole[1:])
    result = whole.read()
    assert (result[0] == 1.0 + dist.get_rank()).all() and (result[1:] == 1.5).all()


@on_ranks(2)
def test_a_steady_step_neither_waits_nor_allocates(standin):
    gpu = install(standin, dist.get_rank())
    scaler = torch.amp.GradScaler("cpu")
    scaler._scale = upload(torch.tensor(8.0))
    reducer = gradhook.Reducer(SHAPES, "powersgd", POWERSGD, scaler=scaler, device="cuda")
    flat = upload(batch(0, 650))
    for _ in range(4):
        before, gpu.own_syncs = counters(), 0
        reducer.reduce(flat)
        used = {name: count - before[name] for name, count in counters().items()}
        flat.read()
    assert used["launches"] > 0
    assert (used["syncs"] - gpu.own_syncs, used["device_syncs"], used["allocations"]) == (0, 0, 0)


@on_ranks(2)
def test_the_loss_scale_is_read_on_the_gpu_in_stream_order(standin):
    install(standin, dist.get_rank())
    scaler = torch.amp.GradScaler("cpu")
    scaler._scale = upload(torch.tensor(1.0))
    scaled = gradhook.Reducer(SHAPES, "powersgd", POWERSGD, scaler=scaler, device="cuda")
    plain = gradhook.Reducer(SHAPES, "powersgd", POWERSGD)
    for number, scale in enumerate([1024.0, 2.0, 64.0]):
        scaler._scale.write(torch.tensor(scale))
        expected = batch(number, 650)
        result = step(scaled, scale * expected) / scale
        plain.reduce(expected)
        assert relative_error(result, expected) < ROUNDING


@on_ranks(1)
def test_all_memory_is_pytorchs_and_goes_back_to_it(standin):
    gpu = install(standin, 0)
    reducer = gradhook.Reducer({"w": (300, 300)}, "powersgd", POWERSGD, device="cuda")
    step(reducer, batch(0, 90_000))
    gc.collect()
    emulated_gpu.call("cuCtxSynchronize")
    assert counters()["bytes"] == sum(block.size for block in gpu.blocks) > 4 * 90_000
    assert all(block.stream is not gpu.stream for block in gpu.blocks)
    del reducer
    gc.collect()
    assert not gpu.blocks


@on_ranks(1)
def test_no_thread_makes_a_context_on_another_gpu(standin):
    install(standin, 3)
    model = ddp_mlp()
    hook = emulated_gpu.register(model, "dense")
    backward(model, 0)
    hook._session.workers.close()
    assert emulated_gpu.contexts() == [3]

    # As in a script that names its device, and never calls `set_device`.
    flat = upload(batch(0, 650))
    emulated_gpu.set_device(0, makes_context=False)
    reducer = gradhook.Reducer(SHAPES, "dense", device="cuda:3")
    reducer.reduce(flat)
    reducer.reduce(flat, async_op=True).wait()
    assert emulated_gpu.contexts() == [3]


@on_ranks(2)
def test_one_rank_out_of_memory_fails_all_ranks(standin):
    gpu = install(standin, dist.get_rank())
    reducer = gradhook.Reducer({"w": (300, 300)}, "powersgd", POWERSGD, device="cuda")
    flat = upload(batch(0, 90_000))
    if dist.get_rank() == 1:
        gpu.capacity = 500_000
    with pytest.raises(gradhook.OutOfMemoryError, match=r"rank 1.*too little memory") as caught:
        reducer.reduce(flat)
    assert_same_on_all_ranks(str(caught.value))
    assert torch.equal(flat.read(), batch(0, 90_000))


@on_ranks(2)
def test_state_moves_between_the_gpu_and_the_cpu(standin, tmp_path):
    install(standin, dist.get_rank())
    make = functools.partial(gradhook.Reducer, SHAPES, "powersgd", POWERSGD)
    first, on_cpu, last = make(device="cuda"), make(), make(device="cuda")
    step(first, batch(0, 650))
    first.save(tmp_path)
    on_cpu.load(tmp_path)
    last.load_state_dict(on_cpu.state_dict())
    assert torch.equal(step(last, batch(1, 650)), step(first, batch(1, 650)))


@on_ranks(1)
def test_a_wait_for_a_stuck_gpu_times_out(standin, tmp_path):
    gpu = install(standin, 0)
    config = tmp_path / "gradhook.toml"
    config.write_text('[hook]\nuse = "dense"\n[limits]\ncollective_timeout_seconds = 1\n')
    reducer = gradhook.Reducer(SHAPES, config, device="cuda")
    is_stalled = ctypes.c_bool(True)
    emulated_gpu.driver.standin_stall_stream(gpu.stream.handle, ctypes.byref(is_stalled))
    reducer._session.gpu.run(None, lambda: None)
    with pytest.raises(gradhook.TransportError, match="not finished its collectives in 1 s"):
        reducer.save(tmp_path / "checkpoint")
    is_stalled.value = False


@on_ranks(2)
def test_ranks_that_are_set_up_differently_all_hear_of_it(standin):
    install(standin, dist.get_rank())
    for own, error, words in [
        ({"device": "cpu"}, gradhook.MismatchError, "rank 1 has gradients on the CPU"),
        ({"transport": "nccl"}, gradhook.MismatchError, 'rank 1 has .* transport="nccl"'),
        ({"transport": "mpi"}, gradhook.UsageError, 'rank 1.*"torch" or "nccl"'),
        ({"device": "cuda:9"}, gradhook.UsageError, "rank 1.*sees 8 GPUs"),
        ({"device": "gpu"}, gradhook.UsageError, "rank 1.*or a CUDA device"),
        ({"device": "cpu", "transport": "nccl"}, gradhook.UsageError, "needs gradients on a GPU"),
    ]:
        keywords = {"device": "cuda"} | (own if dist.get_rank() == 1 else {})
        with pytest.raises(error, match=words) as caught:
            gradhook.Reducer(SHAPES, "dense", **keywords)
        assert_same_on_all_ranks(str(caught.value))


@on_ranks(1)
def test_a_tensor_on_another_device_is_refused(standin):
    install(standin, 0)
    with pytest.raises(gradhook.UsageError, match="on cpu, and the hook's state is on cuda:0"):
        gradhook.Reducer(SHAPES, "dense", device="cuda").reduce(torch.ones(650))
    with pytest.raises(gradhook.UsageError, match="device="):
        gradhook.Reducer(SHAPES, "dense").reduce(upload(torch.ones(650)))


@on_ranks(2)
def test_ddp_matches_the_cpu(standin):
    install(standin, dist.get_rank())
    on_gpu, on_cpu = ddp_mlp(), ddp_mlp()
    hook = emulated_gpu.register(on_gpu, "powersgd", POWERSGD)
    results = [backward(on_gpu, number) for number in range(3)]
    assert hook.stats()["steps"] == 3
    gradhook.register(on_cpu, "powersgd", POWERSGD)
    for number, result in enumerate(results):
        for name, expected in backward(on_cpu, number).items():
            assert relative_error(result[name], expected) < 10 * ROUNDING, name


@pytest.mark.parametrize("name, options", [("powersgd", POWERSGD), ("quantize", {})])
@on_ranks(2)
def test_ddp_trains_on_generated_kernels_and_says_so(standin, name, options):
    install(standin, dist.get_rank())
    for register, kernels in [(emulated_gpu.register, "generated"), (gradhook.register, "cpu")]:
        model, inputs, losses = ddp_mlp(), batch(0), []
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        hook = register(model, name, options, optimizer=optimizer)
        for _ in range(8):
            optimizer.zero_grad()
            losses.append((model(inputs) - 1).square().mean())
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0] / 4
        assert_same_on_all_ranks(model.state_dict())
        assert hook.stats()["kernels"] == kernels


@on_ranks(2)
def test_float64_gradients_get_their_exact_mean_through_the_group(standin):
    gpu = install(standin, dist.get_rank())
    ours, plain = (DistributedDataParallel(mlp().double()) for _ in range(2))
    emulated_gpu.register(ours, "powersgd", POWERSGD)
    for model in [ours, plain]:
        model(batch(0).double()).square().mean().backward()
    torch.testing.assert_close(gradients(ours), gradients(plain), rtol=0, atol=0)
    assert [name for name, _ in gpu.collectives] == ["all_reduce"]


@on_ranks(2)
def test_a_hook_that_traps_under_ddp_fails_backward_on_all_ranks(standin, test_hooks):
    install(standin, dist.get_rank())
    model = ddp_mlp()
    emulated_gpu.register(
        model, test_hooks / "misbehaving.wasm", {"fault": "panic", "rank": 1, "step": 2}
    )
    with pytest.raises(gradhook.HookError, match="rank 1 at step 2") as caught:
        for number in range(3):
            backward(model, number)
    assert_same_on_all_ranks(str(caught.value))


def test_the_hosts_own_communicator_is_set_up_through_the_group(standin, environment):
    script = Path(__file__).parent / "scripts/own_communicator.py"
    command = [sys.executable, script, standin]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert ended.returncode == 0 and ended.stdout.splitlines()[-1] == "3 ranks agree", ended.stderr
