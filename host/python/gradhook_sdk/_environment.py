"""What a hook finds of Python in the sandbox, where any system call would be a bare trap.

This only explains. The confinement is WebAssembly's, whatever a hook does to these objects.
"""

import builtins
import importlib
import io
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, Literal, NoReturn

from gradhook_sdk._context import log

MODULES = (
    *("abc", "array", "bisect", "cmath", "collections", "collections.abc", "contextlib", "copy"),
    *("dataclasses", "decimal", "enum", "fnmatch", "fractions", "functools", "heapq", "itertools"),
    *("json", "math", "numbers", "operator", "re", "string", "struct", "sys", "textwrap", "types"),
    *("typing", "warnings"),
)
"""What a hook may import. No file can be read later, so they are loaded as the runtime is built."""

# What those import only when they first need it.
_INDIRECT = ("__future__", "_pylong", "annotationlib", "ast", "encodings.ascii", "unicodedata")

_ADVICE = {
    "numpy": "tensors stay in the host, so use gradhook_sdk's ops",
    "torch": "tensors stay in the host, so use gradhook_sdk's ops",
    "random": "use gradhook_sdk.Key, which ranks and checkpoints agree on",
    "time": "it has no clock, so claim reads_timings, or use gradhook_sdk.step()",
    "logging": "use print or gradhook_sdk.log",
}


class LogStream(io.TextIOBase):
    """Sends whole lines to the log."""

    def __init__(self, level: Literal["info", "warning"]) -> None:
        self._level, self._unfinished = level, ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        for line in lines:
            log(line, self._level)
        return len(text)

    def flush(self) -> None:
        if self._unfinished:
            self.write("\n")


STREAMS = (LogStream("info"), LogStream("warning"))


def load_modules() -> None:
    for name in MODULES + _INDIRECT:
        importlib.import_module(name)


def enter() -> dict[str, Any]:
    """Cuts the interpreter off from its system, and returns the builtins for the hook."""
    sys.stdout, sys.stderr = STREAMS
    sys.stdin = None
    sys.meta_path[:] = [_NoFinder()]
    # The compiler, too, opens a file, to quote a syntax error.
    sys.addaudithook(_refuse_files)
    for name in ("time", "monotonic", "perf_counter", "process_time", "sleep"):
        setattr(time, name, _lacking(f"time.{name}", "clock"))
    warnings.showwarning = _show_warning
    own = {name: _lacking(name, "terminal") for name in ("input", "breakpoint", "help")}
    return {**vars(builtins), **own, "__import__": _import}


def _missing(name: str) -> ModuleNotFoundError:
    offered = f"a hook is one file, and can import gradhook_sdk, {', '.join(MODULES)}"
    advice = _ADVICE.get(name.partition(".")[0], offered)
    return ModuleNotFoundError(f"the sandbox has no module `{name}`; {advice}", name=name)


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    if level or name.partition(".")[0] not in (*MODULES, *_INDIRECT, "gradhook_sdk"):
        raise _missing("." * level + name)
    return builtins.__import__(name, globals, locals, fromlist)


class _NoFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> NoReturn:
        raise _missing(name)


def _refuse_files(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        raise PermissionError(
            f"the sandbox has no files; give what {arguments[0]!r} holds as options"
        )


def _lacking(name: str, what: str) -> Callable[..., NoReturn]:
    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise OSError(f"the sandbox has no {what}, so a hook can't call {name}()")

    return refuse


def _show_warning(
    message: Any, category: type, filename: str, lineno: int, file: Any = None, line: Any = None
) -> None:
    log(f"line {lineno}: {category.__name__}: {message}", "warning")
