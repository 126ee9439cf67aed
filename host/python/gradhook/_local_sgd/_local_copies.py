"""Finds the copies in a tensor-parallel model that trains on its own, as under `LocalSGD`."""

from collections.abc import Sequence
from typing import Any

import torch

from gradhook._comm._groups import ranks_of
from gradhook._common import _names
from gradhook._common._optimizers import local
from gradhook._fsdp import _fsdp_model, _fsdp_shards
from gradhook._tensor_parallel import _splits
from gradhook._tensor_parallel._copies import Copies, Declared, Held


def find(model: torch.nn.Module, names: Sequence[str], declared: Declared, replicas: Any) -> Copies:
    """Called on all ranks. The parameters get the indices that they have in `names`."""
    managed = _fsdp_model.by_tensor(
        _fsdp_model.units(model) if _fsdp_model.is_sharded(model) else []
    )
    named, held = {each.name: each for each in _names.parameters(model)}, []
    for name, aliases, tensor in map(named.__getitem__, names):
        spec, shards = getattr(tensor, "_spec", None), frozenset[int]()
        if id(tensor) in managed:
            parameter, unit = managed[id(tensor)]
            spec, shards = _fsdp_shards.spec_before_sharding(parameter), unit.ranks
        splits = None if spec is None else _splits.of(spec, shards)
        held.append(Held((name, *aliases), local(tensor), splits, shards))
    # PyTorch has no global ranks for a group that was made by hand.
    is_split = declared.tensor_group is not None or any(each.splits for each in held)
    return Copies(held, declared, ranks_of(replicas) if is_split else [])
