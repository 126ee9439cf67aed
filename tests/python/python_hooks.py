"""What the tests of hooks in Python share. Their fixtures are in conftest.py."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

REPOSITORY = Path(__file__).parents[2]
EXAMPLES = REPOSITORY / "examples/python-hooks"
MISBEHAVING = Path(__file__).parent / "hooks/misbehaving.py"
COMMAND = [sys.executable, "-m", "gradhook"]
SHAPES = {"fc": (40, 300), "bias": (40,), "conv": (8, 4, 3, 3), "scalar": (), "empty": (0, 3)}
MEAN = "import gradhook_sdk as gh\n\n@gh.hook\ndef mean(bucket):\n    for g in bucket:\n"
POWERSGD = ("powersgd", {"rank": 3}, {"matrix_approximation_rank": 3, "start_powerSGD_iter": 0})


def command(*arguments, status=0, **keywords):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **keywords
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def without_componentize_py(folder, cache):
    (folder / "componentize_py.py").write_text("raise ImportError")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "GRADHOOK_CACHE_DIR": str(cache)}


def use_for_the_first_time(folder):
    """Three processes start together on a damaged cache. Gives its file, and what they printed."""
    cache, hook = folder / "cache", EXAMPLES / "powersgd.py"
    refusal = command("inspect", hook, status=2, env=without_componentize_py(folder, cache))
    assert "pip install componentize-py==" in refusal
    file = next(cache.glob("*.lock")).with_suffix(".bin")
    file.write_bytes(b"\x7fELF" * 100)
    file.chmod(0o600)
    (cache / "python-build-killed").mkdir()
    os.utime(cache / "python-build-killed", (0, 0))
    environment = os.environ | {"GRADHOOK_CACHE_DIR": str(cache)}
    inspect = [*COMMAND, "inspect", hook]
    ranks = [
        subprocess.Popen(inspect, env=environment, stderr=subprocess.PIPE, text=True)
        for _ in range(3)
    ]
    printed = [rank.communicate(timeout=900)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0, 0], printed
    return file, printed


def gradients(ranks=3, steps=1, shapes=SHAPES):
    random = np.random.default_rng(0)
    return [
        {name: random.standard_t(3, (ranks, *shape)).astype("f4") for name, shape in shapes.items()}
        for _ in range(steps)
    ]
