"""Finds the ranks that hold the same weights, and checks that they can start from equal ones."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from gradhook._comm._groups import Timeout
from gradhook._common._tensors import digest
from gradhook._errors import MismatchError, UsageError
from gradhook._local_sgd import _inner_optimizers
from gradhook._local_sgd._replica import Replica


class Description(NamedTuple):
    """What a rank tells the others at the start."""

    settings: dict[str, object]
    shard: str
    forms: list[str]
    digests: dict[str, str]
    elements: int
    inner_momentum: float
    has_unbounded_steps: bool


def describe(replica: Replica, settings: dict[str, object], optimizer: object) -> Description:
    _inner_optimizers.check(
        optimizer, (each for each in replica.parameters().values() if each.requires_grad)
    )
    tensors, exchanged = replica.all_tensors(), replica.weights()
    forms = [f"`{name}` as {form}" for name, form in replica.forms().items()]
    digests = {name: digest(tensor) for name, tensor in tensors.items()}
    elements = sum(weight.numel() for weight in exchanged.values())
    momentum = _inner_optimizers.largest_momentum(optimizer)
    is_unbounded = _inner_optimizers.has_unbounded_steps(optimizer)
    return Description(settings, replica.shard, forms, digests, elements, momentum, is_unbounded)


def partition(ranks: Sequence[Description], is_group_given: bool) -> list[list[int]]:
    """The ranks that hold each shard. Every rank comes to the same result, or the same error."""
    holders: dict[str, list[int]] = {}
    for rank, own in enumerate(ranks):
        holders.setdefault(own.shard, []).append(rank)
        for key, value in own.settings.items():
            if value != ranks[0].settings[key]:
                raise MismatchError(
                    f"rank 0 has {key}={ranks[0].settings[key]}, and rank {rank} has "
                    f"{key}={value}; give LocalSGD the same settings on all ranks"
                )
    groups = list(holders.values())
    if len(groups) > 1 and is_group_given:
        raise UsageError(
            f"the group's ranks 0 and {groups[1][0]} hold different shards of the model; "
            "give the group of the ranks that hold the same shard, or leave group= out. A mesh "
            "that replicates across them, as HSDP's does, averages at every step; give "
            "fully_shard a mesh of one site's ranks"
        )
    for first, *others in groups:
        if not others and len(ranks) > 1:
            raise UsageError(
                f"no other rank holds the same shard as rank {first}, or its mesh averages at every "
                "step, as HSDP's does; give fully_shard a mesh of one site's ranks, such as mesh['shard']"
            )
        for rank in others:
            forms = itertools.zip_longest(
                ranks[first].forms, ranks[rank].forms, fillvalue="no more"
            )
            if pair := next((pair for pair in forms if pair[0] != pair[1]), None):
                raise MismatchError(
                    f"rank {first}'s model has {pair[0]} where rank {rank}'s has {pair[1]}; "
                    "give all ranks the same model"
                )
    return groups


def own_group(groups: list[list[int]], whole: Any) -> Any:
    """Several groups come only from the default one, whose ranks must all make each of them."""
    if len(groups) == 1:
        return whole
    timeout = Timeout(whole).now()
    return dist.new_subgroups_by_enumeration(groups, timeout)[0]


def unequal_tensors(ranks: Sequence[Description], shard: str) -> list[str]:
    first, *others = (own.digests for own in ranks if own.shard == shard)
    return [name for name in first if any(other[name] != first[name] for other in others)]
