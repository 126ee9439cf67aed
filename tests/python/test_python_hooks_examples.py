"""The examples of hooks in Python."""

import os
import subprocess
import sys
from pathlib import Path

import gradhook
import numpy as np
import pytest
import torch
from python_hooks import EXAMPLES, POWERSGD, gradients

pytestmark = pytest.mark.usefixtures("first_use")


DGC = [("dgc", *[{"compress_ratio": 0.02, "resample": choice}] * 2) for choice in (True, False)]


def assert_example_is_the_builtin(name, options, builtin_options, ranks, steps, device):
    inputs = gradients(ranks, steps)
    example = gradhook.simulate(EXAMPLES / f"{name}.py", inputs, options, seed=5, device=device)
    builtin = gradhook.simulate(name, inputs, builtin_options, seed=5, device=device)
    for found, expected in zip(example, builtin, strict=True):
        np.testing.assert_equal(found.outputs, expected.outputs)
        np.testing.assert_equal(found.residuals, expected.residuals)
    assert example[-1].residuals["fc"].any()
    assert name != "dgc" or example[-1].metrics["adaptations"] > 0


@pytest.mark.parametrize("case", [POWERSGD, *DGC])
def test_examples_give_the_builtins_bits(case):
    assert_example_is_the_builtin(*case, ranks=3, steps=12, device="cpu")


def test_examples_give_the_builtins_bits_in_the_standin(standin):
    script = f"""
import test_python_hooks_examples as tests
for case in {[POWERSGD, DGC[1]]}:
    tests.assert_example_is_the_builtin(*case, ranks=2, steps=4, device="cuda")
"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(standin)}
    here = Path(__file__).parent
    subprocess.run([sys.executable, "-c", script], cwd=here, env=environment, check=True)


def test_a_replayed_step_does_not_call_the_hook(tmp_path):
    path = tmp_path / "counted.py"
    path.write_text("""
import gradhook_sdk as gh
calls = []

@gh.hook(repeats=True)
def counted(bucket):
    calls.append(gh.step())
    for g in bucket:
        g.average()

@counted.begin_step
def report():
    gh.set_metric("calls", len(calls))
""")
    steps = gradhook.simulate(path, gradients(steps=20))
    assert 0 < steps[5].metrics["calls"] == steps[-1].metrics["calls"]

    # Without a `begin_step`, it doesn't enter the sandbox at all.
    reducer, seconds = gradhook.Reducer({"w": (30, 40)}, EXAMPLES / "powersgd.py"), []
    for _ in range(20):
        reducer.reduce(torch.ones(1200))
        seconds.append(reducer.stats()["seconds"]["guest"])
    assert 0 < seconds[5] == seconds[-1]
