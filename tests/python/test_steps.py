"""Under DDP, a step's buckets share their agreement and their small messages."""

import ctypes
import threading
import time

import emulated_gpu
import gradhook
import pytest
import torch
import torch.distributed as dist
from models import AT_ONCE, POWERSGD, backward, batch, ddp_mlp, exact_mean, gradients, unheld
from ranks import assert_same_on_all_ranks, on_ranks
from torch.nn.parallel import DistributedDataParallel as DDP

LAYERS = 6


def steady_counts(model, hook):
    for step in range(6):
        before = hook.stats()
        assert_same_on_all_ranks(backward(model, step))
    return [hook.stats()[count] - before[count] for count in ("agreements", "messages")]


@pytest.mark.parametrize(
    "name, ddp, keywords, counts",
    [
        ("powersgd", {}, {}, [1, 2]),
        ("topk", {}, {}, [1, 1]),
        ("dgc", {}, {}, [1, 2]),
        ("topk", {"find_unused_parameters": True}, {}, [2, 1]),
        ("dense", {"find_unused_parameters": True}, {}, [1, 1]),
        ("topk", {}, {"on_failure": "dense"}, [2, 1]),
    ],
)
@on_ranks(2)
def test_a_steady_step_takes_few_exchanges(name, ddp, keywords, counts):
    model = ddp_mlp(LAYERS, **ddp)
    assert steady_counts(model, gradhook.register(model, name, AT_ONCE[name], **keywords)) == counts


@on_ranks(2)
def test_large_messages_go_out_during_backward_with_one_agreement(tmp_path):
    model = ddp_mlp(LAYERS)
    hook = gradhook.register(model, unheld("dense", tmp_path))
    assert steady_counts(model, hook) == [1, LAYERS]
    sent = [hook.stats()["messages"]]
    model.module[0].weight.register_hook(lambda _: sent.append(hook.stats()["messages"]))
    torch.testing.assert_close(backward(model, 6), exact_mean(6, LAYERS))
    # The last two that have been handed over may still be on their lanes.
    assert sent[1] - sent[0] >= LAYERS - 3


@pytest.mark.parametrize("fault", ["trap", "bad_index"])
@on_ranks(2)
def test_falling_back_in_mid_step_averages_every_bucket(test_hooks, tmp_path, fault):
    model = ddp_mlp(LAYERS)
    options = {"fault": fault, "rank": 1, "step": 4, "parameter": 2, "gain": 2, "promises": True}
    config = unheld(test_hooks / "misbehaving.wasm", tmp_path)
    gradhook.register(model, config, options, on_failure="dense")
    for step in range(8):
        gain = 2 if step < 4 else 1
        expected = {name: gain * mean for name, mean in exact_mean(step, LAYERS).items()}
        torch.testing.assert_close(backward(model, step), expected)


@on_ranks(2)
def test_two_models_in_one_backward_may_come_in_any_order():
    models = [ddp_mlp(process_group=dist.new_group()) for _ in range(2)]
    for model in models:
        gradhook.register(model, "dense")
    for step in range(4):
        in_order = models[:: 1 - 2 * dist.get_rank()]
        for model in models:
            # After its first step, DDP's forward rebuilds the buckets with its peers.
            if step == 1:
                model.reducer._rebuild_buckets()
            model.zero_grad()
        sum(model(batch(step)).square().mean() for model in in_order).backward()
        for model in models:
            torch.testing.assert_close(gradients(model), exact_mean(step))


class Optional(torch.nn.Module):
    def __init__(self):
        super().__init__()
        layers = (torch.nn.Linear(32, 32, bias=False) for _ in range(3))
        self.first, self.middle, self.last = layers

    def forward(self, x, is_whole):
        return self.last(self.middle(self.first(x)) if is_whole else self.first(x)).square().mean()


@on_ranks(2)
def test_an_unused_gradient_that_is_a_view_of_the_bucket_stays_as_it_was(test_hooks):
    model = DDP(Optional(), find_unused_parameters=True, gradient_as_bucket_view=True)
    gradhook.register(model, test_hooks / "flawed.wasm", {"flaw": "promises_by_value"}).set_value(
        "gain", 2
    )
    model(batch(0), True).backward()
    accumulated = model.module.middle.weight.grad.clone()
    for step in range(3):
        model(batch(step), False).backward()
    assert torch.equal(model.module.middle.weight.grad, accumulated)


@on_ranks(2)
def test_a_bucket_that_one_rank_skips_in_a_steady_step_is_named(tmp_path):
    keywords = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    model = DDP(Optional(), bucket_cap_mb=0.001, **keywords)
    gradhook.register(model, unheld("dense", tmp_path))
    for step in range(4):
        model(batch(step), True).backward()
    with pytest.raises(gradhook.MismatchError, match="middle"):
        model(batch(4), dist.get_rank() == 0).backward()


class Fail(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        raise MemoryError


@on_ranks(2)
def test_buckets_of_an_abandoned_backward_do_not_touch_later_gradients(tmp_path):
    model = ddp_mlp(LAYERS)
    hook = gradhook.register(model, "dense")
    for step in range(3):
        backward(model, step)
    failing = model.module[0].register_forward_hook(lambda module, x, y: Fail.apply(y))
    with pytest.raises(MemoryError):
        backward(model, 3)
    failing.remove()
    with pytest.raises(gradhook.UsageError, match="between steps"):
        hook.save(tmp_path)
    model._update_process_group(model.process_group)
    for step in range(4, 8):
        torch.testing.assert_close(backward(model, step), exact_mean(step, LAYERS))


@on_ranks(2)
def test_on_a_gpu_a_read_does_not_hold_up_backward(standin):
    emulated_gpu.install(standin, dist.get_rank())
    model = ddp_mlp(LAYERS)
    hook = emulated_gpu.register(model, "dgc", AT_ONCE["dgc"])
    for step in range(3):
        backward(model, step)
    is_stalled, stream = ctypes.c_bool(True), hook._session.gpu.stream_handle
    emulated_gpu.driver.standin_stall_stream(ctypes.c_void_p(stream), ctypes.byref(is_stalled))
    # No read can return until backward has come to the first layer.
    model.module[0].weight.register_hook(lambda _: setattr(is_stalled, "value", False))
    assert_same_on_all_ranks(backward(model, 3))


@on_ranks(2)
def test_on_a_gpu_one_thread_launches_collectives_and_only_while_backward_waits(
    standin, test_hooks
):
    gpu = emulated_gpu.install(standin, dist.get_rank())
    model, launched = ddp_mlp(LAYERS), []
    hook = emulated_gpu.register(model, test_hooks / "misbehaving.wasm", {"when": "after_read"})
    backward(model, 0)
    before = len(gpu.collectives)

    def dawdle(gradient):
        assert hook.stats()["steps"] == 1
        hook.set_epoch(0)
        time.sleep(0.5)
        launched.append(len(gpu.collectives) - before)

    model.module[0].weight.register_hook(dawdle)
    torch.testing.assert_close(backward(model, 1), exact_mean(1, LAYERS))
    assert launched == [0] and len(gpu.collectives) - before >= LAYERS
    [launcher] = {thread for _, thread in gpu.collectives}
    assert launcher != threading.get_ident()


@on_ranks(2)
def test_on_a_gpu_groups_that_end_in_mid_step_match_the_cpu(standin, tmp_path):
    emulated_gpu.install(standin, dist.get_rank())
    on_gpu, on_cpu = ddp_mlp(LAYERS), ddp_mlp(LAYERS)
    config = unheld("powersgd", tmp_path, hold_bytes=1000)
    hook = emulated_gpu.register(on_gpu, config, POWERSGD)
    gradhook.register(on_cpu, config, POWERSGD)
    for step in range(5):
        torch.testing.assert_close(backward(on_gpu, step), backward(on_cpu, step))
    # Groups of one, two, two and one bucket.
    assert steady_counts(on_gpu, hook) == [1, 2 * 4]


SHAPES = {"a": (40, 30), "b": (30,), "c": (50, 20)}
LENGTH = 2230


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@on_ranks(2)
def test_async_steps_give_what_others_give(standin, device):
    emulated_gpu.install(standin, dist.get_rank())
    place, fetch = (torch.clone,) * 2
    if device == "cuda":
        place, fetch = emulated_gpu.upload, emulated_gpu.Tensor.read
    plain, eager = (
        gradhook.Reducer(SHAPES, "powersgd", POWERSGD, device=device, bucket_mb=0.001)
        for _ in range(2)
    )
    flats = [place(batch(step, LENGTH)) for step in range(4)]
    handles = [eager.reduce(flat, async_op=True) for flat in flats]
    for step, (flat, handle) in enumerate(zip(flats, handles, strict=True)):
        plain.reduce(expected := place(batch(step, LENGTH)))
        handle.wait()
        assert torch.equal(fetch(flat), fetch(expected))


@on_ranks(2)
def test_an_async_step_returns_before_its_peers_start():
    reducer, flat = gradhook.Reducer(SHAPES, "dense"), torch.full((LENGTH,), 2.0 * dist.get_rank())
    for turn in range(2):
        if turn == dist.get_rank():
            handle = reducer.reduce(flat, async_op=True)
        dist.barrier()
    assert reducer.stats()["steps"] == 1
    handle.wait()
    assert (flat == 1).all()


@on_ranks(2)
def test_an_async_steps_error_comes_from_every_wait_on_all_ranks():
    reducer = gradhook.Reducer(SHAPES, "dense")
    handle = reducer.reduce(torch.ones(LENGTH + dist.get_rank()), async_op=True)
    for _ in range(2):
        with pytest.raises(gradhook.UsageError, match="rank 1.*2231 elements"):
            handle.wait()


@on_ranks(2)
def test_bucket_mb_sets_the_buckets(tmp_path):
    for bucket_mb, buckets in [(None, 1), (0.004, 2), (1e-9, 3), (float("inf"), 1)]:
        reducer = gradhook.Reducer(SHAPES, unheld("dense", tmp_path), bucket_mb=bucket_mb)
        reducer.reduce(torch.ones(LENGTH))
        assert reducer.stats()["messages"] == buckets
    for bad in [0, -1, float("nan"), "25", True]:
        with pytest.raises(gradhook.UsageError, match="bucket_mb must be a positive number"):
            gradhook.Reducer(SHAPES, "dense", bucket_mb=bad)
    reducer = gradhook.Reducer(SHAPES, "dense", bucket_mb=[0.004, 25][dist.get_rank()])
    with pytest.raises(gradhook.MismatchError, match="the same buckets"):
        reducer.reduce(torch.ones(LENGTH))
