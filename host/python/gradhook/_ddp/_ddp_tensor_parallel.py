"""The hook for DDP on a model that is also split over tensor-parallel ranks."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradhook import _native
from gradhook._checkpoint._group_folders import GroupFolders
from gradhook._common import _names
from gradhook._common._arguments import Path
from gradhook._common._specs import BucketSpec
from gradhook._compare import _preserve
from gradhook._core._session import Keywords
from gradhook._ddp import DdpHook, _ddp_model
from gradhook._tensor_parallel._copies import Copies, Declared, Held


def applies_to(ddp: Any, declared: Declared) -> bool:
    is_split = any(_ddp_model.splits(ddp, each) for each in ddp._module_parameters)
    return is_split or declared != Declared()


class TensorParallelDdpHook(GroupFolders, DdpHook):
    def __init__(
        self, ddp: Any, hook: Path | _native.Policy, keywords: Keywords, declared: Declared
    ) -> None:
        _ddp_model.put_back_split_parameters(ddp)
        replicas = frozenset(dist.get_process_group_ranks(ddp.process_group))
        trained = {id(each) for each in ddp._module_parameters if each.requires_grad}
        named = [each for each in _names.parameters(ddp.module) if id(each.tensor) in trained]
        held = [
            Held((name, *aliases), tensor, _ddp_model.splits(ddp, tensor), replicas)
            for name, aliases, tensor in named
        ]
        self._copies, self._declared = Copies(held, declared, replicas), declared
        # DDP has given all replicas the same weights, so all come to the same verdict.
        self._copies.check_weights(ddp.device)
        super().__init__(ddp, hook, keywords)
        # Sparse and float64 parameters are not the hook's.
        self._as_held = {
            self._indices[id(each.tensor)]: (place, _length(each.tensor))
            for place, each in enumerate(named)
            if id(each.tensor) in self._indices
        }
        self._bucket_parameters: dict[int, list[int]] = {}

    def _check_between_steps(self) -> None:
        super()._check_between_steps()
        _ddp_model.put_back_split_parameters(self._root())

    def _weights(self) -> list[torch.Tensor]:
        ddp: Any = self._root()
        return list(ddp._module_parameters)

    @contextlib.contextmanager
    def _replaced_by(self, policy: _native.Policy, keywords: Keywords) -> Iterator[DdpHook]:
        ddp = self._root()
        with _preserve.aliased_parameters(ddp), _ddp_model.new_reducer(ddp):
            yield TensorParallelDdpHook(ddp, policy, keywords, self._declared)

    def _hand_over(self, gradients: torch.Tensor, spec: BucketSpec | Exception) -> None:
        if not isinstance(spec, Exception):
            self._bucket_parameters[id(gradients)] = spec.parameters
        super()._hand_over(gradients, spec)

    def _wait_for_step(self, ticket: int | None, lent: Sequence[torch.Tensor]) -> None:
        parameters, self._bucket_parameters = self._bucket_parameters, {}
        super()._wait_for_step(ticket, lent)
        results: dict[int, torch.Tensor] = {}
        for bucket in lent:
            held = [self._as_held[index] for index in parameters[id(bucket)]]
            parts = bucket.split([length for _, length in held])
            results.update(zip((place for place, _ in held), parts, strict=True))
        self._in_order(lambda: self._copies.equalize(results, self._model.device))


def _length(parameter: torch.Tensor) -> int:
    """In a bucket, which holds reals."""
    return parameter.numel() * (2 if parameter.is_complex() else 1)
