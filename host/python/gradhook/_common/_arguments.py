"""Checks what users pass in, before the native module sees it."""

import contextlib
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradhook import _native
from gradhook._common._specs import PolicySpec, RuleSpec
from gradhook._errors import UsageError

Path = str | os.PathLike[str]
Options = Mapping[str, object]
Rules = Sequence[Mapping[str, Any]]

_RULE = 'a dict such as {"match": ["*embed*"], "use": "quantize", "options": {"format": "int8"}}'


class Keywords(NamedTuple):
    """The arguments of `register`, which has their meanings. Other front ends take most of them."""

    hook: Path | _native.Policy
    options: Options | None
    optimizer: object
    on_failure: str | None
    exclude: Sequence[str]
    seed: int
    between: str | None
    ranks_per_node: int | None
    rules: Rules | None
    measure_every: int | None
    scaler: torch.amp.GradScaler | None = None
    transport: str = "torch"
    replicate_group: object = None
    tensor_group: object = None
    copies: Sequence[str] | None = None
    elastic: bool = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any]) -> "Keywords":
        return cls(**{name: arguments[name] for name in cls._fields if name in arguments})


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


def share(name: str, given: Any) -> float:
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if 0 <= (number := float(given)) <= 1:
            return number
    raise UsageError(f"{name} must be a number from 0 to 1, and is {given!r}")


def pairs(options: Options | None) -> list[tuple[str, object]]:
    if not isinstance(options, Mapping | None):
        raise UsageError(f"options must be a dict of names and values, and is {options!r}")
    return [(str(name), value) for name, value in (options or {}).items() if value is not None]


def process_group(given: object, is_elastic: bool = False) -> dist.ProcessGroup | None:
    """None stands for the default group, and without one for this process alone.

    A rank that `is_elastic` has no default.
    """
    if type(given).__module__.startswith("torchft."):
        raise UsageError(
            "the members of torchft's groups change; give its Manager to gradhook.torchft.LocalSGD "
            "or gradhook.torchft.DataParallel"
        )
    if not isinstance(given, dist.ProcessGroup | None):
        raise UsageError(f"group must be a process group that this rank is in, not {given!r}")
    has_default = dist.is_initialized() and not is_elastic
    return dist.group.WORLD if given is None and has_default else given


def policy(given: Keywords, replaces: _native.Policy | None = None) -> _native.Policy:
    if isinstance(given.hook, _native.Policy):
        return given.hook
    if isinstance(rules := given.rules, str) or not isinstance(rules, Sequence | None):
        raise UsageError(f"rules must be a list, each item {_RULE}, and is {rules!r}")
    spec = PolicySpec(
        None if given.on_failure is None else str(given.on_failure),
        patterns(given.exclude or ()),
        None if given.between is None else str(given.between),
        None if rules is None else [_rule(number, rule) for number, rule in enumerate(rules, 1)],
        None if given.measure_every is None else count("measure_every", given.measure_every),
    )
    return _native.Policy(path("the hook", given.hook), pairs(given.options), spec, replaces)


def patterns(given: Iterable[object]) -> list[str]:
    return [given] if isinstance(given, str) else [str(each) for each in given]


def _rule(number: int, given: object) -> RuleSpec:
    if not (
        isinstance(given, Mapping)
        and given.keys() <= {"match", "use", "options"}
        and isinstance(given.get("match"), Iterable)
    ):
        raise UsageError(f"rule {number} must be {_RULE}, and is {given!r}")
    hook = None if given.get("use") is None else path(f"rule {number}'s hook", given["use"])
    return RuleSpec(patterns(given["match"]), hook, pairs(given.get("options")))
