"""`LocalSGD` between two sites, each of which shards the model over two ranks."""

import copy

import gradhook
import pytest
import torch
import torch.distributed as dist
from local_steps import NESTEROV, DiLoCo, adamw, network, train
from models import POWERSGD, batch
from ranks import assert_same_on_all_ranks, on_ranks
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
        return *run, gradhook.LocalSGD(*run, "powersgd", POWERSGD, group=group, **settings)

    saver, resumed = begin(), begin()
    train(*saver, range(6))
    for saved, part in zip(saver[1:], resumed[1:], strict=True):
        part.load_state_dict(copy.deepcopy(saved.state_dict()))
    for run in [saver, resumed]:
        train(*run, range(6, 11))
    torch.testing.assert_close(whole_weights(resumed[0]), whole_weights(saver[0]), rtol=0, atol=0)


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
