"""What `torch.save` writes, as a tensor of bytes."""

import io
from typing import Any

import torch


def as_bytes(value: object) -> torch.Tensor:
    torch.save(value, file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def from_bytes(saved: torch.Tensor) -> Any:
    torch.frombuffer(data := bytearray(len(saved)), dtype=torch.uint8).copy_(saved)
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
