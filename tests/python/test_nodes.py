"""DDP and `Reducer` with between="nodes", on four ranks in two nodes."""

import os
import time

import gradhook
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from emulated_gpu import install
from emulated_gpu import register as register_on_gpu
from emulated_weights import mirror
from models import (
    AT_ONCE,
    POWERSGD,
    backward,
    batch,
    ddp_mlp,
    exact_mean,
    gradients,
    mean_residuals,
    mlp,
    unheld,
)
from ranks import assert_same_on_all_ranks, gathered, on_ranks, run, warnings
from torch.nn.parallel import DistributedDataParallel

NODES = {"between": "nodes", "ranks_per_node": 2}
UNEQUAL_NODES = {"between": "nodes", "ranks_per_node": 3}


@on_ranks(4)
def test_dense_gives_ddps_gradients_and_every_hook_identical_replicas(tmp_path):
    for hook in ["dense", unheld("dense", tmp_path)]:
        model = ddp_mlp()
        registered = gradhook.register(model, hook, **NODES)
        for step in range(4):
            torch.testing.assert_close(backward(model, step), exact_mean(step))
    stats, whole = registered.stats(), 4 * 4 * 3 * (32 * 32 + 32)
    dist.all_reduce(in_all := torch.tensor(stats["link_bytes"]))
    assert in_all == 2 * whole and stats["intra_node_bytes"] == 1.5 * whole
    for name, options in AT_ONCE.items():
        registered.swap(name, options)
        for step in range(2):
            assert_same_on_all_ranks(backward(model, step))


@on_ranks(4)
def test_nodes_come_from_torchrun_in_any_order_and_large_messages_go_in_place():
    os.environ["GROUP_RANK"] = str(dist.get_rank() % 2)
    shapes = {"a": (600, 600), "b": (500, 700)}
    reducer = gradhook.Reducer(shapes, "signsgd")
    reducer.reduce(flat := torch.full((710_000,), [1.0, 2.0, -1.0, 6.0][dist.get_rank()]))
    assert torch.allclose(flat, torch.tensor(2.0))
    assert [key for key in reducer.state_dict() if "/" in key] == [
        f"{'ab'[dist.get_rank() // 2]}/residual"
    ]

    with pytest.raises(gradhook.UsageError, match="on rank 1: ranks_per_node must be"):
        gradhook.Reducer(
            shapes, "dense", between="nodes", ranks_per_node="2" if dist.get_rank() == 1 else 2
        )
    with pytest.raises(gradhook.UsageError, match="ranks_per_node is for"):
        gradhook.Reducer(shapes, "dense", ranks_per_node=2)
    with pytest.raises(gradhook.ConfigError, match='"ranks" or "nodes"'):
        gradhook.Reducer(shapes, "dense", between="machines")


def under_torchrun():
    os.environ["GROUP_RANK"] = str(dist.get_rank() // 2)


def is_between_nodes(hook):
    return hook.stats()["intra_node_bytes"] > 0


@on_ranks(4)
def test_a_hook_that_does_not_all_reduce_goes_between_nodes_unless_told_otherwise():
    under_torchrun()
    logged = warnings()
    for hook, between, expected in [
        ("quantize", None, True),
        ("quantize", "ranks", False),
        ("bf16", None, False),
    ]:
        registered = gradhook.register(model := ddp_mlp(), hook, between=between)
        assert_same_on_all_ranks(backward(model, 0))
        assert is_between_nodes(registered) == expected
    assert logged() == ""

    dense, bf16, int8 = registered.compare(lambda: backward(model, 1), ["bf16", "int8"], steps=3)
    assert dense["notes"] == bf16["notes"] == [] and "between nodes" in int8["notes"][0]
    # A node's link carries one rank's part of a ring, and both ranks' shares between nodes.
    assert bf16["compression"] == 2
    assert int8["compression"] == pytest.approx(dense["link_bytes"] / (2 * int8["link_bytes"]))

    for between in None, "ranks":
        sgd = torch.optim.SGD((module := mlp()).parameters(), lr=0.1)
        local = gradhook.LocalSGD(module, sgd, "quantize", every=1, between=between)
        backward(module, 0), sgd.step(), local.step()
        assert is_between_nodes(local) == (between is None)
        assert_same_on_all_ranks(module.state_dict())


@on_ranks(4)
def test_local_steps_need_no_torchrun_for_nodes_and_resume_in_others():
    def start(**settings):
        sgd = torch.optim.SGD((module := mlp()).parameters(), lr=0.1)
        return module, sgd, gradhook.LocalSGD(module, sgd, "topk", every=1, **settings)

    module, sgd, old = start(**NODES)
    backward(module, 0), sgd.step(), old.step()
    assert is_between_nodes(old)
    os.environ["GROUP_RANK"] = str(dist.get_rank() % 2)
    *_, new = start()
    new.load_state_dict(old.state_dict())
    paid = []
    for local in old, new:
        local.reducer.swap("dense", spread_over=1)
        local.reducer.reduce(flat := torch.zeros(local.reducer._session._length))
        paid.append(flat)
    torch.testing.assert_close(*paid)
    assert paid[0].any()


@on_ranks(4)
def test_each_way_of_saving_between_ranks_loads_whole_between_nodes(tmp_path):
    under_torchrun()
    old = gradhook.register(model := ddp_mlp(), "topk", between="ranks")
    for step in range(3):
        backward(model, step)
    state, owed, logged = old.state_dict(), mean_residuals(old), warnings()
    old.save(own_folder := tmp_path / f"machine-{dist.get_rank() // 2}")
    dcp.save({"hook": old}, checkpoint_id=tmp_path / "dcp")
    for load in [
        lambda hook: hook.load_state_dict(state),
        lambda hook: hook.load_state_dict(gathered(state)),
        lambda hook: hook.load(own_folder),
        lambda hook: dcp.load({"hook": hook}, checkpoint_id=tmp_path / "dcp"),
    ]:
        load(new := gradhook.register(model := ddp_mlp(), "topk"))
        assert new.stats()["steps"] == 3
        new.swap("dense", spread_over=1)
        paid = backward(model, 0, factor=0.0)
        torch.testing.assert_close({name: paid[name] for name in owed}, owed)
        assert is_between_nodes(new)
    assert owed and "dropped" not in logged()


@on_ranks(4)
def test_a_rank_that_has_run_out_of_data_takes_its_nodes_loss_scale():
    under_torchrun()
    results = []
    for is_scaled in True, False:
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1, enabled=is_scaled)
        hook = gradhook.register(model := ddp_mlp(), "topk", {"compress_ratio": 0.1}, scaler=scaler)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with model.join():
            for step in range([1, 5, 2, 3][dist.get_rank()]):
                optimizer.zero_grad()
                scaler.scale(model(batch(step)).square().mean()).backward()
                scaler.step(optimizer)
                scaler.update()
        assert is_between_nodes(hook)
        state = {key: value for key, value in hook.state_dict().items() if "/" in key}
        results.append(model.state_dict() | state)
    torch.testing.assert_close(*results)


def on_nodes_of_one_and_three():
    os.environ["GROUP_RANK"] = str(min(dist.get_rank(), 1))


@on_ranks(4)
def test_unequal_nodes_give_the_mean_over_ranks_under_every_hook_and_resume(tmp_path):
    on_nodes_of_one_and_three()
    hook = gradhook.register(model := ddp_mlp(), "dense", between="nodes")
    for step in range(4):
        torch.testing.assert_close(backward(model, step), exact_mean(step))
    assert (hook.stats()["link_bytes"] > 0) == (dist.get_rank() < 2)
    dense, bf16 = hook.compare(lambda: backward(model, 1), ["bf16"], steps=3)
    assert dense["error"] < 1e-6 and bf16["compression"] == 2
    for name, options in [*AT_ONCE.items(), ("auto", {})]:
        hook.swap(name, options)
        for step in range(4):
            assert_same_on_all_ranks(backward(model, step))

    reducer = gradhook.Reducer({"a": (600, 600), "b": (500, 700)}, "signsgd")
    reducer.reduce(flat := torch.full((710_000,), [1.0, 2.0, -1.0, 6.0][dist.get_rank()]))
    assert torch.allclose(flat, torch.tensor(2.0))
    assert is_between_nodes(reducer) == (dist.get_rank() > 0)

    old = gradhook.register(model := ddp_mlp(), "topk")
    for step in range(3):
        backward(model, step)
    state = old.state_dict()
    dcp.save({"hook": old}, checkpoint_id=tmp_path)
    expected = backward(model, 3)
    for load in [
        lambda hook: hook.load_state_dict(state),
        lambda hook: dcp.load({"hook": hook}, checkpoint_id=tmp_path),
    ]:
        load(gradhook.register(model := ddp_mlp(), "topk"))
        torch.testing.assert_close(backward(model, 3), expected)


@on_ranks(4)
def test_local_steps_on_unequal_nodes_give_the_mean_of_the_ranks_weights():
    on_nodes_of_one_and_three()
    sgd = torch.optim.SGD((module := mlp()).parameters(), lr=0.1)
    local = gradhook.LocalSGD(module, sgd, "dense", every=1, between="nodes")
    for step in range(3):
        backward(module, step), sgd.step()
        expected = {name: weight.clone() / 4 for name, weight in module.state_dict().items()}
        for weight in expected.values():
            dist.all_reduce(weight)
        local.step()
        torch.testing.assert_close(module.state_dict(), expected)

    sgd = torch.optim.SGD((module := mlp()).parameters(), lr=0.1)
    local = gradhook.LocalSGD(module, sgd, every="auto")
    for step in range(24):
        backward(module, step), sgd.step(), local.step()
    local.synchronize()
    assert_same_on_all_ranks(module.state_dict())
    assert (local.stats()["link_bytes"] > 0) == (dist.get_rank() < 2)


@on_ranks(4)
def test_a_spare_refuses_a_hidden_loss_scale_as_the_ranks_with_state_do():
    gradhook.register(model := ddp_mlp(), "topk", **UNEQUAL_NODES)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.1), torch.amp.GradScaler("cpu")
    scale = scaler.scale(torch.ones(())).item()
    with pytest.raises(gradhook.UsageError, match="pass scaler= to register"):
        for step in range(2):
            backward(model, step, factor=scale), scaler.step(optimizer), scaler.update()


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(4)[::2]

    def forward(self, inputs):
        return self.layers[1 if dist.get_rank() == 3 else 0](inputs)


@pytest.mark.parametrize("nodes", [NODES, UNEQUAL_NODES])
def test_unused_parameters_and_uneven_inputs(nodes):
    run(4, leave_parameters_and_steps_out, nodes)


def leave_parameters_and_steps_out(nodes):
    ours, stock = (DistributedDataParallel(Branches(), find_unused_parameters=True) for _ in "12")
    gradhook.register(ours, "topk", {"compress_ratio": 1}, **nodes)
    for step in range(3):
        torch.testing.assert_close(backward(ours, step), backward(stock, step))

    ours, stock, results = ddp_mlp(), ddp_mlp(), []
    gradhook.register(ours, "dense", **nodes)
    for model in ours, stock:
        with model.join():
            for step in range(2 + dist.get_rank()):
                backward(model, step)
        results.append(gradients(model))
    torch.testing.assert_close(*results)


@on_ranks(4)
def test_a_trap_in_one_node_raises_the_same_error_on_all_ranks(test_hooks):
    model, options = ddp_mlp(), {"fault": "trap", "rank": 1, "step": 2}
    gradhook.register(model, test_hooks / "misbehaving.wasm", options, **NODES)
    with pytest.raises(gradhook.HookError, match="rank [23] at step 2") as caught:
        for step in range(3):
            backward(model, step)
    assert_same_on_all_ranks(str(caught.value))


def lose_a_rank(lost, nodes):
    model = ddp_mlp()
    hook = gradhook.register(model, "powersgd", POWERSGD, **nodes)
    for step in range(4):
        backward(model, step)
    dist.barrier()
    if dist.get_rank() == lost:
        # As for a kill, its sockets close with no word to its peers.
        return hook._session.workers.close()
    with pytest.raises(gradhook.TransportError):
        backward(model, 4)
    # The others must hear of it through gradhook, and not by this process's end.
    time.sleep(0.5)


@pytest.mark.parametrize(("lost", "nodes"), [(0, NODES), (3, NODES), (2, UNEQUAL_NODES)])
def test_a_lost_rank_fails_all_the_others(lost, nodes):
    run(4, lose_a_rank, lost, nodes, timeout=20)


@on_ranks(4)
def test_on_emulated_gpus(standin):
    install(standin, dist.get_rank(), group_has_nccl=False)
    for nodes in NODES, UNEQUAL_NODES:
        on_gpu, on_cpu = ddp_mlp(), ddp_mlp()
        register_on_gpu(on_gpu, "powersgd", POWERSGD, **nodes)
        gradhook.register(on_cpu, "powersgd", POWERSGD, **nodes)
        for step in range(4):
            result = backward(on_gpu, step)
            torch.testing.assert_close(result, backward(on_cpu, step))
            assert_same_on_all_ranks(result)


@on_ranks(4)
def test_local_steps_over_nccl_stay_between_ranks_if_nodes_would_end_their_overlap(standin):
    under_torchrun()
    install(standin, dist.get_rank())
    logged, model = warnings(), mirror(mlp())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    local = gradhook.LocalSGD(model, optimizer, "quantize", every=1, overlap=1)
    local.step(), local.synchronize()
    assert local.stats()["link_bytes"] > 0 and not is_between_nodes(local)
    assert ("NCCL_LAUNCH_ORDER_IMPLICIT=1" in logged()) == (dist.get_rank() == 0)
