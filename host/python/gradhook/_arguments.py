"""Checks what users pass in, before the native module sees it."""

import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

from gradhook import _native
from gradhook._errors import UsageError

Path = str | os.PathLike[str]
Options = Mapping[str, object]


def path(name: str, given: object) -> str:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text:
        raise UsageError(f"{name} must be a string or a path, and is {given!r}")
    return text


def count(name: str, given: Any) -> int:
    try:
        whole = int(given) if isinstance(given, float) and given.is_integer() else given
        if 0 <= (number := operator.index(whole)) < 2**63:
            return number
    except TypeError:
        pass
    raise UsageError(f"{name} must be a whole number from 0, and is {given!r}")


def pairs(options: Options | None) -> list[tuple[str, object]]:
    if not isinstance(options, Mapping | None):
        raise UsageError(f"options must be a dict of names and values, and is {options!r}")
    return [(str(name), value) for name, value in (options or {}).items() if value is not None]


def policy(
    hook: Path | _native.Policy,
    options: Options | None,
    on_failure: str | None,
    exclude: Sequence[str],
    between: str | None = None,
    replaces: _native.Policy | None = None,
) -> _native.Policy:
    if isinstance(hook, _native.Policy):
        return hook
    return _native.Policy(
        path("the hook", hook),
        pairs(options),
        None if on_failure is None else str(on_failure),
        [exclude] if isinstance(exclude, str) else [str(each) for each in exclude or ()],
        None if between is None else str(between),
        replaces,
    )
