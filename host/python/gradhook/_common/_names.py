"""A parameter has one name everywhere: that of the model's `state_dict()`."""

from typing import NamedTuple

import torch

from gradhook._torch_compat import WRAPPED_MODULES


class Named(NamedTuple):
    name: str
    aliases: tuple[str, ...]
    """The other names of a tied parameter."""
    tensor: torch.nn.Parameter


def unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPED_MODULES)


def parameters(model: torch.nn.Module) -> list[Named]:
    """Each once, in the order of `named_parameters()`."""
    # Dicts, as a module that is there with and without a wrapper gives a name twice.
    names: dict[torch.nn.Parameter, dict[str, None]] = {}
    for name, tensor in model.named_parameters(remove_duplicate=False):
        names.setdefault(tensor, {})[unwrapped(name)] = None
    return [Named(first, tuple(others), tensor) for tensor, (first, *others) in names.items()]
