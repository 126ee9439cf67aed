import json
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import gradhook

COMMAND = Path(sysconfig.get_path("scripts")) / "gradhook"


def test_the_command_comes_with_the_package(tmp_path):
    output = subprocess.check_output([COMMAND, "run", "--steps=20", "--json"], cwd=tmp_path)
    assert json.loads(output)["replicas_identical"]
    assert subprocess.run([COMMAND, "run", "--hook=nothing"], cwd=tmp_path).returncode == 2


def test_importing_it_does_not_import_pytorch():
    script = "import sys, gradhook; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_it_is_one_typed_abi3_wheel_without_libtorch():
    assert "-abi3-" in metadata.distribution("gradhook").read_text("WHEEL")
    assert (Path(gradhook.__file__).parent / "py.typed").exists()
    assert "torch" not in subprocess.check_output(["ldd", gradhook._native.__file__], text=True)


def test_every_exported_name_exists_and_every_error_has_the_base():
    for name in gradhook.__all__:
        exported = getattr(gradhook, name)
        assert not name.endswith("Error") or issubclass(exported, gradhook.Error)
