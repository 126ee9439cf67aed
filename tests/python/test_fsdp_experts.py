"""`fully_shard` units on meshes of their own."""

import gradhook
import layouts
import pytest
import torch
import torch.distributed as dist
from hsdp import HAS_2D_ROUTE
from layouts import Layout, Net, local, mesh, with_split_experts
from models import POWERSGD
from ranks import on_ranks
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

pytestmark = pytest.mark.skipif(not HAS_2D_ROUTE, reason="this PyTorch has only the 1-D route")


def finish(model, on, **keywords):
    fully_shard(model, mesh=on, **keywords)
    return Layout(model, dict(model.named_parameters()), dist.get_rank(), None)


def experts_of_each_rank():
    """Plain tensors, which nothing says are different."""
    model, sparse = Net(), mesh(replicate=2, expert_shard=1, expert=2)
    model.experts.weight.data.mul_(1 + sparse.get_local_rank("expert"))
    fully_shard(model.experts, mesh=sparse["replicate", "expert_shard"])
    return finish(model, mesh(replicate=2, shard=2))


def experts_without_replicas():
    fully_shard((model := Net()).experts, mesh=mesh(shard=4))
    return finish(model, mesh(replicate=2, shard=2))


def two_meshes_in_one_unit():
    from torch.distributed.fsdp._fully_shard._fsdp_common import HSDPMeshInfo, ShardPlacementResult

    sparse = mesh(replicate=2, expert_shard=1, expert=2)
    info = HSDPMeshInfo(sparse["replicate", "expert_shard"], shard_mesh_dim=1, replicate_mesh_dim=0)

    def place(weight):
        return ShardPlacementResult(Shard(0), info) if weight.ndim == 3 else None

    on = mesh(replicate=2, shard=2)
    return finish(with_split_experts(sparse), on, shard_placement_fn=place)


MAKERS = [
    layouts.experts,
    layouts.experts_with_fewer_replicas,
    experts_of_each_rank,
    experts_without_replicas,
    two_meshes_in_one_unit,
]


@on_ranks(4)
def test_dense_gives_stock_gradients_and_each_element_crosses_once():
    for make in MAKERS:
        for reads_early in False, True:
            ours, stock = make(), make()
            if reads_early:
                ours.weights["up.weight"].register_post_accumulate_grad_hook(lambda _: None)
            hook = ours.register("dense")
            for step in range(2):
                torch.testing.assert_close(ours.backward(step), stock.backward(step))
        sizes = {name: each.numel() for name, each in Net().named_parameters()}
        times = {experts_of_each_rank: 2, experts_without_replicas: 0}.get(make, 1)
        sizes["experts.weight"] *= times
        dist.all_reduce(sent := torch.tensor(hook.stats()["dense_bytes"]))
        # Two steps of two replicas, in float32.
        assert sent == 2 * 2 * 4 * sum(sizes.values()), make.__name__

    ours, stock = layouts.experts(is_one_d=True), layouts.experts()
    ours.register("dense")
    torch.testing.assert_close(ours.backward(0), stock.backward(0))


def pay_out(layout, hook):
    hook.swap("dense", spread_over=1)
    layout.backward(0, 0.0)
    return {name: each.grad for name, each in layout.weights.items()}


def save_residual(layout, folder):
    hook = layout.register("topk")
    layout.backward(0), layout.backward(1)
    hook.save(folder)
    return pay_out(layout, hook)


def load_residual(layout, folder):
    (hook := layout.register("topk")).load(folder)
    return pay_out(layout, hook)


def whole(gradients):
    return {name: getattr(g, "full_tensor", g.clone)() for name, g in gradients.items()}


@on_ranks(4)
def test_checkpoints_keep_each_experts_residual_in_other_layouts(tmp_path):
    makers = [layouts.experts, layouts.experts_with_fewer_replicas, layouts.hsdp, layouts.ddp]
    for number, (first, second) in enumerate(zip(makers, [*makers[1:], makers[0]], strict=True)):
        owed = whole(save_residual(first(), tmp_path / str(number)))
        assert all(each.norm() > 0 for each in owed["experts.weight"])
        torch.testing.assert_close(whole(load_residual(second(), tmp_path / str(number))), owed)

    owed = save_residual(experts_of_each_rank(), tmp_path / "stacked")
    paid = load_residual(experts_of_each_rank(), tmp_path / "stacked")
    torch.testing.assert_close(local(paid["experts.weight"]), local(owed["experts.weight"]))


@on_ranks(8)
def test_experts_that_are_cut_along_two_axes(tmp_path):
    def make():
        sparse = mesh(replicate=2, expert_shard=2, expert=2)
        model, inner = with_split_experts(sparse), sparse["replicate", "expert_shard"]
        fully_shard(model.experts, mesh=inner, shard_placement_fn=lambda _: Shard(1))
        return finish(model, mesh(replicate=2, shard=4))

    owed = whole(save_residual(make(), tmp_path / "two"))
    torch.testing.assert_close(whole(load_residual(layouts.experts(), tmp_path / "two")), owed)
    owed = whole(save_residual(layouts.ddp(), tmp_path / "ddp"))
    torch.testing.assert_close(whole(load_residual(make(), tmp_path / "ddp")), owed)


@on_ranks(4)
def test_compare_leaves_the_job_as_it_was():
    for make in layouts.experts_with_fewer_replicas, two_meshes_in_one_unit:
        ours, twin = make(), make()
        hook, _ = ours.register("powersgd", POWERSGD), twin.register("powersgd", POWERSGD)
        ours.backward(0), twin.backward(0)
        dense, int8 = hook.compare(lambda ours=ours: ours.backward(5), ["int8"], steps=3)
        assert dense["error"] < 1e-6 < int8["error"] < 0.05
        torch.testing.assert_close(ours.backward(1), twin.backward(1), rtol=0, atol=0)


@on_ranks(4)
def test_meshes_whose_replicas_cross_are_refused():
    across = dist.DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("replicate", "shard"))
    fully_shard((model := Net()).experts, mesh=across)
    with pytest.raises(gradhook.UsageError, match="Experts on the mesh.*same first, replicate"):
        finish(model, mesh(replicate=2, shard=2)).register("dense")
