"""Looks inside optimizers, their wrappers and DTensors."""

import gc
from collections.abc import Iterator
from typing import Any

import torch


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part. `DTensor.to_local` is too slow for every step."""
    return getattr(tensor, "_local_tensor", tensor)


def parameters_of(*optimizers: Any) -> Iterator[torch.Tensor]:
    groups = (group for each in optimizers for group in getattr(each, "param_groups", ()))
    return (parameter for group in groups for parameter in group["params"])


def innermost(optimizer: Any) -> Any:
    """Accelerate's and Lightning's wrappers also take calls that make no step."""
    while (inner := getattr(optimizer, "optimizer", None)) is not None:
        optimizer = inner
    return optimizer


def live_optimizers() -> list[Any]:
    """Nothing else leads from a model to an optimizer that has not stepped. It is slow."""
    return [each for each in gc.get_objects() if issubclass(type(each), torch.optim.Optimizer)]
