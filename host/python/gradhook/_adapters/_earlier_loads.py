"""Finds the checkpoint that an `Accelerator` loaded before its model had a hook.

An accelerator keeps no record of a load, so importing this module has `load_state` keep one.
"""

import functools
import os
import sys
import weakref
from typing import Any

import accelerate  # type: ignore[import-untyped]
import torch

from gradhook._common._optimizers import has_stepped
from gradhook._errors import UsageError
from gradhook._torch_compat import takes_step_hooks

_MAY_HAVE_MISSED_A_LOAD = bool(accelerate.state.AcceleratorState._shared_state)


class _Load:
    def __init__(self, accelerator: Any, folder: str) -> None:
        self.folder = os.path.abspath(folder)
        self.models = weakref.WeakSet(accelerator._models)
        self.is_outdated = False
        """Training has gone on since, so the state in the folder is not that of the weights."""
        self.handles = [
            inner.register_step_post_hook(self._note_step)
            for inner in (each.optimizer for each in accelerator._optimizers)
            if takes_step_hooks(inner)
        ]

    def _note_step(self, *_: object) -> None:
        self.is_outdated = True


_latest: "weakref.WeakKeyDictionary[Any, _Load]" = weakref.WeakKeyDictionary()


def folder_for(accelerator: Any, prepared: torch.nn.Module) -> str | None:
    """Where the model's present weights were loaded from. It is one of the accelerator's list."""
    if (load := _latest.get(accelerator)) is not None:
        return load.folder if prepared in load.models and not load.is_outdated else None
    if _MAY_HAVE_MISSED_A_LOAD and any(
        _seems_loaded(accelerator, optimizer) for optimizer in accelerator._optimizers
    ):
        raise UsageError(
            "the optimizer seems to have been loaded before gradhook.accelerate was imported, so "
            "the hook can't find its own state in that checkpoint; import gradhook.accelerate "
            "before you make the Accelerator, or call register before load_state"
        )
    return None


def _seems_loaded(accelerator: Any, optimizer: Any) -> bool:
    if accelerator.distributed_type == accelerate.DistributedType.FSDP:
        return has_stepped(optimizer)
    # The one trace that a load leaves in every optimizer: keys read from a file are not interned.
    keys = [key for group in optimizer.param_groups for key in group if key == "params"]
    return any(key is not sys.intern("params") for key in keys)


def _watch_loads() -> None:
    load_state = accelerate.Accelerator.load_state

    @functools.wraps(load_state)
    def watched(accelerator: Any, *arguments: Any, **keywords: Any) -> Any:
        folders: list[str] = []
        # Only such a hook is told which folder automatic naming has picked.
        with accelerator.register_load_state_pre_hook(lambda _, folder: folders.append(folder)):
            result = load_state(accelerator, *arguments, **keywords)
        for handle in _latest[accelerator].handles if accelerator in _latest else ():
            handle.remove()
        _latest[accelerator] = _Load(accelerator, folders[0])
        return result

    accelerate.Accelerator.load_state = watched


_watch_loads()
