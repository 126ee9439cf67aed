"""Rehearses the GPU bundle's scripts on the CPU, so that they still work when a GPU is at hand."""

import runpy
import subprocess
import sys
import types

import pytest
from models import AT_ONCE


def rehearse(script, environment):
    command = [sys.executable, script, "--rehearse"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0, ended.stderr
    return [line[2:-2].split(" | ") for line in ended.stdout.splitlines()[2:]]


def test_the_ddp_checks_pass(repository, environment):
    rows = rehearse(repository / "tests/gpu/ddp.py", environment)
    assert [row[-1] for row in rows] == ["passed"] * 3


def test_every_built_in_is_timed_and_no_device_time_is_made_up(repository, environment):
    rows = rehearse(repository / "tests/gpu/timing.py", environment)
    assert {row[1].split(",")[0] for row in rows} == {"a copy", *AT_ONCE}
    assert all(
        device == "" and 0 < float(host) <= float(whole) for _, _, device, host, whole, *_ in rows
    )


@pytest.mark.parametrize(
    "command, verdict",
    [
        (["echo", "test result: ok. 3 passed"], "passed"),
        (["echo", "test result: ok. 0 passed"], "FAILED: it checked nothing"),
        (["sh", "-c", "echo test result: ok. 3 passed; exit 3"], "FAILED with status 3"),
        (["sh", "-c", "sleep 100 & sleep 100"], "FAILED: stopped after 2 s"),
        (["no-such-tool"], "NOT RUN: no-such-tool is not installed"),
    ],
)
def test_a_step_passes_only_if_it_has_checked_something(repository, command, verdict):
    bundle = types.SimpleNamespace(**runpy.run_path(str(repository / "tests/gpu/run.py")))
    assert bundle.run(bundle.Step("a step", command, bundle.RAN_TESTS), limit=2)[0] == verdict
