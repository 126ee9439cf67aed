"""Finds the parallel model inside what `register` was given, or names the call to make instead."""

import sys
from typing import Any

import torch

from gradhook._common import _names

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
    modules = vars(model).get("_modules", {}) if isinstance(model, torch.nn.Module) else {}
    for name in "_forward_module", "_orig_mod":
        if name in modules:
            return unwrap(modules[name])
    return model


def scaler_of(model: object) -> Any:
    """That of Fabric's mixed precision, which the training loop never sees."""
    if ("lightning", "_FabricModule") not in _classes(model):
        return None
    return getattr(vars(model)["_strategy"].precision, "scaler", None)


def is_replicated(model: object) -> bool:
    """Whether the composable `replicate()`, which is DDP inside, was called on it."""
    composable = sys.modules.get("torch.distributed._composable.replicate")
    return composable is not None and isinstance(model, composable.DDP)


def ddp_of_replicated(module: Any) -> Any:
    """Called on all ranks, since `replicate()` makes its DDP only at the first forward pass."""
    state = sys.modules["torch.distributed._composable.replicate"].replicate.state(module)
    if not state.has_initialized:
        state.lazy_init()
    ddp = state._ddp
    if ddp.module is not module:
        # It wraps a bare list of parameters, and is never called. A hook needs names and forwards.
        own = set(map(id, ddp._module_parameters))
        named = module.named_parameters()
        ddp.parameters_to_ignore = {name for name, each in named if id(each) not in own}
        ddp.module = module
        module.register_forward_pre_hook(_RunPreHooks(ddp), prepend=True, with_kwargs=True)
    return ddp


def advice(given: object, inner: object) -> str:
    """What to do about something that is no parallel model."""
    for key in _classes(given):
        if key in _RIGHT_CALLS:
            return _RIGHT_CALLS[key]
    for name, module in inner.named_modules() if isinstance(inner, torch.nn.Module) else ():
        if is_replicated(module) or isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return f"register on each part that is replicated, such as `{_names.unwrapped(name)}`"
    return "wrap the model first, or use gradhook.Reducer in a loop of your own"


class _RunPreHooks:
    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp

    def __call__(self, _: object, arguments: object, keywords: object) -> None:
        for key, hook in list(self._ddp._forward_pre_hooks.items()):
            wants_keywords = key in self._ddp._forward_pre_hooks_with_kwargs
            hook(self._ddp, arguments, *[keywords] if wants_keywords else [])


def _classes(value: object) -> list[tuple[str, str]]:
    """Without importing any framework."""
    kinds = [(kind.__module__.partition(".")[0], kind.__name__) for kind in type(value).__mro__]
    return [("lightning" if "lightning" in package else package, name) for package, name in kinds]
