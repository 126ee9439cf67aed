"""What can't work is refused by name, on every rank."""

import time

import gradhook
import pytest
import torch
import torch.distributed as dist
from models import backward, ddp_mlp, exact_mean, mlp
from ranks import assert_same_on_all_ranks, on_ranks, run
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel


def assert_refused(kind, words, call):
    with pytest.raises(kind, match=words) as raised:
        call()
    assert_same_on_all_ranks(str(raised.value))


def assert_unusable(model, words):
    assert_refused(gradhook.UsageError, words, lambda: gradhook.register(model, "dense"))


@on_ranks(2)
def test_a_model_that_is_not_ddp():
    assert_unusable(mlp(), "DistributedDataParallel or fully_shard model, and got Sequential")


@on_ranks(2)
def test_fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    assert_unusable(
        FullyShardedDataParallel(mlp(), device_id=torch.device("cpu")), "FSDP1.*fully_shard"
    )


@on_ranks(2)
def test_python_reducer():
    torch._dynamo.config.optimize_ddp = "python_reducer"
    assert_unusable(ddp_mlp(), "python_reducer")


@on_ranks(2)
def test_a_second_hook():
    model, other = ddp_mlp(), ddp_mlp()
    gradhook.register(model, "dense")
    assert_unusable(model, "already has a communication hook.*swap")
    if dist.get_rank() == 1:
        other.register_comm_hook(None, allreduce_hook)
    assert_unusable(other, "rank 1.*allreduce_hook")


@on_ranks(2)
def test_a_model_whose_gradients_are_all_delayed():
    module = mlp()
    delayed = {"delay_all_reduce_named_params": list(module.named_parameters())[:-1]}
    module[-1].bias.requires_grad_(False)
    model = DistributedDataParallel(module, param_to_hook_all_reduce=module[0].weight, **delayed)
    assert_unusable(model, "delay_all_reduce_named_params")


@on_ranks(2)
def test_join_without_the_initial_world_size():
    model = ddp_mlp()
    gradhook.register(model, "dense")

    def train():
        with model.join(divide_by_initial_world_size=False):
            for step in range(2 * dist.get_rank()):
                backward(model, step)

    with pytest.raises(gradhook.UsageError, match="divide_by_initial_world_size"):
        train()


@on_ranks(2)
def test_one_ranks_bad_arguments_leave_the_model_free(tmp_path):
    model, is_odd = ddp_mlp(), dist.get_rank() == 1
    cases = [
        (gradhook.HookFileError, "rank 1.*gone.wasm", {"hook": tmp_path / "gone.wasm"}),
        (gradhook.ConfigError, "rank 1.*gone.toml", {"hook": tmp_path / "gone.toml"}),
        (gradhook.ConfigError, "`warm_start`", {"options": {"warmstart": True}}),
        (gradhook.ConfigError, "give a bool", {"options": {"warm_start": object()}}),
        (gradhook.ConfigError, '"raise" or "dense"', {"on_failure": "ignore"}),
        (gradhook.UsageError, "must be a string or a path", {"hook": None}),
        (gradhook.UsageError, "options must be a dict", {"options": [1]}),
        (gradhook.UsageError, "GradScaler", {"scaler": 1024}),
        (gradhook.UsageError, "must be an optimizer", {"optimizer": model}),
        (gradhook.MismatchError, "sha256 differs", {"hook": "dense"}),
        (gradhook.MismatchError, "random_seed", {"options": {"random_seed": 1}}),
    ]
    for kind, words, odd in cases:
        arguments = {"hook": "powersgd"} | (odd if is_odd else {})
        assert_refused(kind, words, lambda given=arguments: gradhook.register(model, **given))
    gradhook.register(model, "dense")
    torch.testing.assert_close(backward(model, 0), exact_mean(0))


@pytest.mark.parametrize("odd_rank", [0, 2])
@on_ranks(3)
def test_ranks_with_other_parameters(odd_rank):
    usual = {"a": (4, 4), "b": (4,)}
    for words, odd in [
        (f"rank {odd_rank} has 0 parameters", {}),
        (rf"`b`, rank {odd_rank} has the shape \[5\]", {"a": (4, 4), "b": (5,)}),
    ]:
        shapes = odd if dist.get_rank() == odd_rank else usual
        assert_refused(gradhook.MismatchError, words, lambda s=shapes: gradhook.Reducer(s, "dense"))


@on_ranks(2)
def test_ddp_models_with_other_names():
    module = torch.nn.ModuleDict({f"layer{dist.get_rank()}": torch.nn.Linear(2, 2)})
    model = DistributedDataParallel(module)
    assert_refused(gradhook.MismatchError, "layer1", lambda: gradhook.register(model, "dense"))


def stay_away(from_the_start):
    model = ddp_mlp()
    if not from_the_start:
        gradhook.register(model, "dense")
    if dist.get_rank() == 1:
        return time.sleep(9)
    with pytest.raises(gradhook.TransportError, match="(?i)timed? ?out"):
        gradhook.register(model, "dense") if from_the_start else backward(model, 0)


@pytest.mark.parametrize("from_the_start", [True, False])
def test_an_absent_peer_is_an_error_at_the_groups_timeout(from_the_start):
    run(2, stay_away, from_the_start, timeout=5)
