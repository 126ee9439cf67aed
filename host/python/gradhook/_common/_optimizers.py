"""Looks inside optimizers and their wrappers, and listens to the steps of all of them."""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradhook._errors import UsageError
from gradhook._torch_compat import local

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]


def listed(given: object) -> list[Any]:
    """What a user has passed as `optimizer`."""
    optimizers = list(given) if isinstance(given, Sequence) else [given]
    if not all(each is None or hasattr(each, "param_groups") for each in optimizers):
        raise UsageError(
            f"optimizer must be an optimizer or a list of them, not {type(given).__name__}"
        )
    return [each for each in optimizers if each is not None]


def groups_of(*optimizers: Any) -> list[dict[str, Any]]:
    return [group for each in optimizers for group in getattr(each, "param_groups", ())]


def parameters_of(*optimizers: Any) -> Iterator[torch.Tensor]:
    return (parameter for group in groups_of(*optimizers) for parameter in group["params"])


def innermost(optimizer: Any) -> Any:
    """Accelerate's and Lightning's wrappers also take calls that make no step."""
    while (inner := getattr(optimizer, "optimizer", None)) is not None:
        optimizer = inner
    return optimizer


def is_muon(optimizer: Any) -> bool:
    """PyTorch's, or any of the many copies, which share nothing but the name."""
    return any("muon" in kind.__name__.lower() for kind in type(optimizer).__mro__)


def live_optimizers() -> list[Any]:
    """Nothing else leads from a model to an optimizer that has not stepped. It is slow."""
    return [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]


def has_stepped(optimizer: Any) -> bool:
    """As far as its state shows. Plain SGD has none."""
    state = next(filter(None, getattr(optimizer, "state", {}).values()), None)
    if not isinstance(state, Mapping):
        return False
    # `torch.distributed.checkpoint` makes a new optimizer's state with one step on zeros.
    if "step" in state:
        return bool(state["step"] > 1)
    tensors = [value for value in state.values() if torch.is_tensor(value)]
    # This rank's shard alone, so that no collective starts.
    return any(local(tensor).any() for tensor in tensors)


class StepHook:
    """A hook on all optimizers of this process. It calls methods while their objects live."""

    def __init__(self, register: Callable[[Any], object]) -> None:
        self._register, self._lock = register, threading.Lock()
        self._listeners: list[weakref.WeakMethod[Callable[[Any], None]]] = []

    def listen(self, method: Callable[[Any], None]) -> None:
        """The list is replaced, and the hook stays, since a step may be going through them."""
        with self._lock:
            if not self._listeners:
                self._install()
            live = [each for each in self._listeners if each()]
            self._listeners = [*live, weakref.WeakMethod(method)]

    def run(self, optimizer: Any, *_: Any) -> Any:
        (self._notify_uncompiled if torch.compiler.is_compiling() else self._notify)(optimizer)

    def _install(self) -> None:
        self._notify_uncompiled = torch.compiler.disable(self._notify)
        self._register(self.run)

    def _notify(self, optimizer: Any) -> None:
        for listener in self._listeners:
            if method := listener():
                method(optimizer)


class _GradientsHook(StepHook):
    """It waits for the step's closure, which makes the gradients."""

    def _install(self) -> None:
        self._register(self.run)

    def run(self, optimizer: Any, *call: Any) -> Any:
        # A compiled step shows in the weights, and must not break its graph here.
        if torch.compiler.is_compiling() or not any(each() for each in self._listeners):
            return None
        arguments, keywords = call
        if callable(closure := keywords.get("closure")):
            return arguments, {**keywords, "closure": self._wrap_closure(closure, optimizer)}
        given = arguments[1] if len(arguments) == 2 else None
        if callable(given) and not isinstance(given, torch.nn.Module):
            return (arguments[0], self._wrap_closure(given, optimizer)), keywords
        return self._notify(optimizer)

    def _wrap_closure(self, closure: Callable[..., Any], optimizer: Any) -> Callable[..., Any]:
        @functools.wraps(closure, updated=())
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            loss = closure(*arguments, **keywords)
            self._notify(optimizer)
            return loss

        return wrapper


before_step = StepHook(register_optimizer_step_pre_hook)
after_closure = _GradientsHook(register_optimizer_step_pre_hook)
after_step = StepHook(register_optimizer_step_post_hook)
