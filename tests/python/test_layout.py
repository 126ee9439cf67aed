"""The package's modules depend on each other in one direction, and keep to their own members."""

import ast
import graphlib
import pickle
import subprocess
import sys
from pathlib import Path

import gradhook
import pytest

PACKAGE = Path(gradhook.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
    if path != PACKAGE / "__init__.py"
}


def imports_of(path):
    """The package's modules that it names, also in a function or under TYPE_CHECKING."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [each.name.partition(".") for each in node.names]
            yield from (module for package, _, module in names if package == "gradhook")
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            if node.module.partition(".")[0] == "gradhook":
                for each in node.names:
                    whole = f"{node.module}.{each.name}".removeprefix("gradhook.")
                    assert "." in whole or whole.startswith("_"), f"{path} imports the package"
                    yield whole if whole in SOURCES else whole.rpartition(".")[0]


@pytest.mark.parametrize(
    "unit", [lambda name: name, lambda name: name.partition(".")[0]], ids=["modules", "folders"]
)
def test_there_is_no_circle_of_imports(unit):
    graph = {unit(name): set() for name in SOURCES}
    for name, path in SOURCES.items():
        graph[unit(name)] |= {unit(each) for each in imports_of(path) if each in SOURCES} - {
            unit(name)
        }
    assert unit("_core._session") in graph[unit("_fsdp._fsdp_session")]
    graphlib.TopologicalSorter(graph).prepare()


def test_nothing_reaches_into_another_objects_private_members(repository):
    pytest.importorskip("ruff")

    def check(*arguments, **keywords):
        command = [sys.executable, "-m", "ruff", "check", "--no-cache", *arguments]
        return subprocess.run(command, cwd=repository, capture_output=True, text=True, **keywords)

    reaching = "def engine_of(hook):\n    return hook._session.engine\n"
    assert "SLF001" in check("--stdin-filename=host/python/gradhook/_new.py", input=reaching).stdout
    checked = check("--select=SLF001", "host/python/gradhook")
    assert checked.returncode == 0, checked.stdout
    excused = [name for name, path in SOURCES.items() if "noqa" in path.read_text()]
    assert excused == ["_core._front_end"]


@pytest.mark.parametrize(
    "name",
    [
        "_dcp.DistributedState",
        "_ddp._BeforeForward",
        "_ddp._fail_again",
        "_ddp.gradhook_hook",
        "_errors.UsageError",
        "_hook.Hook",
        "_local_sgd.LocalSGD",
        "_model_watch._InputCheck",
        "_optimizer.DGCSGD",
        "_reducer.Handle",
        "_reducer.Reducer",
        "_register.register",
    ],
)
def test_what_stored_pickles_and_tracebacks_name_stays_in_its_module(name):
    module, member = f"gradhook.{name}".rsplit(".", 1)
    assert pickle.loads(f"c{module}\n{member}\n.".encode()).__module__ == module
