"""SGD for a hook that applies momentum, and for the rounds of `LocalSGD`."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from gradhook._errors import UsageError, attempt

# In each parameter group, where a framework's wrapper around the optimizer can't hide it.
DECAY_ONLY = "momentum_on_decay_only"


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
                    torch._foreach_add_(weights, gradients, alpha=-float(group["lr"]))
        return loss

    def _decay(self, weights: list[torch.Tensor], group: dict[str, Any]) -> None:
        lr, momentum, decay = float(group["lr"]), group["momentum"], group["weight_decay"]
        if not momentum:
            torch._foreach_mul_(weights, 1 - lr * decay)
            return
        for weight in weights:
            if "momentum_buffer" not in self.state[weight]:
                self.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        buffers = [self.state[weight]["momentum_buffer"] for weight in weights]
        torch._foreach_mul_(buffers, momentum)
        torch._foreach_add_(buffers, weights, alpha=decay)
        if group["nesterov"]:
            torch._foreach_mul_(weights, 1 - lr * decay)
        torch._foreach_add_(weights, buffers, alpha=-lr * (momentum if group["nesterov"] else 1))


@dataclass(frozen=True)
class OuterSGD:
    """SGD with Nesterov momentum, which takes a round's mean change of weights as its gradient."""

    lr: float
    momentum: float

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        """What a reducer reads of its optimizer."""
        return [{"params": [], "lr": self.lr, "momentum": self.momentum}]

    def step(
        self, weight: torch.Tensor, change: torch.Tensor, velocity: torch.Tensor | None
    ) -> None:
        """Overwrites `change`. No product is fused with a sum, so all machines round alike."""
        if velocity is not None:
            velocity.mul_(self.momentum).add_(change)
            change.add_(velocity.mul(self.momentum))
        weight.sub_(change.mul_(self.lr))


class BeforeFirstStep:
    """Calls a method once, before any of the optimizers steps, and ignores its errors."""

    def __init__(self, given: Any, method: Callable[[], None]) -> None:
        self._method: weakref.WeakMethod[Callable[[], None]] | None = weakref.WeakMethod(method)
        self._handles = [
            optimizer.register_step_pre_hook(self._call)
            for optimizer in (given if isinstance(given, list | tuple) else [given])
            # A framework's wrapper around the optimizer may have no hooks.
            if hasattr(optimizer, "_optimizer_step_pre_hooks")
        ]

    def cancel(self) -> None:
        """Not from within an optimizer's step, which is going through its hooks."""
        while self._handles:
            self._handles.pop().remove()

    def _call(self, *_: object) -> None:
        method, self._method = self._method and self._method(), None
        if method:
            attempt(method)
