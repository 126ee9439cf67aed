"""GPT-2 and Llama with random weights, in plain PyTorch."""

from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True)
class Config:
    is_llama: bool
    vocabulary: int
    layers: int
    width: int
    hidden_width: int
    heads: int
    key_heads: int
    batch: int
    tokens: int

    def tiny(self) -> "Config":
        sizes = {"vocabulary": 96, "layers": 1, "width": 32, "hidden_width": 64, "tokens": 8}
        return replace(self, heads=4, key_heads=2 if self.is_llama else 4, batch=2, **sizes)


CONFIGS = {
    "gpt2": Config(False, 50257, 12, 768, 3072, heads=12, key_heads=12, batch=8, tokens=1024),
    "llama": Config(True, 32000, 22, 2048, 5632, heads=32, key_heads=4, batch=4, tokens=2048),
}


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Each is batch x tokens x heads x head width."""
    is_grouped = query.shape[2] != key.shape[2]
    mixed = functional.scaled_dot_product_attention(
        *(each.transpose(1, 2) for each in (query, key, value)),
        is_causal=True,
        enable_gqa=is_grouped,
    )
    return mixed.transpose(1, 2).flatten(2)


class Gpt2Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention, self.output = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up = nn.Linear(width, config.hidden_width)
        self.down = nn.Linear(config.hidden_width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.attention(self.first_norm(x)).unflatten(2, (3, self.heads, -1))
        x = x + self.output(attend(*parts.unbind(2)))
        return x + self.down(functional.gelu(self.up(self.second_norm(x)), approximate="tanh"))


class LlamaBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, hidden, self.head = config.width, config.hidden_width, config.width // config.heads
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        key_width = self.head * config.key_heads
        self.key, self.value = (nn.Linear(width, key_width, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width, bias=False)
        frequencies = 10000 ** -(torch.arange(0, self.head, 2) / self.head)
        angles = torch.outer(torch.arange(config.tokens), frequencies).unsqueeze(1)
        # Not buffers, which DDP would broadcast in every step.
        self.cos, self.sin = angles.cos().bfloat16(), angles.sin().bfloat16()

    def rotate(self, x: torch.Tensor) -> torch.Tensor:
        low, high = x.chunk(2, -1)
        return torch.cat([low * self.cos - high * self.sin, high * self.cos + low * self.sin], -1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        normed, layers = self.first_norm(x), (self.query, self.key, self.value)
        query, key, value = (layer(normed).unflatten(2, (-1, self.head)) for layer in layers)
        x = x + self.output(attend(self.rotate(query), self.rotate(key), value))
        normed = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


class LanguageModel(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width = config.width
        block, norm = (LlamaBlock, nn.RMSNorm) if config.is_llama else (Gpt2Block, nn.LayerNorm)
        self.embedding = nn.Embedding(config.vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.positions = (
            None if config.is_llama else nn.Parameter(0.02 * torch.randn(config.tokens, width))
        )
        self.blocks = nn.Sequential(*(block(config) for _ in range(config.layers)))
        self.norm, self.head = norm(width), nn.Linear(width, config.vocabulary, bias=False)
        if not config.is_llama:
            self.head.weight = self.embedding.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of guessing each token but the first."""
        x = self.embedding(tokens[:, :-1])
        if self.positions is not None:
            x = x + self.positions
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
