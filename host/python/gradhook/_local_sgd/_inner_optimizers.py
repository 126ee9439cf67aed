"""The optimizers that train a `LocalSGD` model between its rounds.

They are found as they step, since a framework may wrap the one that was given, and a trainer may
make another after a load.
"""

import functools
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradhook._common import _names
from gradhook._common._optimizers import local, parameters_of
from gradhook._errors import UsageError
from gradhook._local_sgd._edits import EditDetector

# With more, as with one for each parameter, the weights are not sampled between their steps.
_MOST_WATCHED = 4
# For an optimizer that doesn't say.
_USUAL_MOMENTUM = 0.9

_listeners: list[weakref.ref["InnerOptimizers"]] = []
_listeners_lock = threading.Lock()


class InnerOptimizers:
    """Tells `detector` of their steps."""

    def __init__(self, model: torch.nn.Module, given: object, detector: EditDetector) -> None:
        self._model, self._detector = model, detector
        self._known: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._is_in_long_step = False
        self.has_stepped = False
        self.look_again()
        _listen(self)
        for optimizer in _listed(given):
            if isinstance(optimizer, torch.optim.Optimizer) and not _runs_hooks(optimizer):
                _report_steps(optimizer)

    def look_again(self) -> None:
        """Another model's optimizer may have been given this one's parameters since."""
        self._foreign: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def end_step(self) -> None:
        if self._is_in_long_step:
            self._is_in_long_step = False
            self._detector.after_optimizer()

    def reset_non_finite_state(self) -> None:
        """Such a parameter's state starts anew. Otherwise it would spoil every later step."""
        own = {*map(id, self._model.parameters())}
        # A wrapper's state is that of the optimizer inside it.
        for optimizer in filter(_runs_hooks, self._known):
            for parameter, state in list(optimizer.state.items()):
                if id(parameter) in own and not all(map(_is_finite, state.values())):
                    _reset(optimizer, parameter)

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._known and not self._adopt(optimizer):
            return
        self.has_stepped = True
        if not self._is_in_long_step:
            self._detector.before_optimizer()
            self._is_in_long_step = len(self._known) > _MOST_WATCHED

    def _adopt(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether it trains the model, perhaps by way of parameters that a load has assigned."""
        if optimizer in self._foreign:
            return False
        held = {*map(id, parameters_of(optimizer))}
        named = _names.parameters(self._model)
        own = {each.name: each.tensor for each in named if id(each.tensor) in held}
        (self._known if own else self._foreign).add(optimizer)
        if own:
            self._detector.follow(own)
        return bool(own)

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer in self._known and not self._is_in_long_step:
            self._detector.after_optimizer()


def check(given: object, trainable: Iterable[torch.Tensor]) -> None:
    if not all(hasattr(optimizer, "param_groups") for optimizer in _listed(given)):
        raise UsageError(
            f"optimizer must be an optimizer or a list of them, not {type(given).__name__}"
        )
    # One that steps copies of the weights would undo each round.
    if {*map(id, parameters_of(*_listed(given)))}.isdisjoint(map(id, trainable)):
        raise UsageError(
            "the optimizer has none of the model's trainable parameters; make it from "
            "model.parameters(), after any call of fully_shard"
        )


def largest_momentum(given: object) -> float:
    def momentum(group: dict[str, Any]) -> float:
        values = (*(group.get("betas") or ())[:1], group.get("momentum"), group.get("beta1"))
        return next((float(each) for each in values if each is not None), _USUAL_MOMENTUM)

    return max(momentum(group) for each in _listed(given) for group in each.param_groups)


def _listed(given: object) -> Sequence[Any]:
    return given if isinstance(given, list | tuple) else [given]


def _is_finite(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_finite, value))
    if not isinstance(value, torch.Tensor):
        return not isinstance(value, float) or abs(value) < torch.inf
    return bool(local(value).isfinite().all())


def _reset(optimizer: torch.optim.Optimizer, parameter: torch.Tensor) -> None:
    # Its constructor makes its state, so its step may not make it again.
    if isinstance(optimizer, torch.optim.Adagrad):
        state = optimizer.state[parameter]
        state["step"].zero_()
        state["sum"].fill_(optimizer.defaults["initial_accumulator_value"])
    else:
        del optimizer.state[parameter]


def _runs_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """A wrapper that skips the base's constructor doesn't."""
    return getattr(type(optimizer).step, "hooked", False)


def _report_steps(optimizer: torch.optim.Optimizer) -> None:
    """What a wrapper such as Lookahead writes in its step would otherwise pass for a load."""
    if getattr(optimizer.step, "reports_to_gradhook", False):
        return
    of_scheduler, own = vars(optimizer).get("step"), type(optimizer).step
    before, after = map(_hook_for, (InnerOptimizers._before_step, InnerOptimizers._after_step))

    @functools.wraps(of_scheduler or own)
    def step(self: torch.optim.Optimizer, *arguments: Any, **keywords: Any) -> Any:
        before(self)
        result = (of_scheduler or types.MethodType(own, self))(*arguments, **keywords)
        after(self)
        return result

    vars(step)["reports_to_gradhook"] = True
    # A scheduler that is made later needs a bound method.
    vars(optimizer)["step"] = types.MethodType(step, optimizer)


def _listen(listener: InnerOptimizers) -> None:
    """The list is replaced, and the hooks stay, since another thread may be going through them."""
    global _listeners
    with _listeners_lock:
        _register_hooks()
        _listeners = [*(each for each in _listeners if each()), weakref.ref(listener)]


@functools.cache
def _register_hooks() -> None:
    register_optimizer_step_pre_hook(_hook_for(InnerOptimizers._before_step))
    register_optimizer_step_post_hook(_hook_for(InnerOptimizers._after_step))


def _hook_for(method: Callable[[InnerOptimizers, Any], None]) -> Callable[..., None]:
    def tell_all(optimizer: torch.optim.Optimizer) -> None:
        for reference in _listeners:
            if listener := reference():
                method(listener, optimizer)

    uncompiled = torch.compiler.disable(tell_all)

    def hook(optimizer: torch.optim.Optimizer, *_: object) -> None:
        (uncompiled if torch.compiler.is_compiling() else tell_all)(optimizer)

    return hook
