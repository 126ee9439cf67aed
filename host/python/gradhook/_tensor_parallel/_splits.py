"""How tensor and expert parallelism have split a parameter, before data parallelism replicates it."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist


class Split(NamedTuple):
    """One dimension of a DTensor's mesh."""

    group: Any
    axis: int | None
    """None if the group's ranks hold copies."""
    place: int
    ranks: frozenset[int]

    def leaves(self, hook_ranks: Collection[int]) -> bool:
        """Whether all its other ranks belong to other hooks."""
        return len(self.ranks.intersection(hook_ranks)) == 1


def of(spec: Any, data_parallel: Collection[int]) -> list[Split]:
    """`spec` is a DTensor's, or None for a plain tensor."""
    found = []
    for dimension, placement in enumerate(spec.placements if spec is not None else ()):
        group = spec.mesh.get_group(dimension)
        ranks = frozenset(dist.get_process_group_ranks(group))
        if not ranks.issubset(data_parallel):
            axis = getattr(placement, "dim", None)
            found.append(Split(group, axis, spec.mesh.get_local_rank(dimension), ranks))
    return found


def in_words(splits: Sequence[Split]) -> str | None:
    parts = [
        f"part {each.place + 1} of {len(each.ranks)} along axis {each.axis}"
        for each in splits
        if each.axis is not None
    ]
    return " and ".join(parts) or None


def start_along(axis: int, whole: int, splits: Sequence[Split]) -> int:
    start = 0
    for split in splits:
        if split.axis == axis:
            offset, whole = chunk(whole, len(split.ranks), split.place)
            start += offset
    return start


def chunk(size: int, parts: int, index: int) -> tuple[int, int]:
    """The start and length of one part, as `torch.chunk` cuts them."""
    usual = -(-size // parts)
    start = min(index * usual, size)
    return start, min(usual, size - start)
