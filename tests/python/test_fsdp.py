"""`fully_shard` on two replicas of two shards."""

import os

import gradhook
import models
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hsdp import HAS_2D_ROUTE, Net, backward, mesh, sharded, shards, whole
from models import AT_ONCE, CONSERVING_DGC, POWERSGD, batch, unheld
from ranks import assert_same_on_all_ranks, on_ranks, warnings
from torch.distributed._composable.replicate import replicate
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

native = pytest.mark.skipif(not HAS_2D_ROUTE, reason="this PyTorch has only the 1-D route")


def twins(on, hook="dense", make=Net, **keywords):
    ours, stock = (sharded(on, make(), **keywords) for _ in "12")
    return ours, stock, gradhook.register(ours, hook)


@native
@on_ranks(4)
def test_dense_gives_stock_gradients_and_holds_messages_across_units(tmp_path):
    on = mesh()
    for hook, messages in [("dense", 1), (unheld("dense", tmp_path), 4)]:
        ours, stock, registered = twins(on, hook)
        for step, uses_all in enumerate([True, True, False, True, True]):
            ours.uses_all = stock.uses_all = uses_all
            before = registered.stats()
            result = backward(ours, step)
            torch.testing.assert_close(result, backward(stock, step), rtol=0, atol=0)
        after = registered.stats()
        assert (after["steps"], after["messages"] - before["messages"]) == (5, messages)
        assert after["sent_bytes"] - before["sent_bytes"] == sum(g.nbytes for g in result.values())


@native
@on_ranks(4)
def test_mixed_precision_and_other_divisors():
    on, half, brain = mesh(), torch.float16, torch.bfloat16
    for dtypes, divisor in [
        ((brain, None), None),
        ((brain, brain), None),
        ((half, half), None),
        ((None, None), 8),
    ]:
        ours, stock, _ = twins(on, mp_policy=MixedPrecisionPolicy(*dtypes))
        for module in [*ours.modules(), *stock.modules()]:
            if divisor and isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)
                module.set_gradient_divide_factor(divisor)
        torch.testing.assert_close(backward(ours, 0, 64), backward(stock, 0, 64), rtol=0, atol=2e-7)


@native
@on_ranks(4)
def test_gradients_are_reduced_in_the_dtype_that_fsdp2_reduces_in():
    on, half, brain, full = mesh(), torch.float16, torch.bfloat16, torch.float32

    def error(dtype, size, grad_dtypes, where=on, then=None, hook=None, **keywords):
        torch.manual_seed(0)
        inputs = (size * torch.rand(8, 4, 1, 64)).to(dtype)
        model = torch.nn.Linear(64, 8, dtype=dtype)
        model.weight.grad_dtype, model.bias.grad_dtype = grad_dtypes
        fully_shard(model, mesh=where)
        registered = hook and gradhook.register(model, hook, **keywords)
        if then:
            model.weight.grad_dtype = then
        for part in range(8):
            model.set_requires_gradient_sync(part == 7)
            model(inputs[part, dist.get_rank()]).sum().backward()
        assert not hook or registered.stats()["steps"] == (0 if then else 1)
        exact = inputs.double().sum(0).mean(0).expand(8, 64)
        return models.relative_error(model.weight.grad.full_tensor(), exact)

    one_d = {"where": on["shard"], "replicate_group": on.get_group("replicate")}
    for case in (brain, 1, (full, full)), (brain, 1, (full, brain)), (half, 2e4, (full, None)):
        assert error(*case) < 1e-6
        assert error(*case, hook="dense") < 1e-6 and error(*case, hook="dense", **one_d) < 1e-6
    assert error(brain, 1, (brain, brain), then=full, hook="dense") < 1e-6


@native
@on_ranks(4)
def test_accumulation_in_each_way():
    ours, stock, hook = twins(mesh())
    for setter in ["set_requires_gradient_sync", "set_requires_all_reduce", "set_is_last_backward"]:
        for model in ours, stock:
            model.zero_grad()
            for step in range(3):
                getattr(model, setter)(step == 2)
                model(batch(step)).square().mean().backward()
        torch.testing.assert_close(shards(ours), shards(stock))
    assert hook.stats()["steps"] == 1 + 1 + 3


@native
@on_ranks(4)
def test_activation_checkpointing_and_compile():
    def checkpointed():
        model = Net()
        for index, kind in enumerate(CheckpointImpl):
            model.blocks[index] = checkpoint_wrapper(model.blocks[index], kind)
        return model

    def compiled():
        model = Net()
        model.blocks[1].compile(backend="aot_eager")
        return model

    on = mesh()
    for make in checkpointed, compiled:
        ours, stock = (sharded(on, make()) for _ in "12")
        runner = torch.compile(ours, backend="eager") if make is compiled else ours
        hook = gradhook.register(runner, "dense")
        for step in range(2):
            backward(runner, step)
            torch.testing.assert_close(shards(ours), backward(stock, step))
        assert hook.stats()["steps"] == 2 and '"blocks.1.up.bias"' in hook.state_dict()["gradhook"]


@native
@on_ranks(4)
def test_a_chunked_loss_a_part_of_a_model_and_manual_finalization():
    class Chunked(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.norm, self.head = models.mlp(3)[::2]

        def forward(self, inputs):
            return self.norm(self.body(inputs))

    def chunked():
        model = Chunked()
        fully_shard([model.norm, model.head], mesh=on)
        return fully_shard(model, mesh=on)

    on = mesh()
    ours, stock = chunked(), chunked()
    gradhook.register(ours, "dense")
    for model in ours, stock:
        detached = (hidden := model(batch(0))).detach().requires_grad_()
        for chunk in detached.chunk(4):
            model.head(chunk).square().mean().backward()
        hidden.backward(detached.grad)
    torch.testing.assert_close(shards(ours), shards(stock))

    ours, stock = sharded(on), sharded(on)
    hook = gradhook.register(ours.blocks, "dense")
    torch.testing.assert_close(backward(ours, 0), backward(stock, 0))
    assert hook.stats()["steps"] == 1

    ours, stock, hook = twins(on)
    for model in ours, stock:
        model.set_manual_backward_finalization(True)
        model(batch(0)).square().mean().backward()
        model.finalize_backward()
    torch.testing.assert_close(shards(ours), shards(stock))
    hook.state_dict()


@native
@on_ranks(4)
def test_a_killed_rank_fails_all_the_others():
    model = sharded(mesh())
    gradhook.register(model, "powersgd", POWERSGD)
    for step in range(3):
        backward(model, step)
    dist.barrier()
    if dist.get_rank() < 3:
        # Its own node misses it in FSDP2's all-gather.
        with pytest.raises(RuntimeError if dist.get_rank() == 2 else gradhook.TransportError):
            backward(model, 3)


@native
@on_ranks(4)
def test_a_residual_is_paid_out_if_its_shard_is_too_thin_to_compress(tmp_path):
    policy = "powersgd", POWERSGD | {"matrix_approximation_rank": 6}
    hook = gradhook.register(model := models.ddp_mlp(1), *policy)
    models.backward(model, 0)
    hook.save(tmp_path)
    owed = models.mean_residuals(hook)["0.weight"]
    gradhook.register(model := fully_shard(models.mlp(1), mesh=mesh()), *policy).load(tmp_path)
    backward(model, 0, 0.0)
    assert owed.norm() > 0
    # With no gradient to go by, a share is what ends the payout in 500 steps.
    torch.testing.assert_close(500 * whole(model)["0.weight"], owed)


@native
@on_ranks(4)
def test_what_reads_gradients_during_backward_gets_them_whole():
    (ours, stock, hook), seen = (
        twins(mesh(), mp_policy=MixedPrecisionPolicy(torch.half, torch.half)),
        [],
    )
    weight = ours.blocks[1].up.weight
    weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.to_local().clone()))
    for step in range(2):
        expected = backward(stock, step, 64)
        torch.testing.assert_close(backward(ours, step, 64), expected, rtol=0, atol=2e-7)
        torch.testing.assert_close(seen.pop(), expected["blocks.1.up.weight"], rtol=0, atol=2e-7)
    assert hook.stats()["steps"] == 2


@native
@on_ranks(4)
def test_each_hook_gets_the_replicas_shards_as_matrices_under_their_names():
    on = mesh()
    replicas, one_replica = on.get_group("replicate"), sharded(on["shard"])
    for name, options in AT_ONCE.items():
        if name == "powersgd-batched":
            continue  # Its matrix is a bucket, and a Reducer can't be given FSDP2's.
        model = sharded(on)
        hook = gradhook.register(model, name, options)
        for step in range(3):
            inputs = {key: g for key, g in backward(one_replica, step).items() if g.numel()}
            if step == 0:
                shapes = {key: g.shape for key, g in inputs.items()}
                reference = gradhook.Reducer(shapes, name, options, replicas)
            reference.reduce(flat := torch.cat([g.flatten() for g in inputs.values()]))
            result = backward(model, step)
            found = torch.cat([result[key].flatten() for key in inputs])
            assert_same_on_all_ranks(found, replicas)
            if name != "int8":  # Where its blocks go depends on the buckets.
                torch.testing.assert_close(
                    found, flat, msg=lambda text, name=name: f"{name}: {text}"
                )
        assert hook.state_dict().keys() == reference.state_dict().keys()


@on_ranks(4)
def test_the_route_through_a_one_d_mesh():
    on = mesh()
    for dtype in None, torch.float16:
        ours, policy = Net(), MixedPrecisionPolicy(dtype, dtype)
        ours.first.weight.data += on.get_local_rank("replicate")
        ours, stock = sharded(on["shard"], ours, mp_policy=policy), sharded(on, mp_policy=policy)
        gradhook.register(ours, "dense", replicate_group=on.get_group("replicate"))
        torch.testing.assert_close(
            backward(ours, 0, 64), backward(stock, 0, 64), rtol=1e-3, atol=1e-6
        )


@native
@on_ranks(4)
def test_a_fault_or_an_overflow_in_one_shard_reaches_all_ranks(test_hooks):
    on = mesh()
    model = sharded(on)
    gradhook.register(model, "powersgd", POWERSGD)
    for rank in range(4):
        model.zero_grad()
        loss = model(batch(rank)).square().mean()
        if dist.get_rank() == rank:
            # The gate's one row is in the first shard alone.
            model.blocks[1].unshard()
            bias = model.blocks[1].gate.bias
            handle = bias.register_hook(lambda gradient: gradient * torch.inf)
        else:
            model.blocks[1].unshard()
        loss.backward()
        assert not all(g.isfinite().all() for g in shards(model).values())
        if dist.get_rank() == rank:
            handle.remove()
        assert all(g.isfinite().all() for g in backward(model, rank).values())

    # Only the first shard has so many parameters.
    options = {"fault": "trap", "rank": 1, "step": 1, "parameter": 14}
    model, falls_back, stock = sharded(on), sharded(on), sharded(on)
    gradhook.register(model, test_hooks / "misbehaving.wasm", options)
    gradhook.register(
        falls_back, test_hooks / "misbehaving.wasm", options | {"gain": 2}, on_failure="dense"
    )
    backward(model, 0), backward(falls_back, 0)
    with pytest.raises(gradhook.HookError, match="on rank 2 at step 1") as caught:
        backward(model, 1)
    assert_same_on_all_ranks(str(caught.value))
    torch.testing.assert_close(backward(falls_back, 1), backward(stock, 1))


@native
@on_ranks(4)
def test_replicas_that_use_different_parameters_are_told_so():
    on = mesh()
    model = sharded(on)
    gradhook.register(model, "dense")
    for step in range(3):
        backward(model, step)
    model.uses_all = on.get_local_rank("replicate") == 0
    with pytest.raises(gradhook.MismatchError, match="same buckets") as caught:
        backward(model, 3)
    assert_same_on_all_ranks(str(caught.value))


def pay_out(model, hook):
    """The mean residual, whole, which `dense` adds to its first result."""
    hook.swap("dense", spread_over=1)
    if isinstance(model, DistributedDataParallel):
        return models.backward(model, 0, 0.0)
    backward(model, 0, 0.0)
    return whole(model)


@native
@on_ranks(4)
def test_checkpoints_keep_the_mean_residual_between_meshes_and_ddp(tmp_path):
    square, tall = mesh(2), mesh(4)

    def start(kind, policy):
        if kind in ("ddp", "nodes"):
            keywords = {"between": "nodes", "ranks_per_node": 2} if kind == "nodes" else {}
            model = DistributedDataParallel(Net())
            return model, gradhook.register(model, *policy, **keywords), models.backward
        model = sharded(square if kind == "square" else tall)
        return model, gradhook.register(model, *policy), backward

    pairs = [
        ("square", "tall"),
        ("square", "ddp"),
        ("ddp", "square"),
        ("nodes", "square"),
        ("square", "nodes"),
    ]
    policies = [("powersgd", POWERSGD), ("dgc", CONSERVING_DGC)] * 3
    for (first, second), policy in zip(pairs, policies, strict=False):
        model, hook, step = start(first, policy)
        step(model, 0), step(model, 1)
        folder = tmp_path / f"{first}-{second}"
        hook.save(folder / "own")
        dcp.save({"hook": hook}, checkpoint_id=folder / "dcp")
        expected = pay_out(model, hook)
        assert expected["blocks.0.up.weight"].norm() > 0
        model, hook, _ = start(second, policy)
        dcp.load({"hook": hook}, checkpoint_id=folder / "dcp")
        through_dcp = hook.state_dict()
        hook.load(folder / "own")
        assert all(g.equal(through_dcp[key]) for key, g in hook.state_dict().items() if "/" in key)
        torch.testing.assert_close(pay_out(model, hook), expected)

    (model, hook, _), (resumed, other, _) = (start("square", policies[0]) for _ in "12")
    backward(model, 0)
    dcp.save({"hook": hook}, checkpoint_id=tmp_path / "same")
    dcp.load({"hook": other}, checkpoint_id=tmp_path / "same")
    torch.testing.assert_close(backward(resumed, 1), backward(model, 1), rtol=0, atol=0)


@native
@on_ranks(4)
def test_refusals_and_warnings():
    on, tall, logged = mesh(), mesh(4), warnings()

    def refused(model, kind, words, **keywords):
        with pytest.raises(kind, match=words) as caught:
            gradhook.register(model, "dense", **keywords)
        assert_same_on_all_ranks(str(caught.value))

    refused(sharded(on["shard"]), gradhook.UsageError, r"no replicas.*\(replicate, shard\)")
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    words = r'init_device_mesh\("cpu", \(2, 2\), .* 2 x 80 GiB fit 7.16 billion.* has 8.09e-06'
    refused(sharded(mesh(1)), gradhook.UsageError, words)
    refused(sharded(on), gradhook.UsageError, "between its replicas", between="ranks")
    refused(sharded(on), gradhook.UsageError, "replicas already", replicate_group=dist.group.WORLD)
    odd_one = sharded(tall if dist.get_rank() == 3 else on)
    refused(odd_one, gradhook.MismatchError, "rank 3 has a mesh of 4 replicas by 1 shards")
    wrong_group = on.get_group("shard" if dist.get_rank() == 1 else "replicate")
    refused(
        sharded(on["shard"]),
        gradhook.UsageError,
        "on rank 1: replicate_group has",
        replicate_group=wrong_group,
    )
    across = dist.DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=on.mesh_dim_names)
    refused(
        sharded(across if dist.get_rank() == 3 else on), gradhook.MismatchError, "mesh of rank 3 "
    )

    model = Net()
    fully_shard(model.blocks, mesh=on)
    refused(model, gradhook.UsageError, "doesn't manage 3 .*`first.weight`.*on the whole model")
    replicate(model.first), replicate(model.sometimes)
    gradhook.register(model, "dense")
    refused(model, gradhook.UsageError, "already has a custom all-reduce")

    ours, stock, _ = twins(on)
    ours.first.bias.requires_grad_(), stock.first.bias.requires_grad_()
    torch.testing.assert_close(backward(ours, 0), backward(stock, 0))
    assert "frozen at register" in logged()

    del FSDPModule.set_custom_all_reduce
    refused(sharded(on), gradhook.UsageError, "replicate_group=")


@native
@on_ranks(4)
def test_two_models_on_parts_of_the_job():
    whole_mesh = dist.device_mesh.init_device_mesh(
        "cpu", (2, 2, 1), mesh_dim_names=("stage", "replicate", "shard")
    )
    ours, stock, _ = twins(whole_mesh["replicate", "shard"])
    torch.testing.assert_close(backward(ours, 0), backward(stock, 0))
