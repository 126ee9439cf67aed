"""What the adapters for training frameworks share."""

import logging
import os
from typing import Any

import torch

from gradhook._arguments import Path
from gradhook._ddp import Hook, register

log = logging.getLogger("gradhook")


def register_unless_alone(
    model: torch.nn.Module, world_size: int, hook: Path, keywords: dict[str, Any]
) -> Hook | None:
    """With one process, frameworks don't use DDP, and the same script should still run."""
    inner = getattr(model, "_orig_mod", model)
    if world_size == 1 and not isinstance(inner, torch.nn.parallel.DistributedDataParallel):
        log.warning("this job has one process and no DDP, so the hook is not used")
        return None
    return register(model, hook, **keywords)


def load_if_saved(hook: Hook, directory: str) -> None:
    """A checkpoint may be from before the job used gradhook."""
    if hook._engine.holds_anywhere("a look for a checkpoint", os.path.isdir(directory)):
        hook.load(directory)
    else:
        warn_of_no_state()


def warn_of_no_state() -> None:
    log.warning("the checkpoint has no gradhook state, so the hook starts at its step 0")
