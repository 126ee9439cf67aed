import fcntl
import os
import pickle
import subprocess
import textwrap
from pathlib import Path

import pytest
import python_hooks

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


@pytest.fixture(scope="session")
def first_use(tmp_path_factory):
    """Builds the runtime for hooks in Python, once for all workers, and has the tests use it."""
    shared = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        shared = shared.parent
    record = shared / "first-use.pickle"
    with (shared / "first-use.lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        if not record.exists():
            outcome = python_hooks.use_for_the_first_time(tmp_path_factory.mktemp("first-use"))
            record.write_bytes(pickle.dumps(outcome))
    file, printed = pickle.loads(record.read_bytes())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADHOOK_CACHE_DIR", str(file.parent))
        yield file, printed


@pytest.fixture
def hook_of(tmp_path):
    """Makes a hook whose loop over the gradients `g` has this body."""

    def write(body):
        path = tmp_path / "mean.py"
        body = textwrap.indent(textwrap.dedent(body).strip(), " " * 8)
        path.write_text(f"{python_hooks.MEAN}{body}\n")
        return path

    return write
