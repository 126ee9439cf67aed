"""This rank's copy of a model that trains on its own: all of it, or a shard under `fully_shard`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from gradhook._common import _names
from gradhook._errors import UsageError

Tensors = dict[str, torch.Tensor]

BUFFER_PREFIX = "<buffer> "


class Replica:
    """FSDP, loads and modules may replace its tensors, so each use begins with `refresh`."""

    def __init__(self, model: torch.nn.Module) -> None:
        _check_kind(model)
        self._model = model
        self._find_tensors()
        _check_materialized(self._tensors)
        saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
        self._saved_buffers = {
            name for name, each in self._tensors.items() if is_buffer(name) and id(each) in saved
        }
        self.shapes = _shapes(self.weights())
        self.aliases = {each.name: each.aliases for each in _names.parameters(model)}
        self.shard = _shard_of(self._tensors)
        """This rank's coordinates in the model's device meshes, and empty for a plain model."""

    def refresh(self) -> None:
        self._find_tensors()
        if _shard_of(self._tensors) != self.shard:
            raise UsageError(
                "the model has been sharded or replicated since LocalSGD was made; make LocalSGD "
                "after fully_shard, and give that a mesh of one site's ranks"
            )
        if differences := _shapes(self.weights()).items() ^ self.shapes.items():
            name, _ = min(differences)
            raise UsageError(
                f"`{name}` has been added, removed, resized, frozen or unfrozen since LocalSGD was "
                "made; call synchronize() before such a change, and make a new LocalSGD after it"
            )

    def parameters(self) -> Tensors:
        """The model's own objects, frozen ones too."""
        return {name: each for name, each in self._tensors.items() if not is_buffer(name)}

    def all_tensors(self) -> Tensors:
        return {name: _local(tensor) for name, tensor in self._tensors.items()}

    def saved_tensors(self) -> Tensors:
        """What a load can write."""
        return {
            name: _local(tensor)
            for name, tensor in self._tensors.items()
            if name in self._saved_buffers or not is_buffer(name)
        }

    def weights(self) -> Tensors:
        """What a round exchanges: trainable parameters, and floating-point buffers that are saved."""
        return {
            name: _local(tensor)
            for name, tensor in self._tensors.items()
            if (name in self._saved_buffers and _is_inexact(tensor)) or _trains(tensor)
        }

    def some_weights(self, names: Iterable[str]) -> Tensors:
        """Quick enough for every step, since it takes the objects of the last `refresh`."""
        weights = {name: _local(self._tensors[name]) for name in names}
        if all(weight.shape == self.shapes[name] for name, weight in weights.items()):
            return weights
        self.refresh()
        return {name: _local(self._tensors[name]) for name in weights}

    def forms(self) -> dict[str, str]:
        """Each tensor's, in words."""
        exchanged = self.weights()
        return {
            name: f"{tensor.dtype} {list(tensor.shape)}{'' if name in exchanged else ', fixed'}"
            for name, tensor in self.all_tensors().items()
        }

    def facts(self) -> dict[str, str]:
        """What a rank must have alike to join others."""
        self.refresh()
        forms = {f"the model's `{name}`": form for name, form in self.forms().items()}
        return forms | {"its shard": self.shard or "the whole model"}

    def site_groups(self) -> list[Any]:
        """Those that it is sharded over."""
        meshes = [each.device_mesh for each in self._tensors.values() if isinstance(each, DTensor)]
        return [group for mesh in dict.fromkeys(meshes) for group in mesh.get_all_groups()]

    def refuse_shared_memory(self) -> None:
        """Each of two such parameters would take the other's outer step for its own progress."""
        owners: dict[int, str] = {}
        for name, weight in self.weights().items():
            if weight.numel() and (owner := owners.setdefault(weight.data_ptr(), name)) != name:
                raise UsageError(
                    f"`{owner}` and `{name}` share their memory, which streamed rounds allow only "
                    "without lr and momentum; tie them by assigning one Parameter to both"
                )

    def _find_tensors(self) -> None:
        # After a forward pass with no backward one, FSDP keeps whole weights, which would go stale.
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        tensors: Tensors = {each.name: each.tensor for each in _names.parameters(self._model)}
        for name, buffer in self._model.named_buffers():
            tensors[BUFFER_PREFIX + _names.unwrapped(name)] = buffer
        self._tensors = {
            name: each for name, each in tensors.items() if each.layout == torch.strided
        }


def current_name(saved: str) -> str:
    """Earlier releases kept the level that activation checkpointing adds to a name."""
    prefix = BUFFER_PREFIX if is_buffer(saved) else ""
    return prefix + _names.unwrapped(saved.removeprefix(prefix))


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


def _shard_of(tensors: Tensors) -> str:
    meshes = {each.device_mesh for each in tensors.values() if isinstance(each, DTensor)}
    places = [f"{tuple(mesh.get_coordinate() or ())} of {tuple(mesh.shape)}" for mesh in meshes]
    return ", ".join(sorted(places))


def _check_kind(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"LocalSGD needs a torch.nn.Module, and got {type(model).__name__}")
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise UsageError(
            "DistributedDataParallel averages at every step, which LocalSGD is there to avoid; "
            "train the bare model, or shard it with fully_shard. If DDP is only within a site, "
            "give LocalSGD its module"
        )
    if any(isinstance(module, FullyShardedDataParallel) for module in model.modules()):
        raise UsageError("FullyShardedDataParallel is not supported; use fully_shard")


def _check_materialized(tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        if torch.nn.parameter.is_lazy(tensor) or tensor.device.type == "meta":
            raise UsageError(f"`{name}` has no values yet; initialize the model before LocalSGD")
