"""A parameter has one name everywhere, and a tied one answers to all of its names."""

import json
import subprocess
import sys

import gradhook
import hsdp
import pytest
import torch
from gradhook._common import _names
from models import backward, mlp
from ranks import on_ranks, run, warnings
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    checkpoint_wrapper,
    offload_wrapper,
)
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel


def test_names_are_those_of_the_state_dict_under_any_wrappers():
    def wrapped(*wrappers):
        def wrap(module):
            for wrapper in wrappers:
                module = wrapper(module)
            return module

        inner = nn.Sequential(wrap(nn.Linear(2, 2)), nn.Linear(2, 2))
        inner[1].weight = next(inner[0].parameters())
        return wrap(nn.Sequential(wrap(inner), nn.Linear(2, 2)))

    def names(model):
        return [(each.name, *each.aliases) for each in _names.parameters(model)]

    expected = names(wrapped())
    assert expected[0] == ("0.0.weight", "0.1.weight")
    for wrappers in [(), (checkpoint_wrapper,), (checkpoint_wrapper, offload_wrapper)]:
        model = wrapped(*wrappers)
        assert names(model) == expected and set(sum(expected, ())) == set(model.state_dict())
    # Only `get_model_state_dict` leaves out the level that compiling adds.
    for wrappers in [(checkpoint_wrapper, torch.compile), (torch.compile, checkpoint_wrapper)]:
        assert names(wrapped(*wrappers)) == expected
    model = wrapped(torch.compile)
    assert names(model) == expected and set(sum(expected, ())) == set(get_model_state_dict(model))


@pytest.mark.parametrize("is_sharded", [False, True])
@on_ranks(2)
def test_exclusions_and_rules_find_tied_and_wrapped_parameters(is_sharded):
    if is_sharded and not hsdp.HAS_2D_ROUTE:
        return
    net, logged = mlp(), warnings()
    net[4].weight, net[4].bias = net[0].weight, net[0].bias
    net[2] = checkpoint_wrapper(net[2])
    model = fully_shard(net, mesh=hsdp.mesh()) if is_sharded else DistributedDataParallel(net)
    as_named_parameters_has_it = "2._checkpoint_wrapped_module.bias"
    exclude = ["4.weight", "2.weight", as_named_parameters_has_it]
    rules = [{"match": "4.bias", "use": "bf16"}]
    hook = gradhook.register(model, "quantize", exclude=exclude, rules=rules, measure_every=1)
    (hsdp.backward if is_sharded else backward)(model, 0)
    hooks = {name: layer["hook"] for name, layer in hook.layers().items()}
    assert hooks == {"0.weight": "dense", "0.bias": "bf16", "2.weight": "dense", "2.bias": "dense"}
    assert "matches no parameter" not in logged()


def test_a_replay_knows_a_tied_parameters_other_names(tmp_path):
    trace, config = tmp_path / "trace.safetensors", tmp_path / "hook.toml"
    run(2, record_tied, trace)
    config.write_text("[hook]\nuse = 'bf16'\nexclude = ['2.weight', '*.bias']")
    command = [sys.executable, "-m", "gradhook", "run", config, "--json", "--replay", trace]
    report = json.loads(subprocess.check_output(command))
    assert "matches no parameter" not in str(report["warnings"])
    assert report["sent_bytes"] == report["dense_bytes"]


def record_tied(trace):
    net = mlp(2)
    net[2].weight = net[0].weight
    model = DistributedDataParallel(net)
    hook = gradhook.register(model, "dense")
    hook.record(trace, 1)
    backward(model, 0)
