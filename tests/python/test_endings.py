"""However a job ends, every process ends soon, with no abort. The group's timeout is 30 minutes."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parent / "scripts/ending.py"
LOST_PEER = (1, "TransportError")
INTERRUPTED = (-signal.SIGINT, "KeyboardInterrupt")
ENDINGS = {
    "no_clean_up": [(0, ""), (0, "")],
    "killed_peer": [LOST_PEER, (-signal.SIGKILL, "")],
    "interrupted_waiting": [INTERRUPTED, LOST_PEER],
    "interrupted_computing": [INTERRUPTED, INTERRUPTED],
    "exit_in_backward": [(3, ""), (0, "")],
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_process_ends(ending, tmp_path, environment):
    commands = [[sys.executable, SCRIPT, ending, str(rank), tmp_path / "store"] for rank in (0, 1)]
    ranks = [
        subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)
        for command in commands
    ]
    try:
        for rank, (status, words) in zip(ranks, ENDINGS[ending], strict=True):
            _, errors = rank.communicate(timeout=120)
            assert rank.returncode == status and words in errors, errors
    finally:
        for rank in ranks:
            rank.kill()
