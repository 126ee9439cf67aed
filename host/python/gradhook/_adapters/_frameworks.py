"""How the adapters for training frameworks put a hook on a model."""

from typing import Any

import torch

from gradhook._common import _wrappers
from gradhook._common._arguments import Path
from gradhook._core._front_end import session_of
from gradhook._errors import CheckpointError, attempt, log
from gradhook._hook import Hook
from gradhook._register import register


def register_unless_alone(
    model: torch.nn.Module, world_size: int, hook: Path, keywords: dict[str, Any]
) -> Hook | None:
    """With one process, frameworks don't use DDP, and the same script should still run."""
    inner = _wrappers.unwrap(model)
    if world_size == 1 and not isinstance(inner, torch.nn.parallel.DistributedDataParallel):
        log.warning("this job has one process and no DDP, so the hook is not used")
        return None
    return register(model, hook, **keywords)


def carry_over(earlier: Hook, hook: Hook) -> None:
    """For a framework that wraps the model anew, and so needs a new hook, while training goes on."""
    state = attempt(earlier.state_dict)
    try:
        hook.load_state_dict([] if isinstance(state, Exception) else state)
    except CheckpointError as error:
        session_of(hook).may_warn_of_late_start = False
        cause = state if isinstance(state, Exception) else error
        log.warning(
            "the hook starts at its step 0, without its state from earlier training: %s", cause
        )
