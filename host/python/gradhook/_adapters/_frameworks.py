"""How the adapters for training frameworks put a hook on a model."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from gradhook._common import _wrappers
from gradhook._common._arguments import Path
from gradhook._core._front_end import session_of
from gradhook._errors import CheckpointError, UsageError, attempt, log
from gradhook._hook import Hook
from gradhook._local_sgd import LocalSGD, _ddp_guard
from gradhook._register import register

_FOR_HOOKS = inspect.signature(register).parameters.keys()
_FOR_LOCAL_STEPS = inspect.signature(LocalSGD).parameters.keys()


def checked_keywords(hook: Path | None, every: object, given: dict[str, Any]) -> dict[str, Any]:
    """Those for `LocalSGD` if there is an `every`, and otherwise those for `register`."""
    for name in given:
        if name == "group":
            raise UsageError("under a framework, all of the job's ranks take part; leave out group")
        if every is None and name in _FOR_LOCAL_STEPS - _FOR_HOOKS:
            raise UsageError(f'{name} is for local steps; add every="auto", or leave {name} out')
        if every is not None and name in _FOR_HOOKS - _FOR_LOCAL_STEPS:
            raise UsageError(f"{name} has no use under local steps; leave it out, or every")
    chosen = {"hook": hook, "every": every}
    return given | {name: value for name, value in chosen.items() if value is not None}


def is_alone(model: torch.nn.Module, world_size: int) -> bool:
    """With one process, frameworks don't use DDP, and the same script should still run."""
    inner = _wrappers.unwrap(model)
    if world_size == 1 and not isinstance(inner, torch.nn.parallel.DistributedDataParallel):
        log.warning("this job has one process and no DDP, so the hook is not used")
        return True
    return False


def refuse_if_stopped(model: torch.nn.Module) -> None:
    if _ddp_guard.is_stopped(_wrappers.unwrap(model)):
        raise UsageError(
            "this model already takes local steps, and its DDP no longer averages; register once, "
            "and change the hook with sync.reducer.swap"
        )


def register_unless_alone(
    model: torch.nn.Module, world_size: int, keywords: dict[str, Any]
) -> Hook | None:
    refuse_if_stopped(model)
    return None if is_alone(model, world_size) else register(model, **keywords)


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


def call_before(owner: object, method: str, action: Callable[[], object]) -> None:
    """For a framework's method that no callback precedes."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def preceded(*arguments: Any, **keywords: Any) -> Any:
        action()
        return original(*arguments, **keywords)

    setattr(owner, method, preceded)
