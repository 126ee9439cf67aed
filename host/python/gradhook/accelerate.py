"""gradhook for Hugging Face Accelerate."""

import math
import os
import weakref
from typing import Any

import torch

from gradhook import _figures, _frameworks
from gradhook._arguments import Path
from gradhook._hook import Hook

__all__ = ["register"]

_FIRST = "gradhook"


def register(accelerator: Any, model: torch.nn.Module, hook: Path, **keywords: Any) -> Hook | None:
    """Call it after `accelerator.prepare`, with the keywords of `gradhook.register`.

    The optimizers and the scaler are the accelerator's, and `save_state` and `load_state` take in
    the hook's state. `accelerator.log` also logs the hook's figures. Returns None if the job has
    one process.
    """
    defaults = {"optimizer": accelerator._optimizers, "scaler": accelerator.scaler}
    registered = _frameworks.register_unless_alone(
        model, accelerator.num_processes, hook, defaults | keywords
    )
    if registered is not None:
        handles = vars(accelerator).setdefault("_gradhook_handles", {})
        name = _folder_name(accelerator, model) or f"gradhook_unprepared_{len(handles)}"
        _join_checkpoints(accelerator, name, registered)
        _join_logs(accelerator, name, registered)
        for method in ("clip_grad_norm_", "clip_grad_value_"):
            _watch_clipping(accelerator, method, registered)
    return registered


def _join_checkpoints(accelerator: Any, name: str, hook: Hook) -> None:
    handles = accelerator._gradhook_handles

    def save(models: object, weights: object, folder: str) -> None:
        _frameworks.save(hook, os.path.join(folder, name))

    def load(models: object, folder: str) -> None:
        # Older checkpoints have the first model's folder, whichever model had the hook.
        names = dict.fromkeys([name, _FIRST] if len(handles) == 1 else [name])
        _frameworks.load_if_saved(hook, *(os.path.join(folder, each) for each in names))

    # After `free_memory`, new models take the places of old ones.
    for handle in handles.get(name, ()):
        handle.remove()
    handles[name] = (
        accelerator.register_save_state_pre_hook(save),
        accelerator.register_load_state_pre_hook(load),
    )


def _folder_name(accelerator: Any, model: torch.nn.Module) -> str | None:
    """By the model's place, as for its weights. Accelerate lists models without their wrappers."""
    own = {id(parameter) for parameter in model.parameters()}
    for place, other in enumerate(accelerator._models):
        if {id(parameter) for parameter in other.parameters()} == own:
            return f"{_FIRST}_{place}" if place else _FIRST
    return None


def _join_logs(accelerator: Any, name: str, registered: Hook) -> None:
    """Accelerate has no setting for how often to log, and no step of its own. The loop has both."""
    log, reference, logged_steps = accelerator.log, weakref.ref(registered), 0

    def with_figures(values: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        nonlocal logged_steps
        hook = reference() if accelerator.trackers else None
        if hook is not None and (steps := hook.stats()["steps"]) != logged_steps:
            logged_steps, values = steps, {**_figures.of(hook, name), **values}
        return log(values, *arguments, **keywords)

    accelerator.log = with_figures


def _watch_clipping(accelerator: Any, method: str, registered: Hook) -> None:
    """Accelerate has no setting for clipping. The loop calls it."""
    clip, reference = getattr(accelerator, method), weakref.ref(registered)

    def watched(parameters: Any, *arguments: Any, **keywords: Any) -> Any:
        listed = parameters if torch.is_tensor(parameters) else list(parameters)
        limit = arguments[0] if arguments else keywords.get("max_norm")
        # An infinite limit only measures the norm.
        is_limited = not (isinstance(limit, float) and math.isinf(limit))
        if is_limited and (hook := reference()) is not None:
            tensors = [listed] if torch.is_tensor(listed) else listed
            if any(id(tensor) in hook._indices for tensor in tensors):
                hook._momentum.note_clipping("don't call the accelerator's clip_grad methods")
        return clip(listed, *arguments, **keywords)

    setattr(accelerator, method, watched)
