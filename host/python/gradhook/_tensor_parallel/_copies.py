"""Keeps the copies of a layer that tensor parallelism doesn't split equal, under any hook.

Each tensor-parallel rank runs a hook of its own among its replicas. Two of those may give one gradient
different results: they see it beside other parameters, and overflow, skip and fall back apart. So the
copies get the mean of their results. That conserves the gradient, as each hook does.
"""

import fnmatch
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradhook._common import _arguments, _names
from gradhook._common._arguments import Keywords
from gradhook._errors import UsageError
from gradhook._tensor_parallel import _splits
from gradhook._tensor_parallel._splits import Split
from gradhook._torch_compat import (
    dtensor_spec,
    foreach_copy_,
    fsdp_parameters,
    fsdp_units,
    fsdp_weight,
    local,
    spec_before_ddp,
    spec_before_fsdp,
)

# So many of a weight's elements show whether it is a copy.
_SAMPLE = 1024
# Copies may have drifted by rounding. Weights that were drawn apart differ by about their norm.
_LARGEST_DRIFT = 0.25


class _Parameter(NamedTuple):
    """What this rank has of one of the hook's parameters."""

    names: tuple[str, ...]
    weight: torch.Tensor
    splits: list[Split] | None
    """None for a plain tensor."""
    data_parallel: frozenset[int]
    """The ranks that average its gradient."""


class Copies:
    def __init__(
        self,
        model: torch.nn.Module,
        names: Iterable[str],
        declared: Keywords,
        replicas: Collection[int],
        hook_ranks: Collection[int],
    ) -> None:
        """Parameters go by their index in `names`. The `replicas` average their gradients."""
        parameters = list(_describe(model, names, frozenset(replicas)))
        self._holders: dict[frozenset[int], tuple[Split, set[int]]] = {}
        """Each group that the model is split over, and the parameters that it has copies of."""
        self._plain = {index: each for index, each in enumerate(parameters) if each.splits is None}
        beside: dict[frozenset[int], dict[frozenset[int], Split]] = {}
        for index, each in enumerate(parameters):
            for split in each.splits or ():
                beside.setdefault(each.data_parallel, {})[split.ranks] = split
                self._add(split, [index] if split.axis is None else [])
        by_hand = _split_by_hand(declared, hook_ranks)
        for split in by_hand:
            self._add(split, [])
        # As everywhere in PyTorch, a plain tensor among DTensors is taken to be replicated.
        for index in _named(self._plain, declared.copies):
            for split in by_hand or beside.get(parameters[index].data_parallel, {}).values():
                self._add(split, [index])
        if declared.copies and not self._holders:
            raise UsageError(
                "copies is for a tensor-parallel model, and this one has no DTensor that says "
                "which ranks hold them; pass tensor_group= too"
            )
        self.place = [
            split.place for split, _ in self._holders.values() if split.leaves(hook_ranks)
        ]
        """Which of the model's hooks this is. Empty if it has only one."""

    @torch.no_grad()
    def check_weights(self, device: torch.device) -> None:
        """Called on all ranks that hold copies. To average what is not one would be wrong."""
        unlike: list[int] = []
        for split, indices in self._holders.values():
            if not (plain := sorted(indices & self._plain.keys())):
                continue
            own = torch.zeros(len(plain), _SAMPLE, dtype=torch.float32, device=device)
            for row, index in zip(own, plain, strict=True):
                if not (weight := self._plain[index].weight).is_meta:
                    sample = weight.reshape(-1)[:_SAMPLE]
                    row[: len(sample)] = sample.real
            dist.all_gather(rows := [own.clone() for _ in split.ranks], own, group=split.group)
            drift = (torch.stack(rows) - rows[0]).norm(dim=2).amax(0)
            is_unlike = (drift > _LARGEST_DRIFT * rows[0].norm(dim=1)).tolist()
            unlike += [index for index, differs in zip(plain, is_unlike, strict=True) if differs]
        if unlike:
            raise UsageError(
                f"`{self._plain[unlike[0]].names[0]}` is taken for a copy on each tensor-parallel "
                "rank, but their weights differ; give those ranks the same weights first, "
                "or if you have split it by hand, name the real copies in copies=[...]"
            )

    @torch.no_grad()
    def equalize(self, results: Mapping[int, torch.Tensor], device: torch.device) -> None:
        """In place, on contiguous results by parameter. An overflow reaches all ranks too.

        `device` is where the groups' collectives work, which need not be where the results are.
        """
        present = [(index, results[index].view(-1)) for index in sorted(results)]
        first = next((part[:1] for _, part in present if part.numel()), None)
        for split, indices in self._holders.values():
            parts = [part for index, part in present if index in indices]
            flag = overflow_flag(results.values()) if results else torch.zeros(1, device=device)
            mean = torch.cat([*parts, flag]).to(device)
            dist.all_reduce(mean.div_(len(split.ranks)), group=split.group)
            *means, flag = mean.split([*map(len, parts), 1])
            if parts:
                foreach_copy_(parts, means)
            if first is not None:
                first.add_(flag.to(first.device))

    def indices(self) -> list[set[int]]:
        """For each group that the model is split over, the parameters that it has copies of."""
        return [indices for _, indices in self._holders.values()]

    def groups(self) -> list[Any]:
        """Those that the model is split over."""
        return [split.group for split, _ in self._holders.values()]

    def __bool__(self) -> bool:
        return bool(self._holders)

    def _add(self, split: Split, copies: list[int]) -> None:
        self._holders.setdefault(split.ranks, (split, set()))[1].update(copies)


def overflow_flag(results: Iterable[torch.Tensor]) -> torch.Tensor:
    """Zero or NaN, for ranks to add up and add to a result. An overflow is NaN from its start."""
    return torch.cat([each.view(-1)[:1] for each in results]).float().mul(0).sum(0, keepdim=True)


def _describe(
    model: torch.nn.Module, names: Iterable[str], replicas: frozenset[int]
) -> Iterator[_Parameter]:
    spec_of: Callable[[torch.Tensor], Any] = dtensor_spec
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        model, spec_of = model.module, spec_before_ddp
    named = {each.name: each for each in _names.parameters(model)}
    sharded = fsdp_parameters(fsdp_units(model))
    for name, aliases, tensor in map(named.__getitem__, names):
        weight, spec, ranks = tensor, spec_of(tensor), replicas
        if id(tensor) in sharded:
            own, unit = sharded[id(tensor)]
            weight, spec, ranks = fsdp_weight(own), spec_before_fsdp(own), replicas | unit.ranks
        splits = None if spec is None else _splits.of(spec, ranks)
        yield _Parameter((name, *aliases), local(weight), splits, ranks)


def _split_by_hand(declared: Keywords, hook_ranks: Collection[int]) -> list[Split]:
    group: Any = declared.tensor_group
    if group is None:
        return []
    if not isinstance(group, dist.ProcessGroup):
        raise UsageError(
            f"tensor_group must be a process group that this rank is in, not {group!r}"
        )
    if declared.copies is None:
        raise UsageError(
            "tensor_group needs copies=[...], with patterns for the parameters that are not split"
        )
    split = Split(group, None, group.rank(), frozenset(dist.get_process_group_ranks(group)))
    if not split.leaves(hook_ranks):
        raise UsageError(
            "tensor_group has ranks that the model is averaged over; give the ranks that hold the "
            "other parts of this rank's layers"
        )
    return [split] if group.size() > 1 else []


def _named(plain: Mapping[int, _Parameter], patterns: Sequence[str] | None) -> list[int]:
    if patterns is None:
        return list(plain)
    found: set[int] = set()
    for pattern in _arguments.patterns(patterns):
        # As in `exclude`, only * and ? are special.
        literal = pattern.replace("[", "[[]")
        matches = {
            index
            for index, each in plain.items()
            if any(fnmatch.fnmatchcase(name, literal) for name in each.names)
        }
        if not matches:
            raise UsageError(
                f"the pattern `{pattern}` in copies matches no trained parameter that is a plain "
                "tensor; it must match whole names, as state_dict() gives them"
            )
        found |= matches
    return sorted(found)
