"""The examples of hooks in Python."""

import json
import os
import subprocess
import sys
from pathlib import Path

import gradhook
import numpy as np
import pytest
import torch
from python_hooks import EXAMPLES, POWERSGD, command, gradients

pytestmark = pytest.mark.usefixtures("first_use")

EDEN = EXAMPLES / "eden.py"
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


def assert_eden_on_a_gpu_follows_the_cpu():
    inputs = gradients(ranks=2, steps=3)
    cpu, gpu = (gradhook.simulate(EDEN, inputs, device=device) for device in ["cpu", "cuda"])
    # The backends add up a block's norm in different orders, but in float64.
    for found, expected in zip(gpu, cpu, strict=True):
        np.testing.assert_allclose(found.outputs["fc"], expected.outputs["fc"], atol=1e-5)


@pytest.mark.parametrize("ranks", [1, 4])
def test_eden_has_the_papers_error_and_no_bias(ranks):
    """At 2 bits, a rank's squared error is 0.134 of the squared norm.

    That takes rotated values that are near normal, so no few elements may outweigh their block.
    """
    gradient = np.random.default_rng(0).laplace(1, 3, (16, 1024)).astype("f4")
    steps = gradhook.simulate(EDEN, [{"w": np.stack([gradient] * ranks)}] * 40)
    errors = np.array([step.outputs["w"][0] - gradient for step in steps])
    expected = 0.134 / ranks * (gradient**2).mean()
    np.testing.assert_allclose((errors**2).mean(), expected, rtol=0.02)
    np.testing.assert_allclose((errors.mean(0) ** 2).mean(), expected / 40, rtol=0.05)


def test_eden_is_short_and_takes_one_pass_to_encode_and_one_for_each_rank():
    assert len(EDEN.read_text().splitlines()) <= 40
    run = json.loads(command("run", EDEN, "--ranks=3", "--steps=3", "--profile", "--json"))
    passes = [[op.split("(")[0] for op in row["ops"]] for row in run["profile"]["passes"]]
    own = {"fill_signs", "hadamard", "bucketize", "look_up", "pack", "unpack"}
    decoding = ["unpack", "look_up", "hadamard", "fill_signs"]
    assert [[op for op in ops if op in own] for ops in passes if own & set(ops)] == [
        ["fill_signs", "hadamard", "bucketize", "look_up", "pack"],
        decoding,
        decoding,
    ]


def test_examples_give_the_builtins_bits_in_the_standin(standin):
    script = f"""
import test_python_hooks_examples as tests
for case in {[POWERSGD, DGC[1]]}:
    tests.assert_example_is_the_builtin(*case, ranks=2, steps=4, device="cuda")
tests.assert_eden_on_a_gpu_follows_the_cpu()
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
