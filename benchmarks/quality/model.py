"""A transformer that predicts bytes, and the sizes at which it is trained."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

BYTE_VALUES = 256


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int
    batch: int
    """Sequences for each rank and step."""
    tokens: int
    lr: float
    held_out_batches: int


SIZES = {
    "tiny": Size(layers=1, width=64, heads=2, batch=4, tokens=16, lr=1e-2, held_out_batches=8),
    "small": Size(layers=2, width=128, heads=4, batch=8, tokens=64, lr=4e-3, held_out_batches=256),
    "larger": Size(
        layers=6, width=384, heads=6, batch=16, tokens=256, lr=1.5e-3, held_out_batches=64
    ),
}


class Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, self.heads = size.width, size.heads
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.Linear(width, 3 * width, bias=False)
        self.output = nn.Linear(width, width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.attention(self.first_norm(x)).unflatten(2, (3, self.heads, -1)).unbind(2)
        query, key, value = (part.transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.output(mixed.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.second_norm(x))))


class Transformer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BYTE_VALUES, size.width)
        self.positions = nn.Parameter(torch.empty(size.tokens, size.width))
        self.blocks = nn.Sequential(*(Block(size) for _ in range(size.layers)))
        self.norm = nn.LayerNorm(size.width)
        self.head = nn.Linear(size.width, BYTE_VALUES, bias=False)
        for parameter in self.parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02)

    def forward(self, sequences: torch.Tensor) -> torch.Tensor:
        """The loss of guessing each byte but the first, in nats."""
        x = self.blocks(self.embedding(sequences[:, :-1]) + self.positions)
        logits = self.head(self.norm(x))
        return functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())
