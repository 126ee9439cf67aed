"""gradhook for Hugging Face Accelerate."""

import os
import weakref
from collections.abc import Callable
from typing import Any, Literal, overload

import torch
import torch.distributed as dist

from gradhook._adapters import _clipping, _earlier_loads, _figures, _frameworks
from gradhook._adapters._accelerate_local_steps import AcceleratorWatch
from gradhook._adapters._local_steps import LocalSteps
from gradhook._checkpoint._folder_checkpoints import FolderCheckpoints, Request
from gradhook._checkpoint._rank_files import Folder
from gradhook._comm._peers import Peers
from gradhook._common._arguments import Path
from gradhook._core._front_end import session_of
from gradhook._core._session import Session
from gradhook._hook import Hook

__all__ = ["register"]

_FIRST = "gradhook"


@overload
def register(
    accelerator: Any,
    model: torch.nn.Module,
    hook: Path | None = None,
    *,
    every: int | Literal["auto"],
    **keywords: Any,
) -> LocalSteps | None: ...
@overload
def register(
    accelerator: Any,
    model: torch.nn.Module,
    hook: Path | None = None,
    *,
    every: None = None,
    **keywords: Any,
) -> Hook | None: ...


def register(
    accelerator: Any,
    model: torch.nn.Module,
    hook: Path | None = None,
    *,
    every: int | Literal["auto"] | None = None,
    **keywords: Any,
) -> Hook | LocalSteps | None:
    """Call it after `accelerator.prepare`, with the keywords of `gradhook.register`.

    The optimizers and the scaler are the accelerator's, and `save_state` and `load_state` take in
    the hook's state, as does a `load_state` that came before this call. `accelerator.log` also logs
    the hook's figures. Returns None if the job has one process.

    With `every`, the model takes local steps, and the keywords are those of `gradhook.LocalSGD`.
    """
    keywords = _frameworks.checked_keywords(hook, every, keywords)
    place = _place_of(accelerator, model)
    loaded = None if place is None else _loaded_folder(accelerator, place)
    handles = vars(accelerator).setdefault("_gradhook_handles", {})
    if place is None:
        name = f"{_FIRST}_unprepared_{len(handles)}"
    else:
        name = f"{_FIRST}_{place}" if place else _FIRST
    if every is not None:
        return _start_local_steps(accelerator, model, keywords, name, loaded)
    defaults = {"optimizer": accelerator._optimizers, "scaler": accelerator.scaler}
    registered = _frameworks.register_unless_alone(
        model, accelerator.num_processes, defaults | keywords
    )
    if registered is not None:
        session = session_of(registered)
        # Only the ranks of its own group are known to have a model that was not prepared.
        everyone = session.group if place is None else dist.group.WORLD
        _join_checkpoints(accelerator, name, FolderCheckpoints(session, everyone), loaded)
        _join_logs(accelerator, session, lambda live: _figures.of(live, name))
        for method in ("clip_grad_norm_", "clip_grad_value_"):
            _watch_clipping(accelerator, method, session)
    return registered


def _start_local_steps(
    accelerator: Any,
    model: torch.nn.Module,
    keywords: dict[str, Any],
    name: str,
    loaded: str | None,
) -> LocalSteps | None:
    _frameworks.refuse_if_stopped(model)
    if _frameworks.is_alone(model, accelerator.num_processes):
        return None
    watch = AcceleratorWatch(accelerator, model, keywords, name)
    _hook_checkpoints(accelerator, name, *watch.checkpoint_hooks())
    _join_logs(accelerator, watch.steps, lambda live: _figures.of_rounds(live.stats(), name))
    if loaded is not None:
        watch.load(loaded)
    return watch.steps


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

    _hook_checkpoints(accelerator, name, save, load)
    if loaded is not None:
        checkpoints.load(request(loaded))


def _hook_checkpoints(
    accelerator: Any, name: str, save: Callable[..., None], load: Callable[..., None]
) -> None:
    handles = accelerator._gradhook_handles
    # After `free_memory`, new models take the places of old ones.
    for handle in handles.get(name, ()):
        handle.remove()
    handles[name] = (
        accelerator.register_save_state_pre_hook(save),
        accelerator.register_load_state_pre_hook(load),
    )


def _join_logs(
    accelerator: Any, source: Session | LocalSteps, figures_of: Callable[[Any], dict[str, float]]
) -> None:
    """Accelerate has no setting for how often to log, and no step of its own. The loop has both."""
    log, reference, logged_steps = accelerator.log, weakref.ref(source), 0

    def with_figures(values: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        nonlocal logged_steps
        live = reference() if accelerator.trackers else None
        if live is not None and (steps := live.stats()["steps"]) != logged_steps:
            logged_steps, values = steps, {**figures_of(live), **values}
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
