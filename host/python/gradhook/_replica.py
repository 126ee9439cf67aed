"""This rank's copy of a model that trains on its own: all of it, or a shard under `fully_shard`."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from gradhook._errors import UsageError

Tensors = dict[str, torch.Tensor]

BUFFER_PREFIX = "<buffer> "


class Replica:
    """Tensors are found anew for each use, since FSDP, loads and modules may replace them."""

    def __init__(self, model: torch.nn.Module, optimizer: object) -> None:
        _check_kind(model)
        self._model = model
        everything = self._everything()
        _check_materialized(everything)
        saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
        self._averaged_buffers = {
            name
            for name, tensor in everything.items()
            if is_buffer(name) and id(tensor) in saved and _is_inexact(tensor)
        }
        self._shapes = _shapes(self._exchanged())
        _check_optimizer(optimizer, [tensor for tensor in everything.values() if _trains(tensor)])

        meshes = [each.device_mesh for each in everything.values() if isinstance(each, DTensor)]
        places = [f"{tuple(m.get_coordinate() or ())} of {tuple(m.shape)}" for m in {*meshes}]
        self.shard = ", ".join(sorted(places))
        """This rank's coordinates in the model's device meshes, and empty for a plain model."""

    def all_tensors(self) -> Tensors:
        return {name: _local(tensor) for name, tensor in self._everything().items()}

    def weights(self) -> Tensors:
        """What a round exchanges: trainable parameters, and floating-point buffers that are saved."""
        weights = self._exchanged()
        if differences := _shapes(weights).items() ^ self._shapes.items():
            name, _ = min(differences)
            raise UsageError(
                f"`{name}` has been added, removed, resized, frozen or unfrozen since LocalSGD was "
                "made; call synchronize() before such a change, and make a new LocalSGD after it"
            )
        return weights

    def _exchanged(self) -> Tensors:
        return {
            name: _local(tensor)
            for name, tensor in self._everything().items()
            if name in self._averaged_buffers or _trains(tensor)
        }

    def _everything(self) -> Tensors:
        # After a forward pass with no backward one, FSDP keeps whole weights, which would go stale.
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        buffers = ((BUFFER_PREFIX + name, each) for name, each in self._model.named_buffers())
        return {
            # Without the level that `torch.compile` adds, checkpoints load with and without it.
            name.replace("_orig_mod.", ""): tensor
            for name, tensor in itertools.chain(self._model.named_parameters(), buffers)
            if tensor.layout == torch.strided
        }


def is_buffer(name: str) -> bool:
    return name.startswith(BUFFER_PREFIX)


def _trains(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad


def _is_inexact(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _local(tensor: torch.Tensor) -> torch.Tensor:
    """A view of this rank's part, in real numbers."""
    local = tensor.detach()
    local = local.to_local() if isinstance(local, DTensor) else local
    return torch.view_as_real(local) if local.is_complex() else local


def _shapes(tensors: Tensors) -> dict[str, tuple[int, ...]]:
    return {name: tuple(tensor.shape) for name, tensor in tensors.items()}


def _check_kind(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"LocalSGD needs a torch.nn.Module, and got {type(model).__name__}")
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise UsageError(
            "DistributedDataParallel averages at every step, which LocalSGD is there to avoid; "
            "train the bare model, or shard it with fully_shard"
        )
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise UsageError("FullyShardedDataParallel is not supported; use fully_shard")


def _check_materialized(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.device.type == "meta":
            raise UsageError(f"`{name}` has no values yet; initialize the model before LocalSGD")


def _check_optimizer(given: object, parameters: list[torch.Tensor]) -> None:
    optimizers: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if not all(hasattr(optimizer, "param_groups") for optimizer in optimizers):
        raise UsageError(
            f"optimizer must be an optimizer or a list of them, not {type(given).__name__}"
        )
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    # One that steps copies of the weights would undo each round.
    if not {id(each) for group in groups for each in group["params"]} & {*map(id, parameters)}:
        raise UsageError(
            "the optimizer has none of the model's trainable parameters; make it from "
            "model.parameters(), after any call of fully_shard"
        )
