"""Finds the parallel model inside what `register` was given, or names the call to make instead."""

from typing import Any

import torch

from gradhook._common import _names
from gradhook._torch_compat import COMPILED_MODULE, is_replicated, own_children

_LIGHTNING = (
    "put gradhook.lightning.Callback(hook) in the Trainer's callbacks, which registers the hook "
    "when training starts"
)
# By package and class.
_RIGHT_CALLS = {
    ("transformers", "Trainer"): "call gradhook.transformers.register(trainer, hook)",
    ("lightning", "Trainer"): _LIGHTNING,
    ("lightning", "LightningModule"): _LIGHTNING,
    ("lightning", "Fabric"): "give it the model that fabric.setup(model) returns",
    ("lightning", "_FabricModule"): (
        'start Fabric on several devices, with strategy="ddp" or a ModelParallelStrategy'
    ),
    ("accelerate", "Accelerator"): (
        "call gradhook.accelerate.register(accelerator, model, hook) after accelerator.prepare"
    ),
    ("transformers", "PreTrainedModel"): (
        "wrap the model first, or for a Trainer call gradhook.transformers.register(trainer, hook)"
    ),
}


def unwrap(model: Any) -> Any:
    """Takes off Fabric's and `torch.compile`'s wrappers."""
    modules = own_children(model) if isinstance(model, torch.nn.Module) else {}
    for name in "_forward_module", COMPILED_MODULE:
        if name in modules:
            return unwrap(modules[name])
    return model


def scaler_of(model: object) -> Any:
    """That of Fabric's mixed precision, which the training loop never sees."""
    if ("lightning", "_FabricModule") not in _classes(model):
        return None
    return getattr(vars(model)["_strategy"].precision, "scaler", None)


def advice(given: object, inner: object) -> str:
    """What to do about something that is no parallel model."""
    for key in _classes(given):
        if key in _RIGHT_CALLS:
            return _RIGHT_CALLS[key]
    for name, module in inner.named_modules() if isinstance(inner, torch.nn.Module) else ():
        if is_replicated(module) or isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return f"register on each part that is replicated, such as `{_names.unwrapped(name)}`"
    return "wrap the model first, or use gradhook.Reducer in a loop of your own"


def _classes(value: object) -> list[tuple[str, str]]:
    """Without importing any framework."""
    kinds = [(kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__]
    return [("lightning" if "lightning" in package else package, name) for package, name in kinds]
