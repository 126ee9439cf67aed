"""Measures how far a trial's results are from the exact mean.

It works on copies in main memory, since a GPU has none to spare, and after backward has ended.
"""

import json
import math
from collections.abc import Sequence

import torch

from gradhook import _native
from gradhook._comm._peers import Peers
from gradhook._common._specs import ParameterSpec
from gradhook._common._tensors import copy_to_cpu


class Probe:
    def __init__(self, parameters: Sequence[ParameterSpec]) -> None:
        self._sizes = [math.prod(parameter.shape) for parameter in parameters]
        self._under_way: list[tuple[list[int], torch.Tensor, torch.Tensor]] = []
        self._reduced: list[tuple[list[int], torch.Tensor, torch.Tensor]] = []
        self._meter = _native.ErrorMeter(len(parameters))

    def note_bucket(self, parameters: list[int], gradients: torch.Tensor) -> None:
        """Call it before the bucket is reduced in place."""
        self._under_way.append((parameters, copy_to_cpu(gradients), gradients))

    def note_results(self) -> None:
        buckets, self._under_way = self._under_way, []
        self._reduced += [(indices, own, copy_to_cpu(result)) for indices, own, result in buckets]

    def measure(self, peers: Peers) -> None:
        """Called on all the ranks that gradients are averaged over."""
        while self._reduced:
            indices, own, result = self._reduced.pop(0)
            exact, sizes = peers.average(own.float()), [self._sizes[index] for index in indices]
            for index, mean, part in zip(
                indices, exact.split(sizes), result.float().split(sizes), strict=True
            ):
                self._meter.add(index, part.data_ptr(), mean.data_ptr(), mean.numel())

    def squares(self) -> object:
        """What `_native.Comparison` takes as this rank's errors."""
        return json.loads(self._meter.squares())
