"""A hook in Python works wherever a hook is named."""

import hashlib
import json
import re
import runpy
import subprocess
import sys

import gradhook
import hub_mock
import pytest
import torch
from python_hooks import (
    EXAMPLES,
    MISBEHAVING,
    POWERSGD,
    REPOSITORY,
    command,
)

pytestmark = pytest.mark.usefixtures("first_use")


def test_a_new_hook_passes_check_and_resumes(tmp_path):
    command("new", "--python", "My hook.py", cwd=tmp_path)
    assert "exists" in command("new", "--python", "My hook.py", status=2, cwd=tmp_path)
    assert command("check", "My hook.py", cwd=tmp_path).startswith("my_hook")

    def loss(*arguments):
        return json.loads(command("run", *arguments, "--json", cwd=tmp_path))["loss"]

    loss("My hook.py", "--steps=5", "--save=saved")
    resumed = loss("--hook=My hook.py", "--steps=5", "--resume=saved")
    assert resumed == loss("My hook.py", "--steps=10")


def test_rules_swaps_and_pins_take_python_files(tmp_path):
    shapes = {"a": (30, 40), "b": (30, 40)}

    def outputs(hook, options):
        rules = [{"match": ["a"], "use": hook, "options": options}]
        reducer = gradhook.Reducer(shapes, "dense", rules=rules)
        flats = torch.randn(3, 2400, generator=torch.Generator().manual_seed(0))
        reducer.reduce(flats[0])
        reducer.swap(hook, options, rules=[])
        for flat in flats[1:]:
            reducer.reduce(flat)
        assert torch.linalg.matrix_rank(flats[0, :1200].view(30, 40)) == 3
        assert torch.linalg.matrix_rank(flats[2, 1200:].view(30, 40)) == 3
        return flats

    assert torch.equal(
        outputs(EXAMPLES / "powersgd.py", POWERSGD[1]), outputs("powersgd", POWERSGD[2])
    )
    (tmp_path / "pin.toml").write_text(f"[hook]\nuse = '{MISBEHAVING}'\nsha256 = '{'0' * 64}'")
    with pytest.raises(gradhook.HookFileError, match="has the sha256"):
        gradhook.Reducer(shapes, tmp_path / "pin.toml")


def test_a_pin_in_the_name_holds(hook_of, tmp_path):
    hook = hook_of("g.output[...] = 2 * gh.mean_over_ranks(g.input.clone())")
    digest = hashlib.sha256(hook.read_bytes()).hexdigest()
    name, config = f"{hook}#sha256={digest}", tmp_path / "pin.toml"
    config.write_text(f"[hook]\nuse = '{hook.name}#sha256={digest}'")
    for given in [name, config]:
        assert gradhook.simulate(given, {"w": [1.0, 2.0]}).outputs["w"].tolist() == [3, 3]
    assert json.loads(command("run", name, "--steps=1", "--json"))["sha256"] == digest

    hook.write_text("raise SystemExit")
    for given in [name, config]:
        with pytest.raises(gradhook.HookFileError, match=f"has the sha256 .*, not {digest}"):
            gradhook.simulate(given, {"w": [1.0]})


def test_a_file_from_the_hub_runs_and_keeps_its_name(hook_of, tmp_path):
    source = hook_of("g.average()\nassert gh.step() == 0").read_bytes()
    with hub_mock.serving("hooks/their.py", source, tmp_path / "hub") as hub:
        assert gradhook.simulate(hub.name(), {"w": [1.0, 2.0]}).outputs["w"].tolist() == [1.5, 1.5]
        failure = command("run", hub.name(), "--steps=2", status=1)
        assert 'File "hf://owner/repo@main/hooks/their.py", line 7' in failure
        assert "has the sha256" in command("inspect", hub.name(pin="0" * 64), status=2)


def test_check_finds_a_fault_that_shows_only_at_size(tmp_path):
    path = tmp_path / "short.py"
    path.write_text("""
import gradhook_sdk as gh

@gh.hook(conserves=True, repeats=True)
def short(bucket):
    for g in bucket:
        g.average()
        if g.numel() > 2**16:
            g.output.flatten()[2**16 :] = 0
""")
    [failure] = re.findall(r"^FAIL .*", command("check", path, status=1), re.M)
    assert "conservation" in failure and "first at element 65536" in failure


def test_a_profile_lists_the_hooks_passes(hook_of):
    hook = hook_of("g.output[...] = gh.mean_over_ranks(g.input.abs().sqrt().eval())")
    profile = json.loads(command("run", hook, "--steps=3", "--profile", "--json"))["profile"]
    [own] = [row for row in profile["passes"] if any("sqrt" in op for op in row["ops"])]
    assert own["count"] >= 1 and own["seconds"] > 0


def test_the_guide_runs_as_written(environment, tmp_path, monkeypatch):
    guide = (REPOSITORY / "docs/python-hooks.md").read_text()
    for name, code in re.findall(r"as\s`(\w+\.py)`.*?```python\n(.*?)```", guide, re.S):
        (tmp_path / name).write_text(code)
    command("check", "randomk.py", cwd=tmp_path)

    monkeypatch.chdir(tmp_path)
    runpy.run_path("test_randomk.py")["test_nothing_is_lost"]()

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
    output = subprocess.check_output(
        torchrun, cwd=tmp_path, env=environment, text=True, timeout=300
    )
    assert float(re.search(r"loss (\S+)", output)[1]) < 0.01

    hook = tmp_path / "randomk.py"
    hook.write_text(hook.read_text().replace("g.input.flatten()", "g.input"))
    shown = re.search(r"```text\n(error: .*?)```", guide, re.S)[1]
    assert shown in command("run", "randomk.py", status=1, cwd=tmp_path)
    checked = command("check", "randomk.py", status=1, cwd=tmp_path)
    assert re.search(r"\n +unsent \+= g.input\n", checked)
