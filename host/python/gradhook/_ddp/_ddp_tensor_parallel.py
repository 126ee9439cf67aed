"""The hook for DDP on a model that is also split over tensor-parallel ranks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradhook._common import _names
from gradhook._common._arguments import Keywords
from gradhook._common._specs import BucketSpec
from gradhook._ddp import DdpSession, _ddp_model
from gradhook._tensor_parallel._copies import Copies
from gradhook._torch_compat import ddp_parameters


def applies_to(ddp: Any, keywords: Keywords) -> bool:
    is_split = any(_ddp_model.splits(ddp, each) for each in ddp_parameters(ddp))
    return is_split or keywords.tensor_group is not None or keywords.copies is not None


class TensorParallelDdpSession(DdpSession):
    def __init__(self, ddp: Any, keywords: Keywords) -> None:
        _ddp_model.put_back_split_parameters(ddp)
        replicas = dist.get_process_group_ranks(ddp.process_group)
        trained = {id(each) for each in ddp_parameters(ddp) if each.requires_grad}
        named = [each for each in _names.parameters(ddp.module) if id(each.tensor) in trained]
        self._copies = Copies(ddp, (each.name for each in named), keywords, replicas, replicas)
        self.tensor_parallel_place = self._copies.place
        # DDP has given all replicas the same weights, so all come to the same verdict.
        self._copies.check_weights(ddp.device)
        super().__init__(ddp, keywords)
        # Sparse and float64 parameters are not the hook's.
        self._as_held = {
            self._indices[id(each.tensor)]: (place, _length(each.tensor))
            for place, each in enumerate(named)
            if id(each.tensor) in self._indices
        }
        self._bucket_parameters: dict[int, list[int]] = {}

    def check_between_steps(self) -> None:
        super().check_between_steps()
        _ddp_model.put_back_split_parameters(self.root_module())

    def weights(self) -> list[torch.Tensor]:
        return list(ddp_parameters(self.root_module()))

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
        self.in_stream_order(lambda: self._copies.equalize(results, self.model.device))


def _length(parameter: torch.Tensor) -> int:
    """In a bucket, which holds reals."""
    return parameter.numel() * (2 if parameter.is_complex() else 1)
