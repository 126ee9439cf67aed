"""Notices a hook that starts at its step 0 in mid-run, as after a resume that left it out."""

import json
import logging
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from gradhook._common._optimizers import live_optimizers, local

if TYPE_CHECKING:
    from gradhook._core._session import Job

_checked: "weakref.WeakSet[Job]" = weakref.WeakSet()


def check(job: "Job") -> None:
    """Call it after each step. Only the first counts, by when a hook has made its state."""
    if job in _checked:
        return
    dismiss(job)
    engine = job._engine
    if json.loads(engine.stats()[0])["steps"] != 1:
        return
    has_warm_up = json.loads(engine.claims())["first_compressed_step"] > 0
    if (has_warm_up or engine.has_state()) and any(map(has_stepped, _optimizers_of(job))):
        logging.getLogger("gradhook").warning(
            "the optimizer has already taken steps, but the hook starts at its step 0, with %s. "
            "If this run resumes one that had the hook, restore the hook too, with load or "
            "load_state_dict. If the hook is new to this run, all is well.",
            "its warm-up ahead" if has_warm_up else "no residual or other state",
        )


def dismiss(job: "Job") -> None:
    """The user has been told in other words."""
    _checked.add(job)


def has_stepped(optimizer: Any) -> bool:
    """As far as its state shows. Plain SGD has none."""
    state = next(filter(None, getattr(optimizer, "state", {}).values()), None)
    if not isinstance(state, Mapping):
        return False
    # `torch.distributed.checkpoint` makes a new optimizer's state with one step on zeros.
    if "step" in state:
        return bool(state["step"] > 1)
    tensors = [value for value in state.values() if torch.is_tensor(value)]
    # This rank's shard alone, so that no collective starts.
    return any(local(tensor).any() for tensor in tensors)


def _optimizers_of(job: "Job") -> list[Any]:
    indices = job._model.indices
    if (given := job._momentum.optimizers()) or not indices:
        return given
    alive = live_optimizers()
    return [
        each for each in alive if any(id(key) in indices for key in vars(each).get("state", ()))
    ]
