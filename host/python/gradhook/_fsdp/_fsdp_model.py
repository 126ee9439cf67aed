"""Reads what a hook needs to know from a `fully_shard` model, and refuses what can't work."""

import torch

from gradhook._common import _names
from gradhook._common._specs import GRADIENT_DTYPES
from gradhook._core._session import ModelInfo
from gradhook._errors import UsageError
from gradhook._fsdp import _fsdp_shards
from gradhook._fsdp._fsdp_mesh import Mesh
from gradhook._fsdp._fsdp_shards import Shard
from gradhook._torch_compat import FsdpUnit, fsdp_parameters, fsdp_units, fsdp_weight, is_replicated

# DDP's default, for each shard.
_BUCKET_BYTES = 25 << 20

_ONE_D = (
    'shard the model on the mesh\'s "shard" dimension alone, and pass '
    'replicate_group=mesh.get_group("replicate")'
)


def is_sharded(model: object) -> bool:
    return bool(_class_names(model) & {"FullyShardedDataParallel", "FSDPModule"})


def units(model: torch.nn.Module) -> list[FsdpUnit]:
    if "FullyShardedDataParallel" in _class_names(model):
        raise UsageError(
            "FSDP1 lets no hook replace the average between its replicas; use "
            "torch.distributed.fsdp.fully_shard on a (replicate, shard) mesh"
        )
    if not (found := list(fsdp_units(model))):
        raise UsageError("fully_shard manages none of the model's parameters; shard it first")
    return found


def check_free(all_units: list[FsdpUnit], is_one_d: bool) -> None:
    """Fails unless a hook can take the place of each unit's all-reduce."""
    for unit in all_units:
        if not is_one_d and not hasattr(unit.module, "set_custom_all_reduce"):
            raise UsageError(
                f"PyTorch {torch.__version__} lets no hook replace HSDP's all-reduce; {_ONE_D}"
            )
        if unit.custom_all_reduce(is_one_d) is not None:
            raise UsageError(
                "the model already has a custom all-reduce, and FSDP2 allows one; to change "
                "gradhook's policy, call swap on what register returned"
            )
        if is_one_d and any(fsdp_weight(each).is_meta for each in unit.parameters):
            raise UsageError("the model is on the meta device; register once it has its weights")


def check_all_averaged(model: torch.nn.Module, all_units: list[FsdpUnit]) -> None:
    known = set(fsdp_parameters(all_units))
    for module in filter(is_replicated, model.modules()):
        known.update(map(id, module.parameters()))
    named = _names.parameters(model)
    if loose := [name for name, _, each in named if each.requires_grad and id(each) not in known]:
        raise UsageError(
            f"fully_shard doesn't manage {len(loose)} of the model's parameters, such as "
            f"`{loose[0]}`, so their replicas would drift apart; call fully_shard on the whole "
            "model last, with no ignored_params, or put their modules under replicate(), or freeze them"
        )


def describe(
    model: torch.nn.Module, replicated: list[FsdpUnit], on: Mesh
) -> tuple[ModelInfo, list[Shard]]:
    """Also returns where each of the model's parameters is."""
    managed = fsdp_parameters(replicated)
    dtypes = {unit: unit.reduce_dtype() for unit in replicated}
    specs, shards = [], []
    for name, aliases, tensor in _names.parameters(model):
        if tensor.requires_grad and id(tensor) in managed:
            parameter, unit = managed[id(tensor)]
            if dtypes[unit] in GRADIENT_DTYPES:
                spec, shard = _fsdp_shards.describe(name, parameter, unit, dtypes[unit], on)
                specs.append(spec._replace(aliases=aliases))
                shards.append(shard)
    indices = {id(fsdp_weight(each.parameter)): index for index, each in enumerate(shards)}
    cap = _BUCKET_BYTES * len(on.replica_ranks)
    return ModelInfo(specs, replicated[0].device, indices, cap, on.location()), shards


def weights(model: torch.nn.Module, all_units: list[FsdpUnit]) -> list[torch.Tensor]:
    """The shards, even of a unit that is unsharded now, and what FSDP2 doesn't manage."""
    managed = fsdp_parameters(all_units)
    shards = [fsdp_weight(each) for unit in all_units for each in unit.parameters]
    return shards + [each for each in model.parameters() if id(each) not in managed]


def _class_names(model: object) -> set[str]:
    modules = model.modules() if isinstance(model, torch.nn.Module) else [model]
    return {kind.__name__ for module in modules for kind in type(module).__mro__}
