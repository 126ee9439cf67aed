"""Pins, and hooks from a mock of the Hugging Face Hub on loopback."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gradhook
import pytest
import ranks
import torch
import torch.distributed as dist
from hub_mock import Hub, serving

SHAPES = {"w": (8, 8), "b": (8,)}
WRONG = "0" * 64


@pytest.fixture
def hub(repository: Path, tmp_path: Path) -> Iterator[Hub]:
    wasm = (repository / "host/builtins/bf16.wasm").read_bytes()
    with serving("hooks/their.wasm", wasm, tmp_path / "cache") as server:
        yield server


def command(*arguments: object, status: int = 0, cwd: Path | None = None) -> Any:
    line = [sys.executable, "-m", "gradhook", *map(str, arguments), "--json"]
    done = subprocess.run(line, capture_output=True, text=True, timeout=120, cwd=cwd)
    assert done.returncode == status, done.stderr
    return json.loads(done.stdout)


def test_a_pin_holds_in_a_reducer_a_rule_and_a_swap(repository: Path) -> None:
    file = repository / "host/builtins/bf16.wasm"
    right = f"{file}#sha256={hashlib.sha256(file.read_bytes()).hexdigest()}"
    reducer = gradhook.Reducer(SHAPES, file)
    for use in [
        lambda hook: gradhook.Reducer(SHAPES, hook),
        lambda hook: gradhook.Reducer(SHAPES, "dense", rules=[{"match": "w", "use": hook}]),
        reducer.swap,
        gradhook.Reducer(SHAPES, "dense").swap,
    ]:
        for pin in [WRONG, "abc", ""]:
            with pytest.raises(gradhook.Error, match="pinned file|bad pin"):
                use(f"{file}#sha256={pin}")
        use(right)
    reducer.swap("dense")


def test_a_file_is_fetched_once_and_a_damaged_copy_again(hub: Hub, tmp_path: Path) -> None:
    name = hub.name("refs%2Fpr%2F1")
    shown = command("inspect", name)
    assert (shown["name"], shown["source"]) == ("bf16", name.partition("#")[0])
    assert ("GET", "/owner/repo/resolve/refs%2Fpr%2F1/hooks/their.wasm") in hub.requests

    hub.requests.clear()
    assert command("compare", name, "--steps=1")["hooks"][2]["sha256"] == hub.digest
    assert not hub.requests

    next(tmp_path.glob("cache/**/their.wasm")).write_bytes(b"damaged")
    assert command("run", name, "--steps=1")["sha256"] == hub.digest


def test_a_changed_absent_or_large_file_is_refused(hub: Hub, tmp_path: Path) -> None:
    config = tmp_path / "small.toml"
    config.write_text(f"[hook]\nuse = '{hub.name()}'\n[limits]\nfile_bytes = 1000")
    assert "file_bytes = 1000" in command("inspect", config, status=2)["error"]
    assert [method for method, _ in hub.requests] == ["HEAD"]
    with pytest.raises(gradhook.HookFileError, match=f"sha256 {hub.digest}, not {WRONG}"):
        gradhook.Reducer(SHAPES, hub.name(pin=WRONG))
    with pytest.raises(gradhook.HookFileError, match="can't be fetched.*404.*check the name"):
        gradhook.Reducer(SHAPES, hub.name(file="absent.wasm"))


def test_the_missing_package_is_named(
    hub: Hub, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "huggingface_hub.py").write_text("raise ImportError")
    # The working folder's modules are not imported.
    assert command("inspect", hub.name(), cwd=tmp_path)["name"] == "bf16"
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert "pip install huggingface_hub" in command("inspect", hub.name(), status=2)["error"]


def train_with(name: str, absent: str, environment: dict[str, str]) -> Any:
    # Ranks fork from a server that may be older than the mock.
    os.environ.clear()
    os.environ.update(environment)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False))
    hook = gradhook.register(model, name)
    with pytest.raises(gradhook.Error, match="absent.wasm can't be fetched"):
        hook.swap([name, absent][dist.get_rank()])
    model(torch.full((1, 4), 1.001 + 2 * dist.get_rank())).sum().backward()
    return model.module.weight.grad.tolist()


def test_ranks_fetch_at_once_and_all_hear_of_one_that_cannot(hub: Hub) -> None:
    names = hub.name(), hub.name(file="absent.wasm")
    # The exact mean is 2.001, which bf16 rounds.
    assert ranks.run(2, train_with, *names, dict(os.environ)) == [[[2.0] * 4]] * 2
