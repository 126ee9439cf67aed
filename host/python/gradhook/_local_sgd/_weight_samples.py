"""Reads a few elements of each weight, cheaply enough for every step and without waiting for a GPU."""

import itertools
import math
from collections.abc import Collection, Mapping

import torch

from gradhook._common._tensors import HostCopy, is_capturing
from gradhook._torch_compat import local

# Of one tensor. The largest vocabularies still have an element of each row in it.
_LARGEST_SAMPLE = 1 << 18


class Sampler:
    """Compares values, since a write through `.data` leaves no other trace."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._parameters = {name: each for name, each in parameters.items() if _can_sample(each)}
        self._shapes = [local(each).shape for each in self._parameters.values()]
        self._views = [_elements(local(each)) for each in self._parameters.values()]
        self._addresses: list[int] = []
        self._by_device: list[list[torch.Tensor]] = []
        self._is_sharded = any(local(each) is not each for each in self._parameters.values())
        self.names = list(self._parameters)
        self.lengths = [view.numel() for view in self._views]

    def follow(self, parameters: Mapping[str, torch.Tensor]) -> None:
        """A load may have put other objects under these names."""
        self._parameters = {
            name: parameters.get(name, old) for name, old in self._parameters.items()
        }

    def take(self) -> torch.Tensor | HostCopy | None:
        """There is none while a weight's memory is freed, or a CUDA graph is being captured."""
        tensors: Collection[torch.Tensor] = self._parameters.values()
        if self._is_sharded:
            tensors = [local(each) for each in tensors]
        if [each.data_ptr() for each in tensors] != self._addresses and not self._point_at(tensors):
            return None
        if len(self._by_device) == 1 and self._views[0].device.type == "cpu":
            return torch.cat(self._views).float()
        if not self._by_device or any(is_capturing(views[0].device) for views in self._by_device):
            return None
        return HostCopy([torch.cat(views) for views in self._by_device])

    def _point_at(self, tensors: Collection[torch.Tensor]) -> bool:
        self._addresses = []
        for at, tensor in enumerate(tensors):
            if tensor.numel() and not tensor.untyped_storage().nbytes():
                return False
            # A round refuses a weight that has been resized.
            if tensor.shape == self._shapes[at]:
                self._views[at] = _elements(tensor)
        runs = itertools.groupby(self._views, lambda view: view.device)
        self._by_device = [list(views) for _, views in runs]
        # The elements of any other tensor are a copy, and must be taken anew.
        if all(each.data_ptr() and _in_memory_order(each).is_contiguous() for each in tensors):
            self._addresses = [each.data_ptr() for each in tensors]
        return True


def _can_sample(parameter: torch.Tensor) -> bool:
    """A frozen weight may be packed, or wrapped by a library that quantizes it."""
    part = local(parameter)
    is_plain = part.is_floating_point() and part.element_size() > 1
    return part.numel() > 0 and (parameter.requires_grad or (is_plain and part.data_ptr() != 0))


def _elements(tensor: torch.Tensor) -> torch.Tensor:
    """At least one from each row and each column."""
    real = torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data
    rows = len(real) if real.dim() else 1
    columns = real.numel() // rows
    stride = max(min(rows, columns), math.ceil(real.numel() / _LARGEST_SAMPLE))
    while math.gcd(stride, columns) > 1:
        stride -= 1
    return _in_memory_order(real).reshape(-1)[::stride]


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
