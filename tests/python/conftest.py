import os
import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def repository():
    return REPOSITORY


@pytest.fixture(scope="session")
def test_hooks():
    """The folder that holds the compiled hooks of tests/hooks."""
    target = "wasm32-unknown-unknown"
    folder = REPOSITORY / os.environ.get("CARGO_TARGET_DIR", "target")
    packages = [f"--package={crate.name}" for crate in (REPOSITORY / "tests/hooks").iterdir()]
    command = ["cargo", "build", "--profile=hook", f"--target={target}", *packages]
    subprocess.run([*command, f"--target-dir={folder}"], cwd=REPOSITORY, check=True)
    return folder / target / "hook"


@pytest.fixture(scope="session")
def standin():
    """The folder that holds the emulated driver and NCCL."""
    import emulated_gpu

    return emulated_gpu.build()


@pytest.fixture
def environment():
    """For scripts that run as ranks on this machine."""
    return os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
