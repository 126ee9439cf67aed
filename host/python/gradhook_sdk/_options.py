"""A hook's options, which are its function's keyword arguments."""

import inspect
import re
import types
import typing
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

BOOLEAN, INTEGER, NUMBER, TEXT, NUMBERS, NUMBER_OR_NUMBERS = range(6)

_KINDS: dict[object, int] = {
    bool: BOOLEAN,
    int: INTEGER,
    float: NUMBER,
    str: TEXT,
    list: NUMBERS,
    tuple: NUMBERS,
    Sequence: NUMBERS,
}
_CHOICES = "bool, int, float, str, Literal[...], list[int], list[float] or float | list[float]"


class OptionError(Exception):
    def __init__(self, option: str, requirement: str) -> None:
        super().__init__(f"the option `{option}` {requirement}")
        self.option, self.requirement = option, requirement


def ensure(holds: bool, option: str, requirement: str) -> None:
    """In `configure`, refuses `option` unless `holds`. `requirement` is like "must be above 0"."""
    if not holds:
        raise OptionError(option, requirement)


class Option(NamedTuple):
    name: str
    kind: int
    default: Any
    help: str
    choices: tuple[object, ...]
    has_integers: bool
    """The host has lists of floats only."""

    def checked(self, value: Any) -> Any:
        """What the hook gets for a value from the host."""
        fits = not self.choices or value in (*self.choices, self.default)
        ensure(fits, self.name, f"must be one of {', '.join(map(repr, self.choices))}")
        if not (self.has_integers and isinstance(value, list)):
            return value
        ensure(all(each.is_integer() for each in value), self.name, "must have whole numbers")
        return [int(each) for each in value]


def options_of(function: Callable[..., object]) -> list[Option]:
    given = list(inspect.signature(function).parameters.values())
    if not given or given[0].kind > inspect.Parameter.POSITIONAL_OR_KEYWORD:
        raise TypeError(f"{function.__name__} must take the bucket as its first argument")
    helps = _helps(inspect.getdoc(function) or "")
    namespace = inspect.unwrap(function).__globals__
    return [_option(each, helps.get(each.name, ""), namespace) for each in given[1:]]


def _option(parameter: inspect.Parameter, help: str, namespace: dict[str, Any]) -> Option:
    name, default, hint = parameter.name, parameter.default, parameter.annotation
    if default is parameter.empty or parameter.kind is parameter.POSITIONAL_ONLY:
        raise TypeError(f"the option `{name}` must be a keyword argument with a default")
    if hint is parameter.empty:
        are_integers = type(default) in (list, tuple) and {*map(type, default)} == {int}
        hint = list[int] if are_integers else type(default)
    elif isinstance(hint, str):
        hint = eval(hint, namespace)

    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    members = [
        each for each in (typing.get_args(hint) if is_union else [hint]) if each is not type(None)
    ]
    choices: tuple[object, ...] = ()
    if len(members) == 1 and typing.get_origin(members[0]) is Literal:
        choices = typing.get_args(members[0])
        members = [type(choice) for choice in choices]
    kinds = {_KINDS.get(typing.get_origin(member) or member) for member in members}
    if kinds == {INTEGER, NUMBER}:
        kinds = {NUMBER}
    elif kinds == {NUMBER, NUMBERS}:
        kinds = {NUMBER_OR_NUMBERS}
    items = {item for member in members for item in typing.get_args(member)} - {...}
    if not items <= {int, float} or len(kinds) != 1 or (kind := kinds.pop()) is None:
        raise TypeError(f"annotate the option `{name}` as {_CHOICES}, with `| None` if you like")
    return Option(name, kind, _fit(name, kind, default), help, choices, items == {int})


def _fit(name: str, kind: int, default: Any) -> Any:
    """The default as the host would give it, so that setting it changes nothing."""
    if default is None or (kind in (BOOLEAN, INTEGER, TEXT) and _KINDS.get(type(default)) == kind):
        return default
    if kind in (NUMBER, NUMBER_OR_NUMBERS) and type(default) in (int, float):
        return float(default)
    if kind in (NUMBERS, NUMBER_OR_NUMBERS) and type(default) in (list, tuple):
        return [_fit(name, NUMBER, each) for each in default]
    raise TypeError(f"the default of the option `{name}`, {default!r}, doesn't fit its annotation")


def _helps(docstring: str) -> dict[str, str]:
    """From lines such as `rank: The help.`, which may go on in lines that are indented more."""
    entries = re.finditer(r"^( +)(\w+)(?: \(.*?\))?: (.*(?:\n\1 +.*)*)", docstring, re.M)
    return {entry[2]: " ".join(entry[3].split()) for entry in entries}
