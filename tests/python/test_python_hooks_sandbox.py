"""The sandbox around hooks in Python."""

import re

import gradhook
import numpy as np
import pytest
from python_hooks import MISBEHAVING, command, gradients

pytestmark = pytest.mark.usefixtures("first_use")


CAUSES = {
    "endless_loop": "guest_seconds = 0.5",
    "endless_loop_in_c": "guest_seconds = 0.5",
    "recursion": "RecursionError",
    "recursion_in_c": "guest_stack_bytes|RecursionError",
    "panic": "ValueError: on purpose",
    "exit": "SystemExit: 3",
    "trap": "unreachable",
    "out_of_bounds": "IndexError",
    "division_by_zero": "ZeroDivisionError",
    "memory_hog": "guest_memory_bytes",
    "tensor_hog": "tensor_bytes",
    "state_hog": "state_bytes",
    "handle_hog": "handles_per_bucket",
    "op_hog": "ops_per_bucket",
    "work_hog": "work_per_bucket",
    "send_hog": "sent_bytes_per_bucket",
    "read_hog": "read_bytes_per_bucket",
    "empty_reads": "work_per_bucket",
    "log_flood": "log_bytes_per_bucket",
    "control_characters": re.escape(r"one\u{1b}[2J\ntwo"),
    "bad_handle": "0x3039 is not a tensor handle",
    "stale_handle": "kept from an earlier call",
    "bad_shape": r"\[2, 3\] and \[4, 5\].*in misbehaving.*in multiply_misfits",
    "caught_rejection": r"\[2, 3\] and \[4, 5\]",
    "ignored_rejection": "0x3039 is not a tensor handle",
    "last_rejection": "0x3039 is not a tensor handle",
    "bad_index": "index out of range",
    "bad_slice": r"slice: .*\[4\]",
    "bad_root": "there is no rank 3 among 3",
    "no_output": "it wrote no output for `w`",
    "different_collective": "an all-gather of 4 f32",
    "different_count": "of 5 f32",
    "different_dtype": "of 4 i32",
    "extra_collective": r"an all-reduce \(sum\) of 4 f32",
    "drift": "result",
    "file": "the sandbox has no files",
    "raw_file": "FileNotFoundError|something that the sandbox lacks",
    "clock": "the sandbox has no clock",
    "raw_clock": "something that the sandbox lacks",
}
LOWER_LIMITS = {
    "endless_loop": "guest_seconds = 0.5",
    "endless_loop_in_c": "guest_seconds = 0.5",
    # At the defaults, a busy machine would stop these by their time.
    "handle_hog": "handles_per_bucket = 1000",
    "op_hog": "ops_per_bucket = 1000",
    "empty_reads": "work_per_bucket = 1e6",
    "read_hog": "read_bytes_per_bucket = 2e6",
}


@pytest.mark.parametrize("fault", CAUSES)
def test_a_misbehaving_hook_is_contained(tmp_path, caplog, fault):
    inputs = gradients(steps=3, shapes={"w": (8,)})

    def run(on_failure):
        (tmp_path / "hook.toml").write_text(
            f"[hook]\nuse = '{MISBEHAVING}'\non_failure = '{on_failure}'\ncheck_every = 1\n"
            f"[limits]\n{LOWER_LIMITS.get(fault, '')}"
        )
        return gradhook.simulate(tmp_path / "hook.toml", inputs, {"fault": fault})

    with pytest.raises(gradhook.HookError, match=f"(?s){CAUSES[fault]}"):
        run("raise")
    caplog.clear()
    for step, given, gain in zip(run("dense"), inputs, [2, 1, 1], strict=True):
        np.testing.assert_allclose(step.outputs["w"], [gain * given["w"].mean(0)] * 3, atol=1e-5)
    warnings = [message for message in caplog.messages if "averaged exactly" in message]
    assert warnings == warnings[:1] * 3
    assert "rank 1" in warnings[0] and re.search(CAUSES[fault], warnings[0], re.S)


def test_an_overflow_does_not_last_in_state():
    inputs = gradients(steps=2, shapes={"w": (8,)})
    last = gradhook.simulate(MISBEHAVING, inputs, {"fault": "late_overflow"})[-1]
    assert np.isfinite(last.residuals["w"]).all()


def test_the_file_never_runs_outside_the_sandbox(tmp_path):
    (tmp_path / "escape.py").write_text("open('escaped', 'w')\n")
    assert "has no files" in command("inspect", "escape.py", status=2, cwd=tmp_path)
    assert not (tmp_path / "escaped").exists()
