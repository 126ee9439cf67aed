"""Keeps an optimizer's momentum, and clipping, from hooks that they don't go with."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch

from gradhook import _native
from gradhook._common._optimizers import innermost
from gradhook._errors import ConfigError, UsageError
from gradhook._optimizer import DECAY_ONLY, OuterSGD

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]
Conflict = tuple[list[int] | None, str]
"""Why some parameters, or with `None` all, must not get momentum from a hook."""

_ADVICE = (
    "use torch.optim.SGD with momentum=0, or gradhook.DGCSGD if you need weight decay, "
    "or turn the hook's momentum off in its options"
)
# A reducer can't see whether it is given gradients or changes of weights. Outer optimizers, which
# take the latter, have rates near 1, and few others come close.
_LOWEST_OUTER_RATE = 0.3
_DIVERGENCE = (
    "the optimizer has momentum and a high rate, as the outer one of local SGD has. "
    "If this reducer averages changes of weights, and not gradients: "
    "the hook keeps a residual, which delays part of each round's change, and outer momentum can "
    "make training diverge on such delays; set the outer momentum to 0, or use a hook without a "
    "residual, such as quantize"
)


class MomentumGuard:
    def __init__(self, given: Optimizers | None, indices: Mapping[int, int] | None) -> None:
        """`indices` gives the model's parameters by `id`. Without it, every group counts."""
        listed = given if isinstance(given, Sequence) else [given]
        self._optimizers: list[Any] = [each for each in listed if each is not None]
        self._indices = indices
        self._visible: set[int] = set()
        self._applies_momentum = False
        self._clipping: str | None = None
        self._warnings: set[str] = set()
        if not all(hasattr(optimizer, "param_groups") for optimizer in self._optimizers):
            raise UsageError(
                f"optimizer must be an optimizer or a list of them, not {type(given).__name__}"
            )

    def adopt(self, applies_momentum: bool, visible: Collection[int]) -> None:
        """Takes note of a new hook, which sees the parameters with these indices."""
        self._visible, self._applies_momentum = set(visible), applies_momentum
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        if not applies_momentum:
            if any(group.get(DECAY_ONLY) and group["momentum"] for group in groups):
                self.warn_once(
                    "neither this hook nor DGCSGD applies momentum to the gradient; "
                    "use torch.optim.SGD"
                )
        elif not groups and self._indices is None:
            self.warn_once(
                f"the hook applies momentum, so the optimizer must not: {_ADVICE}. "
                "Pass optimizer= to have this checked."
            )
        elif any(self._holds(group, seen=False) and not _momentum_of(group) for group in groups):
            self.warn_once(
                "parameters that are excluded, or that a rule gives another hook, get no momentum "
                "from the hook; put them in a group of torch.optim.SGD that has momentum"
            )

    def follow(self, optimizer: Any) -> None:
        """It takes the place of those that were given."""
        self._optimizers = [optimizer]

    def optimizers(self) -> list[Any]:
        """Those of this model. One that has copies of the weights can't be told from another's."""
        own = [each for each in self._optimizers if any(map(self._is_own, each.param_groups))]
        return own or self._optimizers

    def note_optimizer(self, optimizer: Any) -> None:
        """It is about to step some of the model's parameters."""
        if self._applies_momentum and (conflict := self.conflict(optimizer)):
            raise ConfigError(conflict)

    def learning_rates(self) -> list[object]:
        """Those of the groups with parameters that the hook sees, or else of all groups."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        seen = [group for group in groups if self._holds(group, seen=True)]
        return [group["lr"] for group in seen or groups if group.get("lr") is not None]

    def rule_out(self, conflict: str | None) -> None:
        """Takes why the trainer's clipping rules out a hook's momentum, if it clips."""
        self._clipping = conflict

    def conflict(self, *others: Any) -> str | None:
        """Why the hook can't apply momentum now. Schedulers can change that."""
        for indices, reason in self.conflicts(*others):
            if indices is None or not self._visible.isdisjoint(indices):
                return reason
        return None

    def conflicts(self, *others: Any) -> Iterator[Conflict]:
        """An optimizer that was not given counts only as it steps, since it may be done with."""
        for optimizer in [*self._optimizers, *others]:
            if isinstance(optimizer, OuterSGD) and optimizer.momentum:
                reason = (
                    "the hook applies momentum, and LocalSGD would apply it again with "
                    f"momentum={optimizer.momentum}; leave that out"
                )
                yield None, reason
            for group in optimizer.param_groups:
                if setting := _momentum_of(group):
                    name = type(innermost(optimizer)).__name__
                    reason = (
                        f"the hook applies momentum, and the optimizer {name} would apply it "
                        f"again with {setting}; {_ADVICE}"
                    )
                    yield self._indices_in(group), reason
        if self._clipping:
            yield None, self._clipping

    def check_residual(self, engine: _native.Engine) -> None:
        """Call it after a reducer's step, since a hook makes its residual only when it needs it."""
        groups = (group for each in self._optimizers for group in each.param_groups)
        is_open = _DIVERGENCE not in self._warnings and any(map(_may_be_outer, groups))
        if is_open and engine.has_large_residual():
            self.warn_once(_DIVERGENCE)

    def _is_own(self, group: Mapping[str, Any]) -> bool:
        return self._holds(group, seen=True) or self._holds(group, seen=False)

    def _holds(self, group: Mapping[str, Any], seen: bool) -> bool:
        """Whether the group has a parameter of the model that the hook sees, or doesn't."""
        indices = self._indices_in(group)
        return seen if indices is None else any((at in self._visible) == seen for at in indices)

    def _indices_in(self, group: Mapping[str, Any]) -> list[int] | None:
        if self._indices is None:
            return None
        return [self._indices[id(each)] for each in group["params"] if id(each) in self._indices]

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            logging.getLogger("gradhook").warning("%s", message)


def _may_be_outer(group: Mapping[str, Any]) -> bool:
    if (rate := group.get("lr")) is None:
        return False
    # Reading a rate that is on a GPU would wait.
    is_readable = not torch.is_tensor(rate) or rate.device.type == "cpu"
    return is_readable and bool(rate >= _LOWEST_OUTER_RATE) and _momentum_of(group) is not None


def _momentum_of(group: Mapping[str, Any]) -> str | None:
    if group.get(DECAY_ONLY):
        return None
    if (betas := group.get("betas")) and betas[0]:
        return f"betas={betas}"
    return next((f"{key}={group[key]}" for key in ("momentum", "beta1") if group.get(key)), None)
