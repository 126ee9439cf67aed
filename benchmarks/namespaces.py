"""Runs a section in a network namespace of its own, so the machine's network is never touched."""

import os
import subprocess
import sys
from collections.abc import Callable

from . import REPOSITORY


def run(
    section: str, needs: str, probe: str, function: Callable[..., None], *arguments: object
) -> None:
    """Calls `function` in a new process, or says what is missing if the command `probe` fails."""
    isolate = ["unshare", "--net", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    command = f"{' '.join(isolate)} sh -c '{probe}'"
    tried = subprocess.run(command, shell=True, capture_output=True, text=True, check=False)
    if tried.returncode != 0:
        print(f"\nSkipped {section}: it needs {needs} to work ({tried.stderr.strip()}).")
        return
    name = function.__name__
    code = f"from {function.__module__} import {name}; {name}(*{arguments!r})"
    # PyTorch's advice on DDP's options would land in the middle of tables.
    environment = os.environ | {"TORCH_CPP_LOG_LEVEL": "ERROR"}
    sys.stdout.flush()
    subprocess.run(
        [*isolate, sys.executable, "-c", code], cwd=REPOSITORY, env=environment, check=True
    )
