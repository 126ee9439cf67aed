"""Tells the host what the trainer has done with a result, so that the state holds only that."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradhook import _native

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_listeners: "weakref.WeakSet[Watch]" = weakref.WeakSet()


class Watch:
    """This one sees nothing, for results that are not the trainer's gradients."""

    def follow_inputs(self, model: torch.nn.Module) -> None:
        """The trainer calls this module to run the model."""

    def begin_step(self, engine: _native.Engine) -> None:
        self.settle(engine)

    def settle(self, engine: _native.Engine) -> None:
        """Acts on what is known of the last result. No other rank takes part."""

    def as_applied(self, engine: _native.Engine) -> contextlib.AbstractContextManager[None]:
        """For a while, the state lacks what the trainer has thrown away, or is about to."""
        self.settle(engine)
        return contextlib.nullcontext()

    def conclude(self, engine: _native.Engine) -> None:
        """The same for good, before another hook takes the state."""
        self.settle(engine)

    def take_back(self, engine: _native.Engine) -> bool:
        """The trainer has thrown the last result away. Returns whether that was undone exactly."""
        self.forget()
        return False

    def forget(self) -> None:
        """The state no longer holds the last result."""

    def note_step(self, optimizer: Any) -> None:
        """Any optimizer of this process is about to use its gradients."""

    def close(self) -> None:
        _listeners.discard(self)


def listen(watch: Watch) -> None:
    """Has `note_step` called, also for optimizers that gradhook was not given."""
    _hook_all_optimizers()
    _listeners.add(watch)


@functools.cache
def _hook_all_optimizers() -> None:
    # It is never removed, since a finalizer might do that in mid-step.
    register_optimizer_step_pre_hook(_before_step)


def _before_step(
    optimizer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> _Arguments | None:
    # A compiled step shows in the weights, and must not break its graph here.
    if torch.compiler.is_compiling() or not _listeners:
        return None
    if callable(keywords.get("closure")):
        return arguments, {**keywords, "closure": _then_tell(keywords["closure"], optimizer)}
    given = arguments[1] if len(arguments) == 2 else None
    if callable(given) and not isinstance(given, torch.nn.Module):
        return (arguments[0], _then_tell(given, optimizer)), keywords
    _tell(optimizer)
    return None


def _then_tell(closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
    @functools.wraps(closure, updated=())
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        loss = closure(*arguments, **keywords)
        _tell(optimizer)
        return loss

    return wrapper


def _tell(optimizer: Any) -> None:
    for watch in list(_listeners):
        watch.note_step(optimizer)
