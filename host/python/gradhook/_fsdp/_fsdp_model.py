"""Reads what a hook needs to know from a `fully_shard` model, and refuses what can't work.

FSDP2 has no public way to a unit's parameters or mesh, so this reads its state.
"""

import importlib
from typing import Any

import torch

from gradhook._common import _names, _wrappers
from gradhook._common._specs import GRADIENT_DTYPES
from gradhook._core._session import Model
from gradhook._errors import UsageError
from gradhook._fsdp import _fsdp_shards
from gradhook._fsdp._fsdp_mesh import Mesh, Unit
from gradhook._fsdp._fsdp_shards import Shard

# DDP's default, for each shard.
_BUCKET_BYTES = 25 << 20

_ONE_D = (
    'shard the model on the mesh\'s "shard" dimension alone, and pass '
    'replicate_group=mesh.get_group("replicate")'
)


def is_sharded(model: object) -> bool:
    return bool(_class_names(model) & {"FullyShardedDataParallel", "FSDPModule"})


def _states(model: torch.nn.Module) -> list[tuple[Any, Any]]:
    """Each once, with a module that has it. `fully_shard` of a list gives several the same."""
    modules: list[Any] = [each for each in model.modules() if hasattr(each, "_get_fsdp_state")]
    found = {id(module._get_fsdp_state()): module for module in modules}
    return [(module, module._get_fsdp_state()) for module in found.values()]


def units(model: torch.nn.Module) -> list[Unit]:
    if "FullyShardedDataParallel" in _class_names(model):
        raise UsageError(
            "FSDP1 lets no hook replace the average between its replicas; use "
            "torch.distributed.fsdp.fully_shard on a (replicate, shard) mesh"
        )
    found: list[Unit] = []
    for module, state in _states(model):
        # Older PyTorch has one, or None.
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        found += [Unit(module, state, group) for group in groups if group is not None]
    if not found:
        raise UsageError("fully_shard manages none of the model's parameters; shard it first")
    return found


def check_free(all_units: list[Unit], is_one_d: bool) -> None:
    """Fails unless a hook can take the place of each unit's all-reduce."""
    for module, _, group in all_units:
        if not is_one_d and not hasattr(module, "set_custom_all_reduce"):
            raise UsageError(
                f"PyTorch {torch.__version__} lets no hook replace HSDP's all-reduce; {_ONE_D}"
            )
        present = group._all_reduce_hook if is_one_d else group._all_reduce_comm
        if present is not None and type(present).__name__ != "DefaultAllReduce":
            raise UsageError(
                "the model already has a custom all-reduce, and FSDP2 allows one; to change "
                "gradhook's policy, call swap on what register returned"
            )
        if is_one_d and any(each.sharded_param.is_meta for each in group.fsdp_params):
            raise UsageError("the model is on the meta device; register once it has its weights")


def default_all_reduce() -> Any:
    """Only a PyTorch with `set_custom_all_reduce` has it."""
    return importlib.import_module(
        "torch.distributed.fsdp._fully_shard._fsdp_collectives"
    ).DefaultAllReduce()


def check_all_averaged(model: torch.nn.Module, all_units: list[Unit]) -> None:
    known = set(by_tensor(all_units))
    for module in filter(_wrappers.is_replicated, model.modules()):
        known.update(map(id, module.parameters()))
    named = _names.parameters(model)
    if loose := [name for name, _, each in named if each.requires_grad and id(each) not in known]:
        raise UsageError(
            f"fully_shard doesn't manage {len(loose)} of the model's parameters, such as "
            f"`{loose[0]}`, so their replicas would drift apart; call fully_shard on the whole "
            "model last, with no ignored_params, or put their modules under replicate(), or freeze them"
        )


def describe(model: torch.nn.Module, replicated: list[Unit], on: Mesh) -> tuple[Model, list[Shard]]:
    """Also returns where each of the model's parameters is."""
    managed = by_tensor(replicated)
    dtypes = {unit: _fsdp_shards.reduce_dtype(unit) for unit in replicated}
    specs, shards = [], []
    for name, aliases, tensor in _names.parameters(model):
        if tensor.requires_grad and id(tensor) in managed:
            parameter, unit = managed[id(tensor)]
            if dtypes[unit] in GRADIENT_DTYPES:
                spec, shard = _fsdp_shards.describe(name, parameter, unit, dtypes[unit], on)
                specs.append(spec._replace(aliases=aliases))
                shards.append(shard)
    indices = {id(each.parameter.sharded_param): index for index, each in enumerate(shards)}
    cap = _BUCKET_BYTES * len(on.replica_ranks)
    return Model(specs, replicated[0].parameters.device, indices, cap, on.location()), shards


def weights(model: torch.nn.Module, all_units: list[Unit]) -> list[torch.Tensor]:
    """The shards, even of a unit that is unsharded now, and what FSDP2 doesn't manage."""
    managed = [each for unit in all_units for each in unit.parameters.fsdp_params]
    shards = [each.sharded_param for each in managed]
    known = {*map(id, shards), *(id(getattr(each, "_unsharded_param", None)) for each in managed)}
    return shards + [each for each in model.parameters() if id(each) not in known]


def is_accumulating(all_units: list[Unit]) -> bool:
    """Whether FSDP2 holds gradients back for a later reduction."""
    return any(
        group._partial_reduce_output is not None
        or getattr(each, "unsharded_accumulated_grad", None) is not None
        or (hasattr(each, "_unsharded_param") and each._unsharded_param.grad is not None)
        for _, _, group in all_units
        for each in group.fsdp_params
    )


def by_tensor(all_units: list[Unit]) -> dict[int, tuple[Any, Unit]]:
    """FSDP2's object for a parameter, by the `id` of whichever tensor its module has now."""
    return {
        id(tensor): (each, unit)
        for unit in all_units
        for each in unit.parameters.fsdp_params
        for tensor in (each.sharded_param, getattr(each, "_unsharded_param", each.sharded_param))
    }


def _class_names(model: object) -> set[str]:
    modules = model.modules() if isinstance(model, torch.nn.Module) else [model]
    return {kind.__name__ for module in modules for kind in type(module).__mro__}
