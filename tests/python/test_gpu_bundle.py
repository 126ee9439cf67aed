"""Rehearses the GPU bundle's scripts on the CPU, so that they still work when a GPU is at hand."""

import importlib
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import gradhook
import pytest
import torch
from emulated_gpu import install, upload
from gradhook._quality._models import LanguageModel
from ranks import on_ranks

REPOSITORY = Path(__file__).parents[2]
FOLDER = REPOSITORY / "tests/gpu"
BUILT_INS = [path.stem for path in (REPOSITORY / "host/builtins").glob("*.wasm")]
PRETENDED = [
    "quantize, 8 pretended ranks",
    "powersgd-quantized, rank 64, 8 pretended ranks",
    "powersgd-quantized, rank 256, 8 pretended ranks",
]


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.syspath_prepend(REPOSITORY)
    # Importing `benchmarks` sets this, and other tests should not inherit it.
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return importlib.import_module


def rehearse(script, environment, *arguments):
    """Returns the table's rows, each by column."""
    command = [sys.executable, FOLDER / script, *arguments, "--rehearse"]
    # As in the bundle, whose own folder has `benchmarks`.
    folders = filter(None, [environment.get("PYTHONPATH"), str(REPOSITORY)])
    environment = environment | {"PYTHONPATH": os.pathsep.join(folders)}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    planned, finished = (
        sorted(re.findall(f"(?m)^{word}: (.*)", ended.stdout)) for word in ["planned", "finished"]
    )
    assert planned == finished != []
    titles, _, *rows = (line.split(" | ") for line in re.findall(r"(?m)^\| (.*) \|$", ended.stdout))
    return [dict(zip(titles, row, strict=True)) for row in rows]


def test_the_ddp_checks_pass(environment):
    rows = rehearse("ddp.py", environment)
    assert [(row["kernels"], row["result"]) for row in rows] == [("cpu", "passed")] * 3


def test_every_built_in_is_timed_and_no_device_time_is_made_up(environment):
    rows = rehearse("timing.py", environment)
    assert {row["hook"].split(",")[0] for row in rows} == {"a copy", *BUILT_INS}
    assert {"powersgd, rank 128", *PRETENDED} <= {row["hook"] for row in rows}
    for row in rows:
        assert row["device, ms"] == row["device time in copies"] == ""
        assert 0 < float(row["host, ms"]) <= float(row["whole step, ms"])


def test_the_brief_timing_leaves_out_pytorch(environment):
    rows = rehearse("timing.py", environment, "--brief")
    assert len(rows) == 13 and not any(row["PyTorch's host, ms"] for row in rows)


def test_time_is_added_up_by_kernel(load):
    timing, square = load("timing"), torch.ones(200, 200)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        square.mm(square).mm(square).neg_()
    kernels = timing.by_kernel(profiler.events(), "CPU")
    assert (len(kernels["aten::mm"]), len(kernels["aten::neg_"])) == (2, 1)
    kernels = {"lines_1f": [0.25], "map_3a": [0.5, 0.125]}
    assert timing.describe(kernels) == "`map_3a` 0.625 ms in 2; `lines_1f` 0.250 ms in 1"
    assert timing.total(kernels) == 0.875


def test_both_models_train_with_every_hook_and_no_memory_is_made_up(environment):
    rows = rehearse("training.py", environment, "gpt2", "llama")
    assert len(rows) == 33
    targets = {row["hook"]: row["target, ms"] for row in rows if row["target, ms"]}
    assert targets == {
        hook: f"{ms} on an H100" for hook, ms in zip(PRETENDED, [7, 20, 45], strict=True)
    }
    for row in rows:
        assert row["kernels"] == ("cpu" if row["from"] == "gradhook" else "")
        assert float(row["step, ms"]) > 0 and row["peak memory, GiB"] == ""


def test_a_target_is_judged_on_an_h100_against_a_step_without_a_hook(load):
    verdicts = [
        load("targets").verdict(ms, 7, "NVIDIA H100 80GB HBM3") for ms in [7, 7.1, math.nan]
    ]
    assert verdicts == ["7: met", "7: MISSED", "7: not judged"]


@on_ranks(1)
def test_pretended_ranks_exchange_the_real_sizes_and_leave_a_factor_its_full_rank(standin):
    sys.path.insert(0, str(FOLDER))
    install(standin, 0)
    with importlib.import_module("pretended").ranks(8):
        options = {"matrix_approximation_rank": 16}
        reducer = gradhook.Reducer({"w": (512, 512)}, "powersgd-quantized", options, device="cuda")
        for _ in range(2):
            reducer.reduce(result := upload(torch.randn(512 * 512)))
        stats = reducer.stats()
    # Each all-to-all gets back what it sent, and each all-gather 8 times its eighth of that.
    assert stats["received_bytes"] * 9 == stats["sent_bytes"] * 16
    assert torch.linalg.matrix_rank(result.read().view(512, 512), rtol=0.01) == 16


def test_two_nodes_average_take_local_steps_and_compare(environment):
    checks = {row["check"] for row in rehearse("cluster.py", environment)}
    assert {"compare", "LocalSGD with overlap", "HSDP in bf16 by replicate_group"} < checks


def test_hsdp_is_planned_with_and_without_nccls_own_launch_order(load):
    settings = {
        team.settings.get("NCCL_LAUNCH_ORDER_IMPLICIT")
        for team in load("cluster").teams_for(rehearse=False)
        for name, transport in team.checks
        if "HSDP" in name and transport == "nccl"
    }
    assert settings == {None, "1"}


@pytest.mark.parametrize("name, parameters", [("gpt2", 124_439_808), ("llama", 1_100_048_384)])
def test_the_models_have_their_real_sizes(name, parameters, load):
    config = load("benchmarks.models").CONFIGS[name]
    with torch.device("meta"):
        model = LanguageModel(config)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters


def test_pairs_of_processes_agree_and_a_survivor_raises(environment):
    found = {row["check"]: row["result"] for row in rehearse("shared_gpu.py", environment)}
    assert found.pop("a peer killed between steps").startswith("TransportError after")
    checks = ["collectives during backward", *BUILT_INS]
    assert found == dict.fromkeys(checks, "replicas are identical")


def test_the_wrong_kind_of_kernel_fails_its_row_and_the_rest_still_run(load, monkeypatch, capsys):
    results, gpu = load("results"), torch.device("cuda")
    job = types.SimpleNamespace(stats=lambda: {"kernels": "interpreted"})
    tasks = dict.fromkeys(["a", "b"], lambda: results.row(results.kernels_of(job, gpu)))
    monkeypatch.delenv("GRADHOOK_KERNELS", raising=False)
    assert results.run_all(tasks) == 1
    assert "- FAILED: b: AssertionError: the kernels are interpreted" in capsys.readouterr().out
    monkeypatch.setenv("GRADHOOK_KERNELS", "interpreted")
    assert results.run_all(tasks) == 0


@pytest.mark.parametrize(
    "script, verdict",
    [
        ("echo test result: ok. 3 passed", "passed"),
        ("echo test result: ok. 0 passed", "FAILED: it never printed"),
        ("echo test result: ok. 3 passed; exit 3", "FAILED with status 3"),
        ("echo test result: ok. 3 passed; echo planned: more", "FAILED: it ended early"),
        ("echo test result: ok. 3 passed; sleep 100 & sleep 100", "CUT: stopped after 2 s"),
        ("echo test one ... FAILED; sleep 100", "FAILED, and CUT"),
        (None, "NOT RUN: no-such-tool is not installed"),
    ],
)
def test_a_step_passes_only_if_it_has_checked_everything(script, verdict, load):
    runner, command = load("runner"), ["sh", "-c", script] if script else ["no-such-tool"]
    step = runner.Step("a step", command, load("run").RAN_TESTS, share=1)
    assert runner.run(step, 2, runner.Outcome(step.name), print).startswith(verdict)


def test_a_run_keeps_its_budget_and_reports_as_it_goes(load, tmp_path):
    runner, report = load("runner"), tmp_path / "report.md"
    scripts = {
        "quick": "echo finished: all",
        "stuck": (
            "printf 'planned: a\\nplanned: b\\n| a | 1 |\\nfinished: a\\n';"
            f"until grep -q '^| a | 1 |' {report}; do sleep 0.1; done; echo - seen; sleep 100"
        ),
        "slow tests": "printf 'running 3 tests\\ntest a ... ok\\n'; sleep 100",
    }
    steps = [runner.Step(name, ["sh", "-c", own], "finished", 1) for name, own in scripts.items()]
    started = time.monotonic()
    assert runner.run_all(steps, 6, tmp_path, [["# A run"]]) == 2
    assert time.monotonic() - started < 10
    for words in [
        "## quick: passed",
        # It has the time that the first step left.
        "## stuck: CUT: stopped after 4 s",
        "| a | 1 |\n\n- seen\n- did not finish: b\n",
        "- 1 of 3 tests passed",
        "Steps that did not pass: stuck; slow tests.",
    ]:
        assert words in report.read_text()


@pytest.mark.parametrize("kernels, status", [("generated", 0), ("interpreted", 1)])
def test_the_command_must_train_on_generated_kernels(kernels, status, tmp_path):
    for name in ["run.py", "runner.py"]:
        shutil.copy(FOLDER / name, tmp_path)
    (tmp_path / "COMMIT").write_text("abc1234")
    (tmp_path / "bin").mkdir()
    command = tmp_path / "bin/gradhook"
    command.write_text(f"""#!/bin/sh\necho '{{"gpus": ["one"], "kernels": "{kernels}"}}'\n""")
    command.chmod(0o755)
    ended = subprocess.run([sys.executable, "run.py", "command"], cwd=tmp_path, check=False)
    assert ended.returncode == status
    assert "- parts not run: hooks, training," in (tmp_path / "gpu-report/report.md").read_text()


def test_the_usual_run_ends_within_eight_minutes_though_every_step_hangs(
    load, monkeypatch, tmp_path
):
    """No time passes but what the run waits for, and each wait takes all that it may."""
    run, runner, clock, started = load("run"), load("runner"), [0.0], []

    class Hanging(subprocess.Popen):
        def __init__(self, command, env, **keywords):
            super().__init__(["sleep", "1000"], **keywords)
            started.append((self, env))

        def wait(self, timeout):
            clock[0] += timeout + runner.KILL_SECONDS
            raise subprocess.TimeoutExpired(self.args, timeout)

    def doctor(command, env, timeout):
        clock[0] += timeout
        return '{"gpus": ["one"]}'

    (tmp_path / "COMMIT").write_text("abc1234")
    with monkeypatch.context() as patch:
        patch.setattr(run, "HERE", tmp_path)
        patch.setattr(run.signal, "signal", lambda *_: None)
        patch.setattr(subprocess, "Popen", Hanging)
        patch.setattr(subprocess, "check_output", doctor)
        patch.setattr(time, "monotonic", lambda: clock[0])
        patch.setattr(sys, "argv", ["run.py", f"--out={tmp_path}"])
        patch.setenv("GRADHOOK_KERNELS", "interpreted")
        assert run.main() == 1
    assert 7 * 60 < clock[0] < 8 * 60
    verdicts = dict(
        re.findall(r"(?m)^## (.*): (CUT|NOT RUN)", (tmp_path / "report.md").read_text())
    )
    assert list(verdicts.values()) == ["CUT"] * len(started)
    assert {super(Hanging, process).wait(60) for process, _ in started} == {-signal.SIGKILL}
    forced = [
        name for name, (_, env) in zip(verdicts, started, strict=True) if "GRADHOOK_KERNELS" in env
    ]
    assert next(iter(verdicts)) == "hooks on CUDA" and forced == ["timing the interpreter"]


def test_the_build_copies_what_the_steps_run_and_refuses_a_large_archive(
    load, monkeypatch, tmp_path
):
    build, run = load("build"), load("run")
    monkeypatch.setattr(build, "BUNDLE", bundle := tmp_path / "gradhook-gpu")
    monkeypatch.setattr(run, "HERE", bundle)
    build.copy_sources()
    words = [word for part in run.PARTS for step in run.steps(part, False) for word in step.command]
    scripts = [Path(word) for word in words if word.endswith(".py")]
    assert scripts and all(script.exists() for script in scripts)
    build.pack()
    assert (archive := tmp_path / "gradhook-gpu.tar.gz").exists()
    (bundle / "bin/noise").write_bytes(os.urandom(55 << 20))
    with pytest.raises(SystemExit, match="under 55 MiB"):
        build.pack()
    assert not archive.exists()
