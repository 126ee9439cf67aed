"""`async_op` and `overlap` on an emulated GPU: the caller goes on while the exchange is stuck."""

import ctypes
import os

import emulated_gpu
import gradhook
import pytest
import torch
import torch.distributed as dist
from emulated_gpu import install, upload
from models import AT_ONCE, POWERSGD, batch, relative_error
from ranks import on_ranks, warnings

SHAPES = {"fc.weight": (10, 64), "fc.bias": (10,)}


def llama_7b():
    layer = [(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008), (4096,), (4096,)]
    shapes = [(32000, 4096), *layer * 32, (4096,), (32000, 4096)]
    return {str(index): shape for index, shape in enumerate(shapes)}


@pytest.mark.parametrize(
    "hook, has_state, measure_every",
    [("quantize", False, None), ("powersgd-quantized", True, None), ("quantize", False, 1)],
)
@on_ranks(2)
def test_a_large_model_is_launched_without_a_wait_for_the_link(
    standin, hook, has_state, measure_every
):
    """The first step is also one whose results are compared. No kernel runs."""
    os.environ.update(STANDIN_EXECUTE="0", STANDIN_MEMORY=str(80 << 30), STANDIN_HANG_SECONDS="20")
    gpu, shapes = install(standin, dist.get_rank()), llama_7b()
    gpu.capacity = 80 << 30
    reducer = gradhook.Reducer(shapes, hook, device="cuda", measure_every=measure_every)
    length = sum(torch.Size(shape).numel() for shape in shapes.values())
    flat = emulated_gpu.empty(length, torch.float32, gpu.device)
    if has_state:
        # It clears each tensor of that, which for this model fills the queue.
        with emulated_gpu.stalled_link(stalls=False):
            reducer.reduce(flat, async_op=True).wait()
    for _ in range(4):
        gpu.collectives.clear()
        with emulated_gpu.stalled_link():
            handle = reducer.reduce(flat, async_op=True)
            assert (
                gpu.collectives and gpu.stream.query() and not reducer._session.gpu._stream.query()
            )
            launched = len(gpu.collectives)
        handle.wait()
        assert len(gpu.collectives) == launched, "a collective has lost its place in NCCL's order"
    assert has_state or gpu.peak < 1.1 * flat.nbytes
    assert len(reducer.layers()) == (len(shapes) if measure_every else 0)


@on_ranks(2)
def test_a_step_in_the_background_measures_each_bucket_as_a_plain_one_does(standin):
    install(standin, dist.get_rank())
    shapes, settings = dict.fromkeys("abc", (10, 64)), {"bucket_mb": 0.001, "measure_every": 1}
    on_gpu = gradhook.Reducer(shapes, "bf16", device="cuda", **settings)
    on_cpu = gradhook.Reducer(shapes, "bf16", **settings)
    on_gpu.reduce(upload(batch(0, 1920)), async_op=True).wait()
    on_cpu.reduce(batch(0, 1920))
    for name in shapes:
        assert (expected := on_cpu.layers()[name]["error"]) > 0
        assert on_gpu.layers()[name]["error"] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize("starts_async", [False, True])
@on_ranks(2)
def test_steps_of_both_kinds_have_the_buckets_of_the_first(standin, starts_async):
    os.environ.update(STANDIN_EXECUTE="0", STANDIN_MEMORY=str(8 << 30))
    gpu, shapes = install(standin, dist.get_rank()), {str(at): (2**23,) for at in range(32)}
    gpu.capacity = 8 << 30
    reducer = gradhook.Reducer(shapes, "bf16", device="cuda")
    flat = emulated_gpu.empty(2**28, torch.float32, gpu.device)
    for is_async in [starts_async, not starts_async]:
        gpu.collectives.clear()
        with emulated_gpu.stalled_link(stalls=False):
            reducer.reduce(flat, async_op=True).wait() if is_async else reducer.reduce(flat)
        assert len(gpu.collectives) == (16 if starts_async else 32)


@on_ranks(2)
def test_a_step_that_cannot_overlap_gets_one_warning(standin):
    install(standin, dist.get_rank())
    reducer, logged = gradhook.Reducer(SHAPES, "dense", device="cuda"), warnings()
    reducer.reduce(upload(batch(0, 650)), async_op=True).wait()
    # As with a communicator of its own, which test_launch_order.py makes.
    reducer._session.gpu.holds_up_caller = lambda: True
    reducer.reduce(upload(batch(1, 650)))
    assert logged() == ""
    for step in [2, 3]:
        reducer.reduce(upload(batch(step, 650)), async_op=True).wait()
    assert logged().count("NCCL_LAUNCH_ORDER_IMPLICIT=1") == (dist.get_rank() == 0)


@pytest.mark.parametrize("group_has_nccl", [True, False])
@on_ranks(2)
def test_steps_in_flight_keep_their_order_and_their_loss_scale(standin, group_has_nccl):
    install(standin, dist.get_rank(), group_has_nccl)
    scaler = torch.amp.GradScaler("cpu")
    scaler._scale = upload(torch.tensor(1.0))
    on_gpu = gradhook.Reducer(SHAPES, "powersgd", POWERSGD, scaler=scaler, device="cuda")
    on_cpu, steps = gradhook.Reducer(SHAPES, "powersgd", POWERSGD), []
    # Over Gloo, rank 0's steps can't run until it has started them all, and changed the scale.
    if not group_has_nccl and dist.get_rank() == 1:
        dist.barrier()
    for number, scale in enumerate([1024.0, 2.0, 64.0]):
        scaler._scale.write(torch.tensor(scale))
        flat = upload(scale * batch(number, 650))
        steps.append((on_gpu.reduce(flat, async_op=True), flat, scale))
        # As `scaler.update()` does, on a stream that gets there first.
        scaler._scale.write(torch.tensor(3.0)).read()
    if not group_has_nccl and dist.get_rank() == 0:
        dist.barrier()
    for number, (handle, flat, scale) in enumerate(steps):
        handle.wait()
        on_cpu.reduce(expected := batch(number, 650))
        assert relative_error(flat.read() / scale, expected) < 1e-5


@pytest.mark.parametrize("group_has_nccl", [True, False])
@on_ranks(2)
def test_an_error_comes_from_wait_on_all_ranks(standin, test_hooks, group_has_nccl):
    install(standin, dist.get_rank(), group_has_nccl)
    hook = test_hooks / "misbehaving.wasm"
    for fault, words in [("panic", "rank 1"), ("drift", "another result")]:
        options = {"fault": fault, "rank": 1, "step": 0, "when": "after_collectives"}
        reducer = gradhook.Reducer(SHAPES, hook, options, device="cuda")
        handle = reducer.reduce(upload(batch(0, 650)), async_op=True)
        with pytest.raises(gradhook.Error, match=words):
            handle.wait()


@on_ranks(2)
def test_the_worker_leaves_a_trainers_capture_valid(standin):
    install(standin, dist.get_rank(), group_has_nccl=False)
    reducer = gradhook.Reducer(SHAPES, "topk", AT_ONCE["topk"], device="cuda")
    emulated_gpu.driver.standin_set_capturing(0, ctypes.c_uint64(1))
    reducer.reduce(upload(batch(0, 650)), async_op=True).wait()
    assert reducer.stats()["steps"] == 1
