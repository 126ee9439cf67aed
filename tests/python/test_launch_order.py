"""Two NCCL communicators on an emulated GPU: their collectives run in the order of their launches."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from gradhook._comm import _launch_order

SCRIPT = Path(__file__).parent / "scripts/two_communicators.py"
WITH_PYTORCH = [
    "a_collective_in_backward",
    "an_async_collective_in_flight",
    "a_collective_on_another_group",
    "a_collective_on_a_stream_of_fsdps",
]
SAFE_TO_OVERLAP = [
    "the_same_through_the_group",
    "two_hooks_with_a_communicator_each",
    "two_hooks_on_two_groups",
]


def run(cases, standin, environment, **settings):
    environment = {key: value for key, value in environment.items() if "NCCL" not in key}
    environment |= {"STANDIN_NCCL_CHECK_ORDER": "1", **settings}
    command = [sys.executable, SCRIPT, standin, *cases]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return dict(re.findall(r"(\w+) (overlaps|waits)", ended.stdout)), ended.stderr


def test_backward_waits_only_where_pytorch_has_another_communicator(standin, environment):
    found, log = run(WITH_PYTORCH + SAFE_TO_OVERLAP, standin, environment)
    assert found == dict.fromkeys(WITH_PYTORCH, "waits") | dict.fromkeys(
        SAFE_TO_OVERLAP, "overlaps"
    )
    assert "start every rank with NCCL_LAUNCH_ORDER_IMPLICIT=1" in log


def test_two_levels_keep_the_order_of_three_communicators(standin, environment):
    assert run(["between_nodes"], standin, environment)[0] == {"between_nodes": "waits"}


def test_backward_overlaps_where_nccl_keeps_the_order(standin, environment):
    found, log = run(WITH_PYTORCH, standin, environment, NCCL_LAUNCH_ORDER_IMPLICIT="1")
    assert found == dict.fromkeys(WITH_PYTORCH, "overlaps")
    assert "backward waits" not in log


def test_only_a_setting_from_the_start_of_the_process_counts(environment):
    """This one is with PyTorch's own NCCL, which needs no GPU to tell its version."""
    if not torch.distributed.is_nccl_available():
        pytest.skip("this PyTorch has no NCCL")
    script = (
        f"import os; os.environ['{_launch_order.SETTING}'] = '1'; import torch;"
        "from gradhook._comm._launch_order import is_implicit; print(is_implicit())"
    )
    for at_start, expected in [("0", "False\n"), ("1", "True\n")]:
        own = environment | {_launch_order.SETTING: at_start}
        assert (
            subprocess.check_output([sys.executable, "-c", script], env=own, text=True) == expected
        )
