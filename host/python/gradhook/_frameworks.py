"""What the adapters for training frameworks share."""

import datetime
import io
import logging
import os
from typing import Any

import torch

from gradhook import _link
from gradhook._arguments import Path
from gradhook._errors import CheckpointError, UsageError, attempt
from gradhook._hook import Hook
from gradhook._register import register

log = logging.getLogger("gradhook")

# How long a save in an emergency waits for other ranks, which may know nothing of it.
_EMERGENCY_PATIENCE = datetime.timedelta(seconds=20)


def register_unless_alone(
    model: torch.nn.Module, world_size: int, hook: Path, keywords: dict[str, Any]
) -> Hook | None:
    """With one process, frameworks don't use DDP, and the same script should still run."""
    inner = getattr(model, "_orig_mod", model)
    if world_size == 1 and not isinstance(inner, torch.nn.parallel.DistributedDataParallel):
        log.warning("this job has one process and no DDP, so the hook is not used")
        return None
    return register(model, hook, **keywords)


def save(hook: Hook, directory: str) -> None:
    """The framework writes over the model's files, whoever saved them, and this does likewise."""
    hook._engine.save_over(directory)


def load_if_saved(hook: Hook, *directories: str) -> None:
    """Takes the first that is there. A checkpoint may be from before the job used gradhook."""
    for directory in directories:
        if hook._engine.holds_anywhere("a look for a checkpoint", os.path.isdir(directory)):
            return hook.load(directory)
    warn_of_no_state()


def gather_states(hook: Hook, is_emergency: bool) -> list[dict[str, Any]]:
    """All ranks' states on rank 0, and none on the others.

    They go over a Gloo link of their own: an NCCL group would put them all on rank 0's GPU, and the
    hook's links would fail the job if a rank stayed away.
    """
    state, group = attempt(hook.state_dict), hook._group
    is_whole = not isinstance(state, Exception)
    if isinstance(state, Exception):
        has_failed = not isinstance(state, UsageError)
        if group.size() == 1 or (has_failed and is_emergency):
            raise state
    elif group.size() == 1:
        return [state]
    timeout = _link.Timeout(hook._peers, hook._policy.timeout_seconds)
    patience = min(_EMERGENCY_PATIENCE, timeout.now()) if is_emergency or not is_whole else None
    link = _link.connect(group, timeout, patience)
    try:
        # No bytes stand for no state. Rank 0 need not send itself its own.
        own = _as_bytes(state if is_whole and group.rank() > 0 else None)
        sizes, parts = link.gather(own if is_whole else own[:0])
    finally:
        link.disconnect()
    if isinstance(state, Exception):
        raise state
    if 0 in sizes:
        raise CheckpointError(f"rank {sizes.index(0)} is in mid-step, or its hook has failed")
    return [state, *map(_from_bytes, parts.split(sizes)[1:])] if group.rank() == 0 else []


def _as_bytes(state: object) -> torch.Tensor:
    torch.save(state, file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def _from_bytes(part: torch.Tensor) -> Any:
    torch.frombuffer(data := bytearray(len(part)), dtype=torch.uint8).copy_(part)
    return torch.load(io.BytesIO(data), weights_only=True)


def warn_of_no_state() -> None:
    log.warning("the checkpoint has no gradhook state, so the hook starts at its step 0")
