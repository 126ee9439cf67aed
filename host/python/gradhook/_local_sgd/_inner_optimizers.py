"""The optimizers that train a `LocalSGD` model between its rounds.

They are found as they step, since a framework may wrap the one that was given, and a trainer may
make another after a load.
"""

import functools
import types
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from gradhook._common import _names
from gradhook._common._optimizers import after_step, before_step, groups_of, listed, parameters_of
from gradhook._errors import UsageError
from gradhook._local_sgd._edits import EditDetector
from gradhook._optimizer import DECAY_ONLY
from gradhook._torch_compat import local, runs_step_hooks

# With more, as with one for each parameter, the weights are not sampled between their steps.
_MOST_WATCHED = 4
# For an optimizer that doesn't say.
_USUAL_MOMENTUM = 0.9


class InnerOptimizers:
    """Tells `detector` of their steps."""

    def __init__(self, model: torch.nn.Module, given: object, detector: EditDetector) -> None:
        self._model, self._detector = model, detector
        self._known: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._is_in_long_step = False
        self.has_stepped = False
        self.look_again()
        before_step.listen(self._before_step)
        after_step.listen(self._after_step)
        for optimizer in listed(given):
            if isinstance(optimizer, torch.optim.Optimizer) and not runs_step_hooks(optimizer):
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
        for optimizer in filter(runs_step_hooks, self._known):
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
    if given is None:
        raise UsageError("optimizer must be an optimizer or a list of them, not NoneType")
    # One that steps copies of the weights would undo each round.
    if {*map(id, parameters_of(*listed(given)))}.isdisjoint(map(id, trainable)):
        raise UsageError(
            "the optimizer has none of the model's trainable parameters; make it from "
            "model.parameters(), after any call of fully_shard"
        )


def largest_momentum(given: object) -> float:
    def momentum(group: dict[str, Any]) -> float:
        values = (*(group.get("betas") or ())[:1], group.get("momentum"), group.get("beta1"))
        return next((float(each) for each in values if each is not None), _USUAL_MOMENTUM)

    return max(momentum(group) for group in groups_of(*listed(given)))


def has_unbounded_steps(given: object) -> bool:
    """SGD's steps grow with the gradient, and so can feed a swing. Adam's and Muon's can't."""
    groups = groups_of(*listed(given))
    return any("dampening" in group or DECAY_ONLY in group for group in groups)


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


def _report_steps(optimizer: torch.optim.Optimizer) -> None:
    """What a wrapper such as Lookahead writes in its step would otherwise pass for a load."""
    if getattr(optimizer.step, "reports_to_gradhook", False):
        return
    of_scheduler, own = vars(optimizer).get("step"), type(optimizer).step

    @functools.wraps(of_scheduler or own)
    def step(self: torch.optim.Optimizer, *arguments: Any, **keywords: Any) -> Any:
        before_step.run(self)
        result = (of_scheduler or types.MethodType(own, self))(*arguments, **keywords)
        after_step.run(self)
        return result

    vars(step)["reports_to_gradhook"] = True
    # A scheduler that is made later needs a bound method.
    vars(optimizer)["step"] = types.MethodType(step, optimizer)
