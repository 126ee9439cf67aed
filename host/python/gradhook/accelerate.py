"""gradhook for Hugging Face Accelerate."""

import os
import weakref
from typing import Any

import torch
import torch.distributed as dist

from gradhook._adapters import _clipping, _earlier_loads, _figures, _frameworks
from gradhook._checkpoint._folder_checkpoints import FolderCheckpoints, Request
from gradhook._checkpoint._rank_files import Folder
from gradhook._comm._peers import Peers
from gradhook._common._arguments import Path
from gradhook._core._front_end import session_of
from gradhook._core._session import Session
from gradhook._hook import Hook

__all__ = ["register"]

_FIRST = "gradhook"


def register(accelerator: Any, model: torch.nn.Module, hook: Path, **keywords: Any) -> Hook | None:
    """Call it after `accelerator.prepare`, with the keywords of `gradhook.register`.

    The optimizers and the scaler are the accelerator's, and `save_state` and `load_state` take in
    the hook's state, as does a `load_state` that came before this call. `accelerator.log` also logs
    the hook's figures. Returns None if the job has one process.
    """
    place = _place_of(accelerator, model)
    loaded = None if place is None else _loaded_folder(accelerator, place)
    defaults = {"optimizer": accelerator._optimizers, "scaler": accelerator.scaler}
    registered = _frameworks.register_unless_alone(
        model, accelerator.num_processes, hook, defaults | keywords
    )
    if registered is not None:
        session = session_of(registered)
        handles = vars(accelerator).setdefault("_gradhook_handles", {})
        if place is None:
            # Only the ranks of its own group are known to have this model.
            name, everyone = f"{_FIRST}_unprepared_{len(handles)}", session.group
        else:
            name, everyone = f"{_FIRST}_{place}" if place else _FIRST, dist.group.WORLD
        _join_checkpoints(accelerator, name, FolderCheckpoints(session, everyone), loaded)
        _join_logs(accelerator, name, session)
        for method in ("clip_grad_norm_", "clip_grad_value_"):
            _watch_clipping(accelerator, method, session)
    return registered


def _place_of(accelerator: Any, model: torch.nn.Module) -> int | None:
    """It names the model's folder, as it does its weights. The list has models without wrappers."""
    own = {id(parameter) for parameter in model.parameters()}
    for place, other in enumerate(accelerator._models):
        if {id(parameter) for parameter in other.parameters()} == own:
            return place
    return None


def _loaded_folder(accelerator: Any, place: int) -> str | None:
    """Where any process has loaded the model from, by this one's path if it has."""
    if accelerator.num_processes == 1 or not dist.is_initialized():
        return None
    model = accelerator._models[place]
    with Peers(dist.group.WORLD) as peers:
        folders = peers.gather(lambda: _earlier_loads.folder_for(accelerator, model))
    return next(filter(None, [folders[dist.get_rank()], *folders]), None)


def _join_checkpoints(
    accelerator: Any, name: str, checkpoints: FolderCheckpoints, loaded: str | None
) -> None:
    handles = accelerator._gradhook_handles

    def request(folder: str) -> Request:
        # Older checkpoints have the first model's folder, whichever model had the hook.
        older = (
            Folder(os.path.join(folder, _FIRST)) if len(handles) == 1 and name != _FIRST else None
        )
        return Request(Folder(os.path.join(folder, name)), older)

    def save(models: object, weights: object, folder: str) -> None:
        checkpoints.save(os.path.join(folder, name))

    def load(models: object, folder: str) -> None:
        checkpoints.load_if_all_do(request(folder))

    # After `free_memory`, new models take the places of old ones.
    for handle in handles.get(name, ()):
        handle.remove()
    handles[name] = (
        accelerator.register_save_state_pre_hook(save),
        accelerator.register_load_state_pre_hook(load),
    )
    if loaded is not None:
        checkpoints.load(request(loaded))


def _join_logs(accelerator: Any, name: str, session: Session) -> None:
    """Accelerate has no setting for how often to log, and no step of its own. The loop has both."""
    log, reference, logged_steps = accelerator.log, weakref.ref(session), 0

    def with_figures(values: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        nonlocal logged_steps
        live = reference() if accelerator.trackers else None
        if live is not None and (steps := live.stats()["steps"]) != logged_steps:
            logged_steps, values = steps, {**_figures.of(live, name), **values}
        return log(values, *arguments, **keywords)

    accelerator.log = with_figures


def _watch_clipping(accelerator: Any, method: str, session: Session) -> None:
    """Accelerate has no setting for clipping. The loop calls it."""
    clip, reference = getattr(accelerator, method), weakref.ref(session)

    def watched(parameters: Any, *arguments: Any, **keywords: Any) -> Any:
        listed = parameters if torch.is_tensor(parameters) else list(parameters)
        if (live := reference()) is not None:
            limit = arguments[0] if arguments else keywords.get("max_norm")
            tensors = [listed] if torch.is_tensor(listed) else listed
            _clipping.check_call(live, tensors, limit, f"don't call the accelerator's {method}")
        return clip(listed, *arguments, **keywords)

    setattr(accelerator, method, watched)
