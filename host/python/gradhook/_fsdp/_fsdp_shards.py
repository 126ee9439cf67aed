"""Describes the part of a `fully_shard` parameter that this rank gives to the hook."""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradhook._comm._groups import ranks_of
from gradhook._common._specs import GRADIENT_DTYPES, ParameterSpec
from gradhook._fsdp._fsdp_mesh import Mesh
from gradhook._tensor_parallel import _splits
from gradhook._tensor_parallel._splits import Split
from gradhook._torch_compat import FsdpUnit, fsdp_shape, fsdp_shard_axis, spec_before_fsdp


class Shard(NamedTuple):
    parameter: Any
    """FSDP2's object."""
    bounds: tuple[slice, ...]
    """Where it lies in the padded shard."""
    shard_holders: Any
    """The replica's ranks that have the same shard, if several do."""
    share: tuple[slice, ...]
    """What this rank compresses for them."""


def describe(
    name: str, parameter: Any, unit: FsdpUnit, dtype: torch.dtype, on: Mesh
) -> tuple[ParameterSpec, Shard]:
    axis, shape = fsdp_shard_axis(parameter), list(fsdp_shape(parameter))
    start, shape[axis] = _own_chunk(shape[axis], unit.shards)
    bounds, shard_holders = tuple(map(slice, shape)), on.shard_holders(unit)
    offset, shape[axis] = _own_chunk(shape[axis], shard_holders)
    share = (*[slice(None)] * axis, slice(offset, offset + shape[axis]))

    whole = spec_before_fsdp(parameter)
    splits = _splits.of(whole, unit.ranks.union(ranks_of(on.replicas)))
    cuts = {axis: (0, fsdp_shape(parameter)[axis])} | _among_experts(
        parameter, whole, splits, unit, on
    )
    cuts[axis] = (cuts[axis][0] + start + offset, cuts[axis][1])
    hook_ranks = ranks_of(on.everyone)
    spec = ParameterSpec(
        name,
        tuple(shape),
        GRADIENT_DTYPES[dtype],
        cuts=tuple((along, first, size) for along, (first, size) in cuts.items()),
        tensor_part=_splits.in_words([split for split in splits if split.leaves(hook_ranks)]),
    )
    return spec, Shard(parameter, bounds, shard_holders, share)


def _own_chunk(size: int, group: Any) -> tuple[int, int]:
    return (0, size) if group is None else _splits.chunk(size, group.size(), group.rank())


def _among_experts(
    parameter: Any, whole: Any, splits: list[Split], unit: FsdpUnit, on: Mesh
) -> dict[int, tuple[int, int]]:
    """By axis, where this rank's experts start among all, and the size of all.

    If a unit's mesh has only some of a replica's ranks, the others have other tensors under the same
    names. A checkpoint must not take those for one.
    """
    places = [place for place, rank in enumerate(on.replica_ranks) if rank in unit.ranks]
    count = len(on.replica_ranks) // len(places)
    if count == 1:
        return {}
    hook_ranks = ranks_of(on.everyone)
    inside = [(each.axis, len(each.ranks)) for each in splits if not each.leaves(hook_ranks)]
    cut = [(axis, parts) for axis, parts in inside if axis is not None]
    if math.prod(parts for _, parts in cut) >= count:
        sizes = {axis: whole.shape[axis] for axis, _ in cut}
        return {axis: (_splits.start_along(axis, n, splits), n) for axis, n in sizes.items()}
    # Nothing says how they belong together, so they count as stacked in the order of their ranks.
    free, index = set(range(len(on.replica_ranks))), 0
    while on.replica_ranks.index(dist.get_rank()) in (
        free := free - {min(free) + place - places[0] for place in places}
    ):
        index += 1
    rows = fsdp_shape(parameter)[0]
    return {0: (index * rows, count * rows)}
