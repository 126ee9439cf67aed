"""The host's functions, under the names in hook.wit, with `_` for `-`."""

import importlib
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

SCRIPT = "<hook>"
"""The file name in the hook's code objects. The host knows the real one."""


class _Outside:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise RuntimeError(
            "gradhook_sdk works only in gradhook's sandbox; give the file's path to "
            "gradhook.register or gradhook.simulate, and don't call the hook yourself"
        )


def _bindings(interface: str) -> Any:
    if sys.platform != "wasi":
        return _Outside()
    return importlib.import_module(f"wit_world.imports.{interface}")


script = _bindings("script")
types = _bindings("types")


def crash(places: Iterable[tuple[FrameType, int | None]], message: str) -> None:
    """Fails the hook with a traceback. `places` start with the outermost call."""
    own = [
        (line or 0, frame.f_code.co_name)
        for frame, line in places
        if frame.f_code.co_filename == SCRIPT
    ]
    script.crash(own, message.encode(errors="backslashreplace").decode())


def _checked(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        result = function(*arguments)
        if script.was_rejected():
            places = []
            frame: FrameType | None = sys._getframe()
            while frame:
                places.append((frame, frame.f_lineno))
                frame = frame.f_back
            crash(reversed(places), "")
        return result

    return call


class _Interface:
    """Stops at a call that the host rejects, while the hook's lines are still on the stack."""

    def __init__(self, name: str) -> None:
        self._module = _bindings(name)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        call = _checked(getattr(self._module, name))
        setattr(self, name, call)
        return call


context = _Interface("context")
tensors = _Interface("tensors")
ops = _Interface("ops")
collectives = _Interface("collectives")
