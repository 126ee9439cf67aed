"""What a release has stored must open whole in every later one."""

import json
import subprocess
import sys

import gradhook
import pytest
import torch
import torch.distributed as dist
from models import POWERSGD
from ranks import on_ranks
from safetensors.torch import load_file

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


def test_a_trace_of_version_1(repository):
    trace = repository / "tests/frozen/trace-1.safetensors"
    command = [sys.executable, "-m", "gradhook", "run", "--hook=dense", "--json", "--replay", trace]
    report = json.loads(subprocess.check_output(command))
    assert (report["steps"], report["ranks"], report["dense_bytes"]) == (2, 2, 2 * 4 * 252)
