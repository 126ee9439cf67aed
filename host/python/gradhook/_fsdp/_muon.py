"""Keeps Muon's traffic inside each replica.

Muon multiplies whole matrices, and DTensor spreads such products over every dimension of a mesh. Between
replicas that sends many times what a hook does. So Muon gets the same memory on a mesh without them.
"""

import functools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradhook._comm._groups import ranks_of
from gradhook._common._optimizers import after_closure, is_muon, parameters_of
from gradhook._errors import log
from gradhook._torch_compat import wrap_init_group

_WARNING = (
    "%s may send whole matrices between replicas, as Muon does on such a mesh. That is many times "
    "what the hook sends, and stats() doesn't count it. Use torch.optim.Muon, or shard the model on "
    'mesh["shard"] alone and pass replicate_group=mesh.get_group("replicate") to register'
)


class MuonWatch:
    """It meets each optimizer at its first step."""

    def __init__(self, weights: Sequence[torch.Tensor], peers: Any) -> None:
        self._weights, self._peers = {id(each) for each in weights}, set(ranks_of(peers))
        self._met: weakref.WeakSet[Any] = weakref.WeakSet()
        after_closure.listen(self._note_step)

    def _note_step(self, optimizer: Any) -> None:
        if optimizer in self._met:
            return
        self._met.add(optimizer)
        if not is_muon(optimizer):
            return
        held: Iterable[Any] = parameters_of(optimizer)
        meshes = {each.device_mesh for each in held if id(each) in self._weights}
        kept = {mesh: _inside_replica(mesh, self._peers) for mesh in meshes}
        # A subclass may use what `_init_group` gives it in other ways.
        if kept and type(optimizer) is getattr(torch.optim, "Muon", None):
            wrap_init_group(optimizer, functools.partial(_init_group, kept))
        elif kept:
            log.warning(_WARNING, type(optimizer).__name__)


def _inside_replica(mesh: Any, peers: set[int]) -> tuple[Any, list[int]]:
    """The mesh of the other dimensions, if there are any, and those."""
    groups = [set(dist.get_process_group_ranks(each)) for each in mesh.get_all_groups()]
    dimensions = [index for index, ranks in enumerate(groups) if not peers <= ranks]
    names = tuple(mesh.mesh_dim_names[index] for index in dimensions)
    return mesh[names] if names else None, dimensions


def _init_group(
    kept: Mapping[Any, tuple[Any, list[int]]], original: Any, group: Any, *lists: list[Any]
) -> Any:
    outcome = original(group, *lists)
    # Autograd would not learn of writes through other tensors.
    torch.autograd.graph.increment_version(lists[0])
    for tensors in lists:
        for place, tensor in enumerate(tensors):
            if getattr(tensor, "device_mesh", None) in kept:
                tensors[place] = _on_mesh(tensor, *kept[tensor.device_mesh])
    return outcome


def _on_mesh(tensor: Any, mesh: Any, dimensions: list[int]) -> Any:
    if mesh is None:
        return tensor.to_local()
    placements = [tensor.placements[index] for index in dimensions]
    form: dict[str, Any] = {"shape": tensor.shape, "stride": tensor.stride()}
    return type(tensor).from_local(tensor.to_local(), mesh, placements, run_check=False, **form)
