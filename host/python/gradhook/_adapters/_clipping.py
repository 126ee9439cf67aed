"""Refuses a framework's gradient clipping under a hook that applies momentum."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from gradhook._errors import ConfigError
from gradhook._hook import Hook


def note_setting(hook: Hook, limit: float | None, cure: str) -> None:
    """Called on all ranks. While the trainer clips, a swap to such a hook is refused too."""
    is_on = limit is not None and 0 < limit < math.inf
    hook._momentum.rule_out(_conflict(cure) if is_on else None)
    hook._all_check("the start of training", hook._check_momentum)


def check_call(hook: Hook, parameters: Iterable[torch.Tensor], limit: Any, cure: str) -> None:
    """Call it before these parameters' gradients are clipped. An infinite limit only measures."""
    if hook._applies_momentum and limit != math.inf:
        governed = set(hook._engine.governed())
        if any(hook._indices.get(id(parameter)) in governed for parameter in parameters):
            raise ConfigError(_conflict(cure))


def _conflict(cure: str) -> str:
    return (
        "gradient clipping is on, and the hook applies momentum, so what is clipped would be the "
        f"hook's update and not a gradient, which can shrink every step many times over; {cure}, "
        "or use a hook that leaves momentum to the optimizer"
    )
