"""Muon multiplies whole matrices, and DTensor spreads such products over every dimension of a mesh."""

from collections.abc import Sequence
from typing import Any

_WARNING = (
    "Muon's step sends whole matrices between replicas, many times what the hook sends, and "
    'stats() doesn\'t count them. To keep them inside each replica, shard the model on mesh["shard"] '
    'alone, and pass replicate_group=mesh.get_group("replicate") to register'
)


def warning(optimizers: Sequence[Any]) -> str | None:
    """For a model whose DTensors have a replicate dimension."""
    # Accelerate, Lightning and Fabric wrap the user's optimizer.
    kinds = [type(getattr(each, "optimizer", each)) for each in optimizers]
    is_muon = any("muon" in base.__name__.lower() for kind in kinds for base in kind.__mro__)
    return _WARNING if is_muon else None
