"""Puts back what forward and backward passes change in a model and its process."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gradhook._torch_compat import make_subclass, own_buffers, own_parameters


@contextlib.contextmanager
def generators(device: torch.device) -> Iterator[None]:
    """The default ones of Python, NumPy, the CPU and this device."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if (numpy := sys.modules.get("numpy")) is not None:
            undo.callback(numpy.random.set_state, numpy.random.get_state(legacy=False))
        if device.type == "cuda" and torch.cuda.is_initialized():
            undo.callback(torch.cuda.set_rng_state, torch.cuda.get_rng_state(device), device)
        yield


@contextlib.contextmanager
def gradients(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """Meanwhile the parameters have none, so that nothing can write to the real ones."""
    kept = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        yield
    finally:
        for parameter, gradient in zip(parameters, kept, strict=True):
            parameter.grad = gradient


@contextlib.contextmanager
def modules(model: torch.nn.Module) -> Iterator[None]:
    """Each module's attributes and buffers. Meanwhile it has copies of its buffers."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(_restore, vars(module), dict(vars(module)))
        undo.enter_context(_replaced(model, own_buffers, torch.clone))
        yield


@contextlib.contextmanager
def aliased_parameters(model: torch.nn.Module) -> Iterator[None]:
    """Meanwhile the model has other parameters on the same memory, and autograd can't reach its own.

    So nothing that waits for their gradients, as DDP's reducer does, learns of a backward pass.
    """
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    with _replaced(model, own_parameters, _alias):
        try:
            for parameter in trained:
                parameter.requires_grad = False
            yield
        finally:
            for parameter in trained:
                parameter.requires_grad = True


def _alias(parameter: torch.Tensor) -> torch.Tensor:
    if not parameter.requires_grad:
        return parameter
    alias = make_subclass(type(parameter), parameter.detach(), True)
    vars(alias).update(vars(parameter))
    return alias


@contextlib.contextmanager
def _replaced(
    model: torch.nn.Module,
    table_of: Callable[[Any], Any],
    replace: Callable[[torch.Tensor], torch.Tensor],
) -> Iterator[None]:
    """Tensors that modules share stay shared."""
    tables = [table_of(module) for module in model.modules()]
    earlier = [dict(table.items()) for table in tables]
    replacements: dict[int, torch.Tensor] = {}
    try:
        for table, tensors in zip(tables, earlier, strict=True):
            for name, tensor in tensors.items():
                if tensor is not None:
                    if id(tensor) not in replacements:
                        replacements[id(tensor)] = replace(tensor)
                    table[name] = replacements[id(tensor)]
        yield
    finally:
        for table, tensors in zip(tables, earlier, strict=True):
            _restore(table, tensors)


def _restore(table: Any, earlier: dict[str, Any]) -> None:
    """In place, and with only what TorchScript's stand-ins for a dict can do."""
    for name in dict(table.items()).keys() - earlier.keys():
        del table[name]
    for name, value in earlier.items():
        table[name] = value
