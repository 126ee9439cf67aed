"""Keeps an optimizer from applying momentum that the hook has already applied."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from gradhook._errors import UsageError
from gradhook._optimizer import DECAY_ONLY

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer]

_ADVICE = (
    "use torch.optim.SGD with momentum=0, or gradhook.DGCSGD if you need weight decay, "
    "or turn the hook's momentum off in its options"
)


class MomentumGuard:
    def __init__(self, given: Optimizers | None, parameter_ids: Collection[int] | None) -> None:
        """Only groups that hold one of `parameter_ids` count, if those are known."""
        listed = given if isinstance(given, Sequence) else [given]
        self._optimizers: list[Any] = [each for each in listed if each is not None]
        self._parameter_ids = parameter_ids
        self._has_warned = False
        if not all(hasattr(optimizer, "param_groups") for optimizer in self._optimizers):
            raise UsageError(
                f"optimizer must be an optimizer or a list of them, not {type(given).__name__}"
            )

    def conflict(self) -> str | None:
        """Why a hook that applies momentum can't be used now. Schedulers can change that."""
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                if (setting := _momentum_of(group)) and self._concerns(group):
                    # Accelerate and Lightning wrap the user's optimizer.
                    name = type(getattr(optimizer, "optimizer", optimizer)).__name__
                    return (
                        f"the hook applies momentum, and the optimizer {name} would apply it "
                        f"again with {setting}; {_ADVICE}"
                    )
        return None

    def warn_if_unchecked(self) -> None:
        if not self._optimizers and not self._has_warned:
            self._has_warned = True
            logging.getLogger("gradhook").warning(
                "the hook applies momentum, so the optimizer must not: %s. "
                "Pass optimizer= to have this checked.",
                _ADVICE,
            )

    def _concerns(self, group: Mapping[str, Any]) -> bool:
        ids = self._parameter_ids
        return ids is None or any(id(parameter) in ids for parameter in group["params"])


def _momentum_of(group: Mapping[str, Any]) -> str | None:
    if group.get(DECAY_ONLY):
        return None
    if (betas := group.get("betas")) and betas[0]:
        return f"betas={betas}"
    return next((f"{key}={group[key]}" for key in ("momentum", "beta1") if group.get(key)), None)
