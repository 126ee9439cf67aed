"""gradhook for Hugging Face Accelerate."""

import os
from typing import Any

import torch

from gradhook import _frameworks
from gradhook._arguments import Path
from gradhook._ddp import Hook

__all__ = ["register"]


def register(accelerator: Any, model: torch.nn.Module, hook: Path, **keywords: Any) -> Hook | None:
    """Call it after `accelerator.prepare`, with the keywords of `gradhook.register`.

    The optimizers and the scaler are the accelerator's, and `save_state` and `load_state` take in
    the hook's state. Returns None if the job has one process.
    """
    defaults = {"optimizer": accelerator._optimizers, "scaler": accelerator.scaler}
    registered = _frameworks.register_unless_alone(
        model, accelerator.num_processes, hook, defaults | keywords
    )
    if registered is not None:
        place = next((i for i, other in enumerate(accelerator._models) if other is model), 0)
        name = f"gradhook_{place}" if place else "gradhook"
        accelerator.register_save_state_pre_hook(
            lambda models, weights, folder: registered.save(os.path.join(folder, name))
        )
        accelerator.register_load_state_pre_hook(
            lambda models, folder: _frameworks.load_if_saved(registered, os.path.join(folder, name))
        )
    return registered
