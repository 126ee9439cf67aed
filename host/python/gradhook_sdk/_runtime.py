"""The program that componentize-py builds. It implements `policy` for the file that the host has."""

import functools
import importlib
import inspect
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

from gradhook_sdk import _environment, _hook, _host
from gradhook_sdk._arguments import text
from gradhook_sdk._bucket import bucket_of
from gradhook_sdk._context import fail
from gradhook_sdk._options import OptionError

policy: Any = importlib.import_module("wit_world.exports.policy")
Err: Any = importlib.import_module("componentize_py_types").Err
_environment.load_modules()

# componentize-py makes a new `Policy` for each call.
_options: dict[str, Any] = {}


def _reported(export: Callable[..., Any]) -> Callable[..., Any]:
    """An exception that left an export would reach the host as a bare trap."""

    @functools.wraps(export)
    def call(*arguments: Any) -> Any:
        try:
            try:
                return export(*arguments)
            finally:
                for stream in _environment.STREAMS:
                    stream.flush()
        except Err:
            raise
        except BaseException as error:
            if isinstance(error, SyntaxError) and error.filename == _host.SCRIPT:
                place = (error.lineno or 0, "<module>")
                _host.script.crash([place], f"{type(error).__name__}: {error.msg}")
            message = f"{type(error).__name__}: {error}".removesuffix(": ")
            _host.crash(traceback.walk_tb(error.__traceback__), message)

    return call


class Policy:
    @_reported
    def describe(self) -> Any:
        hook = _load()
        specs = [
            policy.OptionSpec(name, kind, None if default is None else _value(name, default), help)
            for name, kind, default, help, *_ in hook.options
        ]
        summary = " ".join((inspect.getdoc(hook.reduce) or "").partition("\n\n")[0].split())
        name, version = hook.reduce.__name__, text(hook.version, "the version")
        return policy.Description(name, version, summary, specs, _settings(hook.trial_options))

    @_reported
    def configure(self, settings: list[Any]) -> Any:
        hook = _hook.declared[0]
        _options.update({option.name: option.default for option in hook.options})
        _options.update({setting.name: setting.value.value for setting in settings})
        try:
            _options.update({each.name: each.checked(_options[each.name]) for each in hook.options})
            more = _hook.checked(_call("configure") or _hook.Claims())
        except OptionError as error:
            refusal = text(error.option, "an option"), text(error.requirement, "a requirement")
            raise Err(policy.OptionError(*refusal)) from None
        if "begin_step" not in hook.callbacks:
            _host.script.skip_begin_step()
        claims: dict[str, Any] = {**hook.provenance, **hook.claims, **more}
        if "learning_rate" in claims:
            claims["learning_rate"] = float(claims["learning_rate"])
        return _settings({name.replace("_", "-"): value for name, value in claims.items()})

    @_reported
    def begin_step(self) -> None:
        _call("begin_step")

    @_reported
    def reduce(self, handles: list[Any]) -> None:
        reduce: Callable[..., object] = _hook.declared[0].reduce
        if reduce(bucket_of(handles), **_options) is not None:
            fail("it returned a value; write each gradient's result with `g.output[...] = value`")


def _load() -> _hook.Hook:
    module = sys.modules["hook"] = types.ModuleType("hook")
    vars(module)["__builtins__"] = _environment.enter()
    exec(compile(_host.script.source(), _host.SCRIPT, "exec"), vars(module))
    if not _hook.declared:
        fail("it has no hook; put `@gradhook_sdk.hook` on a function that takes a bucket")
    if len(_hook.declared) > 1:
        names = " and ".join(hook.reduce.__name__ for hook in _hook.declared)
        fail(f"it has the hooks {names}; give each a file of its own")
    return _hook.declared[0]


def _call(role: str) -> Any:
    function, names = _hook.declared[0].callbacks.get(role, (None, []))
    return function(**{name: _options[name] for name in names}) if function else None


def _settings(values: Any) -> list[Any]:
    return [
        _host.types.Setting(text(name, "an option's name"), _value(name, value))
        for name, value in values.items()
    ]


def _value(name: str, value: Any) -> Any:
    if isinstance(value, bool):
        return _host.types.Value_Boolean(value)
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise OverflowError(f"`{name}` must fit in 64 bits, and is {value}")
        return _host.types.Value_Integer(value)
    if isinstance(value, float):
        return _host.types.Value_Number(value)
    if isinstance(value, str):
        return _host.types.Value_Text(text(value, name))
    return _host.types.Value_Numbers([float(each) for each in value])
