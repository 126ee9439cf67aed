"""Gives all ranks the same values for tensors that were not trained, with no hook and no outer step."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from gradhook._comm._peers import Peers
from gradhook._common._tensors import copy_to_cpu, digest
from gradhook._errors import MismatchError
from gradhook._local_sgd._edits import PARTIAL, Edit, Edits
from gradhook._local_sgd._replica import Tensors, is_buffer


class Settled(NamedTuple):
    is_load: bool
    values: torch.Tensor | None
    """In main memory. None if no rank's are finite."""


class _Source(NamedTuple):
    """Where a tensor's values come from. All ranks have the same."""

    is_load: bool
    ranks: list[int]
    """Those whose values count. There are none if no rank's are finite."""
    do_they_agree: bool
    do_all_agree: bool


def settle(
    peers: Peers, tensors: Tensors, own: Edits, trained: Mapping[str, object]
) -> dict[str, Settled]:
    """What the tensors that any rank has edited are to become. It changes none of them."""
    return {
        name: Settled(
            source.is_load,
            _exact_mean(peers, name, tensors[name], source) if source.ranks else None,
        )
        for name, source in _find_sources(peers, tensors, own, trained).items()
    }


def _find_sources(
    peers: Peers, tensors: Tensors, own: Edits, trained: Mapping[str, object]
) -> dict[str, _Source]:
    """The last ranks to load a tensor are its source, since a mean with other weights is of no use.

    After a partial edit of a tensor that is being `trained`, all ranks keep their progress in it.
    """
    if (latest := max(own.values(), default=PARTIAL)).is_load:
        own = own | {name: latest for name in tensors if is_buffer(name)}
    edits = [{name: Edit(*each[name]) for name in each} for each in peers.gather(lambda: own)]
    names = sorted({name for of_rank in edits for name in of_rank})
    reports = peers.gather(lambda: [_report(name, tensors.get(name)) for name in names])
    sources = {}
    for name, of_ranks in zip(names, zip(*reports, strict=True), strict=True):
        forms, digests, are_usable = zip(*of_ranks, strict=True)
        if len(set(forms)) > 1:
            raise MismatchError(
                f"`{name}` is {min(forms)} on one rank and {max(forms)} on another; give all ranks "
                "the same model"
            )
        if name not in tensors:
            continue
        edit = max(of_rank.get(name, PARTIAL) for of_rank in edits)
        do_all_count = not edit.is_load and name in trained
        ranks = [
            rank
            for rank, of_rank in enumerate(edits)
            if are_usable[rank] and (do_all_count or of_rank.get(name) == edit)
        ]
        agree = len({digests[rank] for rank in ranks}) == 1
        sources[name] = _Source(edit.is_load, ranks, agree, len(set(digests)) == 1)
    return sources


def _exact_mean(peers: Peers, name: str, tensor: torch.Tensor, source: _Source) -> torch.Tensor:
    """In main memory. An element that the source's ranks agree on keeps its bits."""
    own = copy_to_cpu(tensor)
    if source.do_all_agree:
        return own
    first = own.clone()
    peers.broadcast(first, source.ranks[0])
    if source.do_they_agree or not own.is_floating_point():
        return first
    counts = ~is_placeholder(own) & (peers.rank in source.ranks)
    wide = torch.promote_types(own.dtype, torch.float32)
    origin = first.to(wide).where(~is_placeholder(first), 0)
    offset = peers.sum((own.to(wide) - origin).where(counts, 0).float())
    if not is_buffer(name):
        return origin + offset / len(source.ranks)
    holders = peers.sum(counts.float())
    return (origin + offset / holders).where(holders > 0, first.to(wide))


def is_placeholder(tensor: torch.Tensor) -> torch.Tensor:
    """Such as a mask's minus infinity, or the bounds of an observer that has seen no data."""
    return ~(tensor.abs() < torch.finfo(tensor.dtype).max)


def _report(name: str, tensor: torch.Tensor | None) -> tuple[str, str, bool]:
    if tensor is None:
        return "missing", "", False
    values = copy_to_cpu(tensor)
    is_usable = is_buffer(name) or bool(values.isfinite().all())
    return f"{values.dtype} {list(values.shape)}", digest(values), is_usable
