"""Brings tensors to main memory, and looks at their bytes."""

import ctypes
import hashlib
from collections.abc import Sequence

import torch


class HostCopy:
    """Flat tensors on their way to main memory. Starting it doesn't wait for a GPU."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        cpu, gpus = torch.device("cpu"), [t.device for t in tensors if t.device.type == "cuda"]
        self._parts = [each.to(cpu, non_blocking=each.device in gpus) for each in tensors]
        self._events = [torch.cuda.current_stream(gpu).record_event() for gpu in gpus]

    def has_arrived(self) -> bool:
        return all(event.query() for event in self._events)

    def wait(self) -> torch.Tensor:
        """Returns them end to end."""
        for event in self._events:
            event.synchronize()
        return self._parts[0] if len(self._parts) == 1 else torch.cat(self._parts)


def is_capturing(device: torch.device) -> bool:
    """Nothing can be read while a CUDA graph is being captured."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def copy_to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """A plain, contiguous one."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def bytes_at(address: int, size: int) -> "ctypes.Array[ctypes.c_char]":
    return (ctypes.c_char * size).from_address(address)


def digest(tensor: torch.Tensor) -> str:
    staged = copy_to_cpu(tensor)
    return hashlib.sha256(bytes_at(staged.data_ptr(), staged.nbytes)).hexdigest()[:32]


def is_aligned(tensor: torch.Tensor) -> bool:
    """The host needs that. A tensor that is mapped from a file may start at any byte."""
    return tensor.data_ptr() % tensor.element_size() == 0
