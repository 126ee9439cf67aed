"""Where a rank is: in its group, and in the cluster."""

import contextlib
import datetime
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from gradhook._common import _arguments
from gradhook._common._specs import LocationSpec
from gradhook._errors import UsageError
from gradhook._torch_compat import backend_options, global_ranks, store_of, timeout_of


class RankInfo(NamedTuple):
    rank: int = 0
    world_size: int = 1
    group: int = 0
    """The global rank of the group's first member, which tells a job's groups apart."""


class RankSubset:
    """Some of the job's ranks that have no process group, with all that a link needs of one."""

    def __init__(self, ranks: Sequence[int]) -> None:
        self.ranks = sorted(ranks)

    def rank(self) -> int:
        return self.ranks.index(dist.get_rank())

    def size(self) -> int:
        return len(self.ranks)

    def get_group_store(self) -> Any:
        return dist.PrefixStore(f"{self.size()} from {self.ranks[0]}", store_of(dist.group.WORLD))


class Timeout:
    """The configured one, or else the group's, which a job may change at any time."""

    def __init__(self, group: Any, seconds: float | None = None) -> None:
        timed = dist.group.WORLD if isinstance(group, RankSubset) else group
        self._options = backend_options(timed) if seconds is None else []
        self._otherwise = (
            dist.default_pg_timeout if seconds is None else datetime.timedelta(seconds=seconds)
        )

    def now(self) -> datetime.timedelta:
        return min(map(timeout_of, self._options), default=self._otherwise)


def rank_info(group: Any) -> RankInfo:
    return (
        RankInfo()
        if group is None
        else RankInfo(group.rank(), group.size(), _global_rank(group, 0))
    )


def ranks_of(group: Any) -> list[int]:
    """Global ones. Without a group, this rank is alone."""
    if isinstance(group, RankSubset):
        return group.ranks
    return [dist.get_rank()] if group is None else dist.get_process_group_ranks(group)


def group_of(ranks: Sequence[int], like: Any) -> Any:
    """Called on those ranks. A mesh has usually made their group already."""
    for group, members in global_ranks().items():
        if list(members) == sorted(ranks) and dist.get_backend(group) == dist.get_backend(like):
            return group
    return dist.new_group(ranks, backend=dist.get_backend(like), use_local_synchronization=True)


def locate(group: Any, ranks_per_node: object) -> LocationSpec:
    if ranks_per_node is not None:
        if (count := _arguments.count("ranks_per_node", ranks_per_node)) == 0:
            raise UsageError("ranks_per_node must be at least 1")
        rank = 0 if group is None else _global_rank(group, group.rank())
        return LocationSpec(counted=(count, rank))
    # A process that is alone needs no launcher to say where it is.
    node = os.environ.get("GROUP_RANK", "0" if rank_info(group).world_size == 1 else "")
    return LocationSpec(node=int(node) if node.isdecimal() else None)


def _global_rank(group: Any, rank: int) -> int:
    if isinstance(group, RankSubset):
        return group.ranks[rank]
    # PyTorch has no global ranks for a group that was made by hand.
    with contextlib.suppress(ValueError):
        return dist.get_global_rank(group, rank)
    return rank
