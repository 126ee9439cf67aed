"""DDP and HSDP on a model whose layers are also split over tensor-parallel ranks."""

import json

import gradhook
import layouts
import pytest
import torch
import torch.distributed as dist
from hsdp import HAS_2D_ROUTE
from layouts import COPIES, Layout, Net, local, mesh, tensor_parallel
from models import AT_ONCE, POWERSGD, total
from ranks import assert_same_on_all_ranks, on_ranks
from torch.distributed._composable.replicate import replicate
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform
from torch.nn.parallel import DistributedDataParallel

BATCHED = "powersgd-batched", AT_ONCE["powersgd-batched"]
MAKERS = [layouts.ddp_tensor, layouts.ONE_D["hsdp_1d_tensor"]]
MAKERS += [layouts.hsdp_tensor] if HAS_2D_ROUTE else []


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def on_mesh(model, weights, **keywords):
    on = mesh(replicate=2, tensor=2)
    groups = on.get_group("replicate"), on.get_group("tensor")
    return Layout(model, weights, on.get_local_rank("replicate"), *groups, keywords)


@on_ranks(4)
def test_every_hook_gives_copies_one_result():
    for make in MAKERS[0], MAKERS[-1]:
        hook = (layout := make()).register("dense")
        for name, options in AT_ONCE.items():
            hook.swap(name, options)
            for step in range(2):
                layout.assert_equal_where_held_twice(layout.backward(step))


@on_ranks(4)
def test_the_gradient_is_conserved():
    for make in MAKERS:
        ours, exact = make(), layouts.ddp_tensor()
        hook = ours.register(*BATCHED)
        results = [ours.backward(step) for step in range(3)]
        expected = [exact.backward(step) for step in range(3)]
        assert not torch.allclose(results[0]["first.weight"], expected[0]["first.weight"])
        hook.swap("dense", spread_over=1)
        results.append(ours.backward(0, 0.0))
        torch.testing.assert_close(total(results), total(expected), rtol=0, atol=1e-6)


@on_ranks(4)
def test_an_overflow_or_a_fall_back_in_one_group_keeps_copies_equal(test_hooks):
    for make in MAKERS:
        layout = make()
        layout.register(*BATCHED)
        if dist.get_rank() == 3:
            weight = layout.weights["up.weight"]
            if make is not layouts.ddp_tensor:
                layout.model.up.unshard()
                weight = layout.model.up.weight
            handle = weight.register_hook(lambda gradient: gradient * torch.inf)
        assert not all(each.isfinite().all() for each in layout.backward(0).values())
        if dist.get_rank() == 3:
            handle.remove()
        layout.assert_equal_where_held_twice(result := layout.backward(1))
        assert all(each.isfinite().all() for each in result.values())

        layout, step = make(), 1 if dist.get_rank() % 2 else 99
        options = {"fault": "trap", "rank": 1, "step": step, "gain": 2}
        layout.register(test_hooks / "misbehaving.wasm", options, on_failure="dense")
        for step in range(3):
            layout.assert_equal_where_held_twice(layout.backward(step))


@on_ranks(4)
def test_each_rank_resumes_with_its_own_part_and_no_other(tmp_path):
    for number, make in enumerate(MAKERS):
        (layout := make()).backward(0)
        hook = layout.register("powersgd", POWERSGD)
        layout.backward(0)
        hook.save(folder := tmp_path / str(number))
        state, expected = hook.state_dict(), layout.backward(1)
        hook = (layout := make()).register("powersgd", POWERSGD)
        hook.load(folder)
        assert_equal(layout.backward(1), expected)

        own = layout.tensor.rank()
        words = f"has part {2 - own} of 2 along axis . of .*this rank has part {1 + own} of 2"
        with pytest.raises(gradhook.CheckpointError, match=words):
            hook.load(folder / f"tensor-{1 - own}")
        hook.load(folder / f"tensor-{own}")
        assert_equal(layout.backward(1), expected)

        # Earlier releases didn't say which part they had.
        del (header := json.loads(state["gradhook"]))["tensor_parts"]
        hook.load_state_dict(state | {"gradhook": json.dumps(header)})
        assert_equal(layout.backward(1), expected)


@on_ranks(4)
def test_compare_and_layers_cover_split_parameters(tmp_path):
    for make in MAKERS:
        ours, twin = make(), make()
        hook = ours.register(*BATCHED, measure_every=1)
        twin.register(*BATCHED, measure_every=1)
        ours.backward(0), twin.backward(0)

        def run_backward(model=ours.model):
            model(torch.ones(2, 4, 32).cumsum(2).cos()).square().mean().backward()

        dense, int8 = hook.compare(run_backward, ["int8"], steps=3)
        assert dense["error"] < 1e-6 < int8["error"] < 0.05
        assert_equal(ours.backward(1), twin.backward(1))
        assert hook.layers().keys() == ours.weights.keys()


@on_ranks(4)
def test_ddp_on_a_sub_group_and_replicate():
    on = mesh(replicate=2, tensor=2)
    _pre_dp_module_transform(inner := tensor_parallel(on["tensor"]))
    on_group = DistributedDataParallel(inner, process_group=on.get_group("replicate"))
    replicated = replicate(tensor_parallel(on["tensor"]), device_mesh=on["replicate"])
    for model, module in (on_group, inner), (replicated, replicated):
        gradhook.register(model, *BATCHED)
        layout = on_mesh(model, dict(module.named_parameters()))
        for step in range(2):
            layout.assert_equal_where_held_twice(layout.backward(step))


def split_by_hand():
    """Each tensor-parallel rank has its own `up` and `down`, as plain tensors."""
    on, model = mesh(replicate=2, tensor=2), Net()
    torch.manual_seed(on.get_local_rank("tensor"))
    model.up.reset_parameters(), model.down.reset_parameters()
    model = DistributedDataParallel(model, process_group=on.get_group("replicate"))
    for name, weight in model.module.named_parameters():
        if name in COPIES:
            dist.broadcast(weight.data, group=on.get_group("tensor"), group_src=0)
    return on_mesh(model, dict(model.module.named_parameters()))


@on_ranks(4)
def test_layers_that_are_split_by_hand():
    ours, stock = split_by_hand(), split_by_hand()
    for words, keywords in [
        ("needs copies=", {"tensor_group": ours.tensor}),
        ("pass tensor_group=", {"copies": ["first.*"]}),
        ("averaged over", {"tensor_group": ours.replicas, "copies": []}),
        ("`nrom.\\*` in copies matches no", {"tensor_group": ours.tensor, "copies": ["nrom.*"]}),
        ("`up.weight` is taken for a copy", {"tensor_group": ours.tensor, "copies": ["*"]}),
    ]:
        with pytest.raises(gradhook.UsageError, match=words):
            ours.register("dense", **keywords)
    ours.register("dense", tensor_group=ours.tensor, copies=COPIES)
    ours.assert_equal_where_held_twice(result := ours.backward(0))
    torch.testing.assert_close(result["up.weight"], stock.backward(0)["up.weight"])


@on_ranks(4)
def test_plain_tensors_that_differ_are_not_taken_for_copies():
    for make in MAKERS:
        layout = make()
        local(layout.weights["first.weight"]).data.mul_(-1 if layout.tensor.rank() else 1)
        with pytest.raises(gradhook.UsageError, match=r"`first.weight`.*copies=") as caught:
            layout.register("dense")
        assert_same_on_all_ranks(str(caught.value))
        layout.register("dense", copies=["experts.*"])


@pytest.mark.skipif(not HAS_2D_ROUTE, reason="this PyTorch has only the 1-D route")
@on_ranks(8)
def test_three_dimensions_and_results_that_are_read_during_backward():
    for reads_early in False, True:
        ours, stock = layouts.hsdp_tensor(), layouts.hsdp_tensor()
        if reads_early:
            ours.weights["up.weight"].register_post_accumulate_grad_hook(lambda _: None)
        hook = ours.register("dense")
        torch.testing.assert_close(ours.backward(0), stock.backward(0))
        hook.swap(*BATCHED)
        ours.assert_equal_where_held_twice(ours.backward(1))
