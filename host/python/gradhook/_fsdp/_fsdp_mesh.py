"""Finds the replicas of a `fully_shard` model, whose units may each have a mesh of their own.

The hook runs among *peers*: the smallest replicate group of any unit. A *replica* has one rank of each
set of peers. A unit with a larger replicate group is first averaged exactly inside the replica.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradhook._comm._groups import RankSubset, group_of, ranks_of
from gradhook._common._specs import LocationSpec
from gradhook._errors import UsageError
from gradhook._torch_compat import FsdpUnit, fsdp_shape

# Float32 weights, gradients and Adam's two moments, our copy of the gradients, and a residual.
_BYTES_PER_PARAMETER = 24
_USUAL_GPU_BYTES = 80 << 30


class Mesh(NamedTuple):
    everyone: Any
    """A process group or `RankSubset`."""
    shards: Any
    """The process group of this rank's replica."""
    replicas: Any
    """That of its peers."""
    replica_ranks: list[int]
    """In the same order in every replica."""

    def location(self) -> LocationSpec:
        ranks = ranks_of(self.everyone)
        lines = self.replica_ranks, ranks_of(self.replicas)
        shards, replicas = ([ranks.index(rank) for rank in line] for line in lines)
        return LocationSpec(mesh=(shards, replicas))

    def shard_holders(self, unit: FsdpUnit) -> Any:
        """The group of this replica's ranks that have the same shard of a unit, if several do."""
        ranks = [rank for rank in ranks_of(unit.replicas) if rank in self.replica_ranks]
        return group_of(ranks, like=unit.replicas) if len(ranks) > 1 else None


def replicated(units: Sequence[FsdpUnit], replicate_group: object) -> list[FsdpUnit]:
    """The others send nothing between replicas."""
    if replicate_group is None:
        found = [unit for unit in units if len(ranks_of(unit.replicas)) > 1]
    elif any(unit.replicas is not None for unit in units):
        raise UsageError("the model's mesh has replicas already; leave replicate_group out")
    elif not isinstance(replicate_group, dist.ProcessGroup):
        raise UsageError(
            f"replicate_group must be a process group that this rank is in, not {replicate_group!r}"
        )
    else:
        peers = ranks_of(replicate_group)
        found = [unit for unit in units if len(unit.ranks.intersection(peers)) == 1]
        for unit in units:
            if unit not in found and not (found and unit.ranks.issuperset(peers)):
                raise UsageError(
                    f"replicate_group has the ranks {peers}, and the model is sharded over "
                    f"{ranks_of(unit.shards)}; give the ranks that have the same shard as this one"
                )
        found = found if len(peers) > 1 else []
    if not found:
        raise UsageError(_without_replicas(units))
    return found


def find(units: Sequence[FsdpUnit], replicate_group: Any) -> Mesh:
    """The `units` are those that have replicas."""
    widest = max(units, key=lambda unit: len(unit.ranks))
    peers = replicate_group or min((unit.replicas for unit in units), key=lambda each: each.size())
    for unit in units:
        _check(unit.ranks <= widest.ranks, unit, widest)
        if replicate_group is None and not set(ranks_of(peers)) <= set(ranks_of(unit.replicas)):
            _check(False, unit, next(each for each in units if each.replicas is peers))

    own, shards = ranks_of(widest.shards), widest.shards
    across = replicate_group or widest.replicas
    is_whole_job = across.size() * len(own) == dist.get_world_size()
    rows: list[Any] = [(peers.rank(), own)] * across.size()
    if across.size() > peers.size() or (replicate_group is not None and not is_whole_job):
        dist.all_gather_object(rows, rows[0], group=across)
    if across.size() > peers.size():
        own = [rank for place, row in rows if place == peers.rank() for rank in row]
        shards = group_of(own, like=across)
    for unit in units:
        _check(set(ranks_of(unit.shards)) <= set(own), unit, widest)
    ranks = widest.ranks.union(*(row for _, row in rows))
    return Mesh(dist.group.WORLD if is_whole_job else RankSubset(list(ranks)), shards, peers, own)


def _check(fits: bool, unit: FsdpUnit, other: FsdpUnit) -> None:
    if not fits:
        one, another = (
            f"{type(each.module).__name__} on the mesh {each.mesh.tolist()}"
            for each in (unit, other)
        )
        raise UsageError(
            f"the units {one} and {another} divide the ranks into different replicas; cut all "
            "units' meshes from one, and give them the same first, replicate dimension"
        )


def _without_replicas(units: Sequence[FsdpUnit]) -> str:
    widest = max(units, key=lambda unit: len(unit.ranks))
    device, ranks = widest.device, len(widest.ranks)
    local = os.environ.get("LOCAL_WORLD_SIZE", "")
    per_node = int(local) if local.isdecimal() else 0
    if not 0 < per_node < ranks or ranks % per_node:
        per_node = ranks // 2 if ranks % 2 == 0 else 1
    memory = _USUAL_GPU_BYTES
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    elements = sum(
        fsdp_shape(each).numel() * ranks // len(unit.ranks)
        for unit in units
        for each in unit.parameters
    )
    shape = max(ranks // per_node, 2), per_node
    return (
        "the model is sharded with no replicas, and a hook compresses what goes between replicas; "
        "shard it on a 2-D (replicate, shard) mesh with a replica on each node, such as "
        f'init_device_mesh("{device.type}", {shape}, mesh_dim_names=("replicate", "shard")). '
        f"A replica holds the whole model, at about {_BYTES_PER_PARAMETER} bytes a parameter with "
        f"Adam and a residual. Before activations, {per_node} x {memory / 2**30:.0f} GiB fit "
        f"{per_node * memory / _BYTES_PER_PARAMETER / 1e9:.3g} billion parameters, and this model "
        f"has {elements / 1e9:.3g} billion. For a larger one, let each replica span several nodes."
    )
