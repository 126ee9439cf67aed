"""DDP's first step, in which the whole model is one bucket, is reduced in pieces."""

import gc
import itertools

import emulated_gpu
import gradhook
import pytest
import torch
import torch.distributed as dist
from models import AT_ONCE, POWERSGD, backward, batch, ddp_mlp, exact_mean, mlp, unheld
from ranks import assert_same_on_all_ranks, on_ranks
from scenarios import Branches
from torch import nn
from torch.nn.parallel import DistributedDataParallel

LAYERS = 6
# Each layer of `mlp` just fills a bucket.
ONE_LAYER = 4 * (32 * 32 + 32) / 2**20


def messages_by_step(model, hook, steps=3):
    totals = [0]
    for step in range(steps):
        backward(model, step)
        totals.append(hook.stats()["messages"])
    return [later - earlier for earlier, later in itertools.pairwise(totals)]


@on_ranks(2)
def test_scratch_memory_follows_the_cap_and_not_the_model(standin, tmp_path):
    gpu = emulated_gpu.install(standin, dist.get_rank())
    width, cap, peaks = 256, 2**18, {}
    for layers in [4, 16]:
        model = DistributedDataParallel(mlp(layers, width), bucket_cap_mb=cap / 2**20)
        gc.collect()  # Or the last hook could be freed in mid-step.
        before = emulated_gpu.bytes_in_use()
        hook, gpu.peak = emulated_gpu.register(model, unheld("int8", tmp_path)), 0
        model(batch(0, 8, width)).square().mean().backward()
        state = sum(value.nbytes for value in hook.state_dict().values() if torch.is_tensor(value))
        peaks[layers] = gpu.peak - before - hook.stats()["dense_bytes"] - state
        del model, hook
    assert 0 < peaks[16] <= peaks[4] + cap, peaks


@on_ranks(2)
def test_only_the_first_step_is_cut(tmp_path):
    for cap, buckets in [(ONE_LAYER, LAYERS), (2 * ONE_LAYER, LAYERS // 2), (25, 1)]:
        model = ddp_mlp(LAYERS, bucket_cap_mb=cap)
        assert (
            messages_by_step(model, gradhook.register(model, unheld("bf16", tmp_path)))
            == [buckets] * 3
        )


@pytest.mark.parametrize("keywords", [{}, {"find_unused_parameters": True}])
@on_ranks(2)
def test_steady_buckets_stay_whole_though_they_pass_the_cap(keywords, tmp_path):
    module = nn.Sequential(*(nn.Linear(*sizes) for sizes in [(32, 5), (5, 300), (300, 2), (2, 70)]))
    model = DistributedDataParallel(module, bucket_cap_mb=0.002, **keywords)
    steady = messages_by_step(model, gradhook.register(model, unheld("bf16", tmp_path)))[-1]
    assert steady == len(model.reducer._get_zeros_like_grad_buckets()) > 1


@on_ranks(2)
def test_ranks_with_different_caps_follow_rank_0_as_ddp_does(tmp_path):
    model = ddp_mlp(LAYERS, bucket_cap_mb=ONE_LAYER * (2 - dist.get_rank()))
    assert (
        messages_by_step(model, gradhook.register(model, unheld("bf16", tmp_path)))
        == [LAYERS // 2] * 3
    )


@pytest.mark.parametrize("layer", [0, LAYERS - 1])
@on_ranks(2)
def test_an_overflow_in_any_piece_skips_the_step_on_all_ranks(layer):
    model, scaler = ddp_mlp(LAYERS), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    hook = gradhook.register(model, "powersgd", POWERSGD, scaler=scaler)
    if dist.get_rank() == 1:
        model.module[2 * layer].weight.register_hook(lambda gradient: gradient / 0)
    scaler.scale(model(batch(0)).square().mean()).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2
    torch.testing.assert_close(model.module.state_dict(), mlp(LAYERS).state_dict(), rtol=0, atol=0)
    state = [value for value in hook.state_dict().values() if torch.is_tensor(value)]
    assert state and all(value.isfinite().all() for value in state)


@on_ranks(2)
def test_each_piece_knows_its_own_unused_parameters():
    # With a static graph, the first bucket is the whole model though some parameters are unused.
    model = DistributedDataParallel(Branches(), bucket_cap_mb=ONE_LAYER, static_graph=True)
    hook = gradhook.register(model, "topk")
    model(batch(0), 1 + dist.get_rank()).backward()
    seen = {key.split("/")[0] for key in hook.state_dict()} - {"gradhook"}
    assert seen == {name for name, _ in model.module.named_parameters() if "branches.0" not in name}


@on_ranks(2)
def test_a_rank_with_no_data_at_all_shadows_the_pieces():
    model = ddp_mlp(LAYERS)
    gradhook.register(model, "dense")
    with model.join():
        if dist.get_rank() == 0:
            halves = {name: own / 2 for name, own in backward(mlp(LAYERS), 0).items()}
            torch.testing.assert_close(backward(model, 0), halves, rtol=0, atol=0)


@on_ranks(2)
def test_a_bucket_that_one_rank_refuses_fails_all_ranks():
    model = ddp_mlp(LAYERS)
    gradhook.register(model, "dense")
    model._divide_by_initial_world_size = dist.get_rank() == 0
    with pytest.raises(gradhook.UsageError, match="rank 1.*leave it True") as raised:
        backward(model, 0)
    assert_same_on_all_ranks(str(raised.value))


@on_ranks(2)
def test_a_hook_that_fails_falls_back_for_every_piece(test_hooks):
    model, options = ddp_mlp(LAYERS), {"fault": "panic", "rank": 1, "step": 0, "gain": 2}
    gradhook.register(model, test_hooks / "misbehaving.wasm", options, on_failure="dense")
    torch.testing.assert_close(backward(model, 0), exact_mean(0, LAYERS))


@pytest.mark.parametrize("name", ["powersgd", "topk", "dgc"])
@on_ranks(2)
def test_a_resumed_job_has_the_same_bits_in_its_first_step(name):
    """A sum of two ranks' values has only one order, so the layout changes nothing."""
    model, resumed = ddp_mlp(LAYERS), ddp_mlp(LAYERS)
    hook, new_hook = (gradhook.register(each, name, AT_ONCE[name]) for each in (model, resumed))
    for step in range(3):
        backward(model, step)
    new_hook.load_state_dict(hook.state_dict())
    for step in range(3, 5):
        torch.testing.assert_close(backward(resumed, step), backward(model, step), rtol=0, atol=0)
