"""Keeps an optimizer's momentum, and clipping, from hooks that they don't go with."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from gradhook._common._optimizers import groups_of, innermost, listed, parameters_of
from gradhook._errors import ConfigError
from gradhook._optimizer import DECAY_ONLY, OuterSGD

Conflict = tuple[list[int] | None, str]
"""Why some parameters, or with `None` all, must not get momentum from a hook."""

_ADVICE = (
    "use torch.optim.SGD with momentum=0, or gradhook.DGCSGD if you need weight decay, "
    "or turn the hook's momentum off in its options"
)


class MomentumGuard:
    def __init__(
        self, given: object, indices: Mapping[int, int] | None, warn_once: Callable[[str], None]
    ) -> None:
        """`indices` gives the model's parameters by `id`. Without it, every group counts."""
        self._given, self._indices, self._warn_once = listed(given), indices, warn_once
        self._visible: set[int] = set()
        self.applies_momentum = False
        self.clipping_conflict: str | None = None
        """Why the trainer's clipping rules out a hook's momentum, if it clips."""

    def adopt(self, applies_momentum: bool, visible: Collection[int]) -> None:
        """Takes note of a new hook, which sees the parameters with these indices."""
        self._visible, self.applies_momentum = set(visible), applies_momentum
        groups = groups_of(*self._given)
        if not applies_momentum:
            if any(group.get(DECAY_ONLY) and group["momentum"] for group in groups):
                self._warn_once(
                    "neither this hook nor DGCSGD applies momentum to the gradient; "
                    "use torch.optim.SGD"
                )
        elif not groups and self._indices is None:
            self._warn_once(
                f"the hook applies momentum, so the optimizer must not: {_ADVICE}. "
                "Pass optimizer= to have this checked."
            )
        elif any(self._holds(group, seen=False) and not momentum_of(group) for group in groups):
            self._warn_once(
                "parameters that are excluded, or that a rule gives another hook, get no momentum "
                "from the hook; put them in a group of torch.optim.SGD that has momentum"
            )

    def follow(self, optimizer: Any) -> None:
        """It takes the place of those that were given."""
        self._given = [optimizer]

    def optimizers(self) -> list[Any]:
        """Those of this model. One that has copies of the weights can't be told from another's."""
        own = [each for each in self._given if self.indices_of(parameters_of(each)) != []]
        return own or self._given

    def check(self, *others: Any) -> None:
        """Fails if the hook can't apply its momentum now. Schedulers can change that."""
        for indices, reason in self.conflicts(*others) if self.applies_momentum else ():
            if indices is None or not self._visible.isdisjoint(indices):
                raise ConfigError(reason)

    def learning_rates(self) -> list[object]:
        """Those of the groups with parameters that the hook sees, or else of all groups."""
        groups = groups_of(*self._given)
        seen = [group for group in groups if self._holds(group, seen=True)]
        return [group["lr"] for group in seen or groups if group.get("lr") is not None]

    def conflicts(self, *others: Any) -> Iterator[Conflict]:
        """An optimizer that was not given counts only as it steps, since it may be done with."""
        for optimizer in [*self._given, *others]:
            if isinstance(optimizer, OuterSGD) and optimizer.momentum:
                reason = (
                    "the hook applies momentum, and LocalSGD would apply it again with "
                    f"momentum={optimizer.momentum}; leave that out"
                )
                yield None, reason
            for group in optimizer.param_groups:
                if setting := momentum_of(group):
                    name = type(innermost(optimizer)).__name__
                    reason = (
                        f"the hook applies momentum, and the optimizer {name} would apply it "
                        f"again with {setting}; {_ADVICE}"
                    )
                    yield self.indices_of(group["params"]), reason
        if self.clipping_conflict:
            yield None, self.clipping_conflict

    def sees(self, parameters: Iterable[torch.Tensor]) -> bool:
        return not self._visible.isdisjoint(self.indices_of(parameters) or ())

    def indices_of(self, parameters: Iterable[torch.Tensor]) -> list[int] | None:
        if self._indices is None:
            return None
        return [self._indices[id(each)] for each in parameters if id(each) in self._indices]

    def _holds(self, group: Mapping[str, Any], seen: bool) -> bool:
        """Whether the group has a parameter of the model that the hook sees, or doesn't."""
        indices = self.indices_of(group["params"])
        return seen if indices is None else any((at in self._visible) == seen for at in indices)


def momentum_of(group: Mapping[str, Any]) -> str | None:
    if group.get(DECAY_ONLY):
        return None
    if (betas := group.get("betas")) and betas[0]:
        return f"betas={betas}"
    return next((f"{key}={group[key]}" for key in ("momentum", "beta1") if group.get(key)), None)
