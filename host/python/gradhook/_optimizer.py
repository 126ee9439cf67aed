"""SGD for a hook that applies momentum, and for the rounds of `LocalSGD`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from gradhook._errors import UsageError
from gradhook._torch_compat import foreach_add_, foreach_mul_

# In each parameter group, where a framework's wrapper around the optimizer can't hide it.
DECAY_ONLY = "momentum_on_decay_only"
# At about 0.5, the swing at the worst curvature no longer dies out.
_PULL_PER_DAMPING = 0.4


class DGCSGD(torch.optim.Optimizer):
    """SGD whose momentum acts on the weight-decay term alone.

    A hook such as `dgc` has already applied momentum to the gradient. With the same `momentum`
    and `nesterov` in both, the pair takes the steps of `torch.optim.SGD`, compression aside.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        numbers = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        for name, number in numbers.items():
            if not number >= 0:
                raise UsageError(f"{name} must not be negative, and is {number}")
        super().__init__(params, {**numbers, "nesterov": nesterov, DECAY_ONLY: True})

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                weights = [weight for weight in group["params"] if weight.grad is not None]
                if weights and group["weight_decay"]:
                    self._decay(weights, group)
                if weights:
                    gradients = [weight.grad for weight in weights]
                    foreach_add_(weights, gradients, alpha=-float(group["lr"]))
        return loss

    def _decay(self, weights: list[torch.Tensor], group: dict[str, Any]) -> None:
        lr, momentum, decay = float(group["lr"]), group["momentum"], group["weight_decay"]
        if not momentum:
            foreach_mul_(weights, 1 - lr * decay)
            return
        for weight in weights:
            if "momentum_buffer" not in self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
        foreach_mul_(buffers, momentum)
        foreach_add_(buffers, weights, alpha=decay)
        if group["nesterov"]:
            foreach_mul_(weights, 1 - lr * decay)
        foreach_add_(weights, buffers, alpha=-lr * (momentum if group["nesterov"] else 1))


@dataclass(frozen=True)
class OuterSGD:
    """SGD with Nesterov momentum, which takes a round's mean change of weights as its gradient."""

    lr: float
    momentum: float

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """What a reducer reads of its optimizer."""
        return [{"params": [], "lr": self.lr, "momentum": self.momentum}]

    def update(self, change: torch.Tensor, velocity: torch.Tensor | None) -> torch.Tensor:
        """What to subtract. No product is fused with a sum, so all machines round alike."""
        if velocity is None:
            return change.mul(self.lr)
        velocity.mul_(self.momentum).add_(change)
        return velocity.mul(self.momentum).add_(change).mul_(self.lr)


@dataclass(frozen=True)
class LateShares:
    """How much of a round's result can be taken, once training has gone on without it."""

    pull: float
    """Of the way from what a rank sent to the ranks' mean. Later rounds make up the rest."""
    outer: float
    """Of what the outer step adds to that mean."""

    @classmethod
    def of(cls, every: int, overlap: int, outer: OuterSGD, inner_momentum: float) -> "LateShares":
        """Keeps a quadratic loss stable, at any curvature that the inner optimizer can take.

        While it waits, a rank forgets its difference from the others, and with momentum swings past
        them. The whole pull would then feed that swing, so it must be less than a round damps.
        """
        if not overlap:
            return cls(1.0, 1.0)
        lateness, swing_decay = overlap / every, math.sqrt(min(max(inner_momentum, 0.0), 0.999))
        damped, left = 1 - swing_decay**every, swing_decay ** (every - overlap)
        pull = min(1 - lateness / 2, _PULL_PER_DAMPING * damped / left if left else 1.0)
        overshoots = outer.momentum > 0 or outer.lr > 1
        return cls(pull, 1 / (1 + lateness) if overshoots else 1.0)
