"""What a release has stored must open whole in every later one."""

import json
import re
import shutil
import subprocess
import sys

import gradhook
import pytest
import torch
import torch.distributed as dist
from models import POWERSGD, backward, mlp
from ranks import on_ranks, warnings
from safetensors import safe_open
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

SHAPES = {"fc.weight": (12, 20), "fc.bias": (12,)}


@pytest.mark.parametrize("hook", ["powersgd", "powersgd-batched"])
@on_ranks(2)
def test_a_checkpoint_of_version_1(hook, repository):
    folder = repository / "tests/frozen" / f"checkpoint-1-{hook}"
    reducer = gradhook.Reducer(SHAPES, hook, POWERSGD)
    reducer.load(folder)
    state = reducer.state_dict()
    header = json.loads(state.pop("gradhook"))
    assert (header["step"], header["epoch"], header["values"]) == (2, 3, {"lr": "0.5"})
    assert reducer.stats()["dense_bytes"] == 2 * 4 * 252
    saved = load_file(folder / f"gradhook-1-rank-{dist.get_rank()}.safetensors")
    torch.testing.assert_close(state, saved, rtol=0, atol=0)

    residuals = [load_file(file)["fc.weight/residual"] for file in folder.glob("*.safetensors")]
    reducer.swap("dense", spread_over=1)
    reducer.reduce(flat := torch.zeros(252))
    torch.testing.assert_close(flat[:240].view(12, 20), sum(residuals) / 2)


def test_a_checkpoint_of_version_2(repository):
    folder = repository / "tests/frozen/checkpoint-2-powersgd"
    reducer = gradhook.Reducer({"fc.weight": (13, 20), "fc.bias": (13,)}, "dense")
    reducer.load(folder)
    reducer.swap("dense", spread_over=1)
    reducer.reduce(flat := torch.zeros(273))
    shards = [
        load_file(file)["fc.weight/residual"] for file in sorted(folder.glob("*.safetensors"))
    ]
    mean = (torch.cat(shards[:2]) + torch.cat(shards[2:])) / 2
    assert reducer.stats()["steps"] == 3 and mean.norm() > 0
    torch.testing.assert_close(flat[:260].view(13, 20), mean)


def start_wrapped(is_wrapped=True):
    """The job that saved `checkpoint-2-wrapped-names`."""
    net = mlp()
    for at in (0, 2) if is_wrapped else ():
        net[at] = checkpoint_wrapper(net[at])
    # Its buckets then stay as they start.
    model = DistributedDataParallel(net, find_unused_parameters=True)
    rules = [{"match": "2.*", "options": {"matrix_approximation_rank": 1}}]
    return model, gradhook.register(
        model, "powersgd-batched", POWERSGD, exclude=["0.*bias"], rules=rules
    )


@pytest.mark.parametrize("is_wrapped", [True, False])
@on_ranks(2)
def test_a_checkpoint_whose_names_have_a_wrappers_level(is_wrapped, repository, tmp_path):
    folder = repository / "tests/frozen/checkpoint-2-wrapped-names"
    file = folder / f"gradhook-1-rank-{dist.get_rank()}.safetensors"
    with safe_open(file, "pt") as opened:
        saved = {"gradhook": opened.metadata()["gradhook"]} | load_file(file)
    assert "0._checkpoint_wrapped_module.weight/residual" in saved
    expected = load_file(folder / "next-step.safetensors")
    for load in (lambda hook: hook.load(folder), lambda hook: hook.load_state_dict(saved)):
        (model, hook), logged = start_wrapped(is_wrapped), warnings()
        load(hook)
        assert {"0.weight/residual", "2.bias/residual"} < hook.state_dict().keys()
        # It has these only if the residuals and both buckets' Q have been kept.
        found = list(backward(model, 2).values())
        torch.testing.assert_close(found, [expected[str(at)] for at in range(6)])
        assert hook.stats()["steps"] == 3
        # Nothing was dropped, and no pattern has lost its match.
        assert re.fullmatch(
            "the checkpoint is resumed with another build[^;]*; [^;]* swap", logged()
        )

    del model, hook
    copy = shutil.copytree(folder, tmp_path / str(dist.get_rank()))
    start_wrapped(is_wrapped)[1].save(copy)
    with pytest.raises(gradhook.CheckpointError, match="another model"):
        gradhook.Reducer(SHAPES, "dense").save(shutil.copytree(folder, copy / "other"))


def test_a_trace_of_version_1(repository):
    trace = repository / "tests/frozen/trace-1.safetensors"
    command = [sys.executable, "-m", "gradhook", "run", "--hook=dense", "--json", "--replay", trace]
    report = json.loads(subprocess.check_output(command))
    assert (report["steps"], report["ranks"], report["dense_bytes"]) == (2, 2, 2 * 4 * 252)
