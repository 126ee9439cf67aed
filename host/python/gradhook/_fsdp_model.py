"""Reads what a hook needs to know from a `fully_shard` model, and refuses what can't work.

FSDP2 has no public way to a unit's parameters or mesh, so this reads its state.
"""

import logging
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradhook import _names
from gradhook._errors import UsageError
from gradhook._job import Model
from gradhook._place import Members
from gradhook._specs import GRADIENT_DTYPES, LocationSpec, ParameterSpec

# DDP's default, for each shard.
_BUCKET_BYTES = 25 << 20

_ONE_D = (
    'shard the model on the mesh\'s "shard" dimension alone, and pass '
    'replicate_group=mesh.get_group("replicate")'
)


class Unit(NamedTuple):
    """A module that `fully_shard` was called on."""

    module: Any
    state: Any
    parameters: Any
    """FSDP2's parameter group."""


class Mesh(NamedTuple):
    everyone: Any
    """A process group or `Members`."""
    shards: Any
    replicas: Any

    def location(self) -> LocationSpec:
        is_part = isinstance(self.everyone, Members)
        ranks = self.everyone.ranks if is_part else range(self.everyone.size())
        shards, replicas = (
            [ranks.index(rank) for rank in dist.get_process_group_ranks(group)]
            if group is not None
            else [self.everyone.rank()]
            for group in (self.shards, self.replicas)
        )
        return LocationSpec(mesh=(shards, replicas))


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
        if len(groups) > 1:
            raise UsageError(
                f"the unit {type(module).__name__} has parameters on several meshes, and FSDP2 "
                "takes no hook there; shard each unit on one mesh"
            )
        found += [Unit(module, state, group) for group in groups if group is not None]
    if not found:
        raise UsageError("fully_shard manages none of the model's parameters; shard it first")
    return found


def mesh(all_units: list[Unit], replicate_group: object) -> Mesh:
    info = all_units[0].parameters.mesh_info
    shards, replicas = _groups(info)
    if any(_ranks(unit.parameters.mesh_info) != _ranks(info) for unit in all_units):
        raise UsageError("the model's units are on different meshes; shard them all on one")
    if replicate_group is not None:
        if replicas is not None:
            raise UsageError("the model's mesh has replicas already; leave replicate_group out")
        if not isinstance(replicate_group, dist.ProcessGroup):
            raise UsageError(
                f"replicate_group must be a process group that this rank is in, not {replicate_group!r}"
            )
        replicas = replicate_group
        ranks = [dist.get_process_group_ranks(group) for group in (shards, replicas)]
        if len(set(ranks[0]) & set(ranks[1])) > 1:
            raise UsageError(
                f"replicate_group has the ranks {ranks[1]}, and the model is sharded over "
                f"{ranks[0]}; give the ranks that have the same shard as this one"
            )
    if replicas is None or replicas.size() == 1:
        raise UsageError(
            "the model is sharded with no replicas, and a hook compresses what goes between "
            "replicas; shard it on a 2-D (replicate, shard) mesh with a replica on each node"
        )
    if replicas.size() * (shards.size() if shards else 1) == dist.get_world_size():
        return Mesh(dist.group.WORLD, shards, replicas)
    rows: list[Any] = [info.mesh.mesh.flatten().tolist()] * replicas.size()
    if replicate_group is not None:
        dist.all_gather_object(rows, rows[0], group=replicas)
    return Mesh(Members(list({rank for row in rows for rank in row})), shards, replicas)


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


def describe(model: torch.nn.Module, all_units: list[Unit], on: Mesh) -> tuple[Model, list[Any]]:
    """Also returns FSDP2's object for each of the model's parameters."""
    managed = {
        id(tensor): (each, unit.state._mp_policy)
        for unit in all_units
        for each in unit.parameters.fsdp_params
        for tensor in (each.sharded_param, getattr(each, "_unsharded_param", each.sharded_param))
    }
    specs, found, loose = [], [], []
    for name, aliases, parameter in _names.parameters(model):
        if not parameter.requires_grad:
            continue
        if id(parameter) not in managed:
            loose.append(name)
        elif spec := _describe_shard(name, *managed[id(parameter)], on):
            specs.append(spec._replace(aliases=aliases))
            found.append(managed[id(parameter)][0])
    if loose:
        logging.getLogger("gradhook").warning(
            "fully_shard doesn't manage %d of the model's parameters, such as %r, so nothing "
            "averages their gradients; call fully_shard on the whole model too",
            len(loose),
            loose[0],
        )
    indices = {id(each.sharded_param): index for index, each in enumerate(found)}
    cap = _BUCKET_BYTES * (on.shards.size() if on.shards else 1)
    return Model(specs, all_units[0].parameters.device, indices, cap, on.location()), found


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


def _describe_shard(name: str, parameter: Any, policy: Any, on: Mesh) -> ParameterSpec | None:
    # Unless the policy says, older PyTorch reduces in the dtype that it computes in.
    computed = None if hasattr(type(parameter), "unsharded_grad_dtype") else policy.param_dtype
    dtype = policy.reduce_dtype or computed or parameter.sharded_param.dtype
    if dtype not in GRADIENT_DTYPES:
        return None
    axis, rank = parameter.fsdp_placement.dim, on.shards.rank() if on.shards else 0
    whole = parameter._orig_size[axis]
    start = min(rank * parameter.padded_sharded_param_size[axis], whole)
    shape = list(parameter._orig_size)
    shape[axis] = min(parameter.padded_sharded_param_size[axis], whole - start)
    return ParameterSpec(name, tuple(shape), GRADIENT_DTYPES[dtype], None, (axis, start, whole))


def _groups(info: Any) -> tuple[Any, Any]:
    shards = getattr(info, "shard_process_group", None)
    return shards, getattr(info, "replicate_process_group", None)


def _ranks(info: Any) -> list[list[int] | None]:
    return [group and dist.get_process_group_ranks(group) for group in _groups(info)]


def _class_names(model: object) -> set[str]:
    modules = model.modules() if isinstance(model, torch.nn.Module) else [model]
    return {kind.__name__ for module in modules for kind in type(module).__mro__}
