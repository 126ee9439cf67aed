"""`LocalSGD` between two sites, each of which shards the model over two ranks."""

import copy

import gradhook
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from local_steps import NESTEROV, DiLoCo, adamw, assert_identical, network, train
from models import POWERSGD, batch
from ranks import assert_same_on_all_ranks, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def two_sites():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("site", "shard"))


def sharded(mesh, seed=0):
    model = network(seed)
    fully_shard(model[0], mesh=mesh)
    fully_shard(model, mesh=mesh)
    return model, adamw(model)


def whole_weights(model):
    return {name: weight.full_tensor() for name, weight in model.state_dict().items()}


@on_ranks(4)
def test_shards_take_the_rounds_of_diloco_and_resume_bit_for_bit():
    mesh, settings = two_sites(), NESTEROV | {"every": 3, "overlap": 1}
    model, optimizer = sharded(mesh["shard"], seed=mesh["site"].get_local_rank())
    sync = gradhook.LocalSGD(model, optimizer, "dense", **settings)
    plain, plain_optimizer = sharded(mesh["shard"])
    train(model, optimizer, sync, range(8))
    by_hand = DiLoCo(plain, group=mesh["site"].get_group(), **settings)
    train(plain, plain_optimizer, by_hand, range(8))
    torch.testing.assert_close(whole_weights(model), whole_weights(plain))

    # A forward pass leaves whole weights behind, which the round must not leave in use.
    with torch.no_grad():
        model(batch(0))
        sync.synchronize()
        assert_same_on_all_ranks(model(torch.ones(1, 32)))

    def begin():
        run, group = sharded(mesh["shard"]), mesh["site"].get_group()
        return *run, gradhook.LocalSGD(*run, "int8", group=group, **settings)

    saver, resumed = begin(), begin()
    train(*saver, range(6))
    for saved, part in zip(saver[1:], resumed[1:], strict=True):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    for run in [saver, resumed]:
        train(*run, range(6, 11))
    torch.testing.assert_close(whole_weights(resumed[0]), whole_weights(saver[0]), rtol=0, atol=0)


@on_ranks(4)
def test_shards_stream_and_resume_bit_for_bit():
    mesh = two_sites()

    def begin(every):
        run = sharded(mesh["shard"])
        return *run, gradhook.LocalSGD(*run, "powersgd", POWERSGD, every=every, stream=True)

    saver, resumed = begin(5), begin(5)
    train(*saver, range(7))
    for saved, part in zip(saver[1:], resumed[1:], strict=True):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    automatic = begin("auto")
    for run in [saver, resumed, automatic]:
        train(*run, range(7, 16 + 3 * mesh["site"].get_local_rank()))
        run[2].synchronize()
        assert_same_on_all_ranks(whole_weights(run[0]))
    assert_identical(whole_weights(resumed[0]), whole_weights(saver[0]))


@on_ranks(4)
def test_a_wrong_mesh_group_or_option_is_an_error_on_all_ranks():
    mesh = two_sites()
    with pytest.raises(gradhook.UsageError, match="no other rank holds the same shard"):
        gradhook.LocalSGD(*sharded(mesh), "dense", every=2)
    with pytest.raises(gradhook.UsageError, match="hold different shards"):
        group = mesh["shard"].get_group()
        gradhook.LocalSGD(*sharded(mesh["shard"]), "dense", every=2, group=group)
    with pytest.raises(gradhook.ConfigError, match="no option `k`"):
        options = {"k": 1} if dist.get_rank() == 3 else {}
        gradhook.LocalSGD(*sharded(mesh["shard"]), "topk", options, every=2)


@on_ranks(4)
def test_loads_and_a_bad_batch_reach_every_shard(tmp_path):
    mesh = two_sites()
    site = mesh["site"].get_local_rank()
    wanted = network(5).state_dict()
    dcp.save(wanted, checkpoint_id=tmp_path)

    def through_data(model):
        for own, new in zip(
            model.parameters(), sharded(mesh["shard"], 5)[0].parameters(), strict=True
        ):
            own.data.copy_(new.data)

    def on_one_site(model):
        if site == 1:
            model.load_state_dict(sharded(mesh["shard"], 5)[0].state_dict())

    def in_place(model):
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)

    def assigned(model):
        model.load_state_dict(sharded(mesh["shard"], 5)[0].state_dict(), assign=True)

    model, optimizer = sharded(mesh["shard"])
    sync = gradhook.LocalSGD(model, optimizer, "quantize", every=3, overlap=2, **NESTEROV)
    for step in range(9 + 3 * site):
        if (site, step) == (1, 1):
            model(batch(0) * torch.nan).sum().backward()
            optimizer.step()
        train(model, optimizer, sync, [step])
    sync.synchronize()
    assert_same_on_all_ranks(whole_weights(model))
    assert all(each["exp_avg"].to_local().isfinite().all() for each in optimizer.state.values())

    for steps, load in [(4, through_data), (5, on_one_site), (3, in_place), (4, assigned)]:
        train(model, optimizer, sync, range(steps))
        load(model)
        sync.synchronize()
        assert_identical(whole_weights(model), dict(wanted))


@on_ranks(4)
def test_averaging_at_every_step_is_refused_only_across_the_same_ranks():
    mesh = two_sites()
    for group in [None, mesh["site"].get_group()]:
        with pytest.raises(gradhook.UsageError, match="averages at every step"):
            gradhook.LocalSGD(*sharded(mesh), "dense", every=2, group=group)

    model = nn.parallel.DistributedDataParallel(network(), process_group=mesh["shard"].get_group())
    optimizer, group = adamw(model), mesh["site"].get_group()
    sync = gradhook.LocalSGD(model.module, optimizer, "dense", every=2, group=group)
    train(model, optimizer, sync, range(4))
    assert_same_on_all_ranks(model.state_dict())


@on_ranks(4)
def test_shards_that_notice_a_bad_batch_at_different_steps_recover():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(256, 16), nn.Linear(16, 16), nn.Linear(16, 4))
    fully_shard(model, mesh=two_sites()["shard"])
    sync = gradhook.LocalSGD(model, optimizer := adamw(model), "dense", every=12, stream=True)
    for step in range(12):
        # The bad batch has only the first shard's tokens.
        tokens, factor = (torch.arange(128), torch.nan) if step == 1 else (torch.arange(256), 1)
        optimizer.zero_grad()
        (model(tokens).square().mean() * factor).backward()
        optimizer.step()
        sync.step()
        assert step < 5 or all(each.to_local().isfinite().all() for each in model.parameters())
