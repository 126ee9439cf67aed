"""Refuses a framework's gradient clipping under a hook that applies momentum."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from gradhook._core._session import Session
from gradhook._errors import ConfigError


def note_setting(session: Session, limit: float | None, cure: str) -> None:
    """Called on all ranks. While the trainer clips, a swap to such a hook is refused too."""
    is_on = limit is not None and 0 < limit < math.inf
    session.momentum.clipping_conflict = _conflict(cure) if is_on else None
    session.agree("the start of training", session.momentum.check)


def check_call(session: Session, parameters: Iterable[torch.Tensor], limit: Any, cure: str) -> None:
    """Call it before these parameters' gradients are clipped. An infinite limit only measures."""
    if (
        session.momentum.applies_momentum
        and limit != math.inf
        and session.momentum.sees(parameters)
    ):
        raise ConfigError(_conflict(cure))


def _conflict(cure: str) -> str:
    return (
        "gradient clipping is on, and the hook applies momentum, so what is clipped would be the "
        f"hook's update and not a gradient, which can shrink every step many times over; {cure}, "
        "or use a hook that leaves momentum to the optimizer"
    )
