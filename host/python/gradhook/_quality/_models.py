"""Transformers that predict the next token, in plain PyTorch."""

from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn import functional


@dataclass(frozen=True, kw_only=True)
class Config:
    family: str
    """One of "gpt2", "llama" and "plain". The last is GPT-2 with no biases or tied head."""
    vocabulary: int
    layers: int
    width: int
    heads: int
    batch: int
    """Sequences for each rank and step."""
    tokens: int
    expansion: float = 4
    """How many times wider the hidden layer of a block's MLP is."""
    queries_per_key: int = 1

    def tiny(self) -> "Config":
        shrunk = replace(self, vocabulary=96, layers=1, width=32, heads=4, batch=2, tokens=8)
        return replace(shrunk, expansion=2, queries_per_key=min(2, self.queries_per_key))


def attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Each is batch x tokens x heads x head width."""
    is_grouped = query.shape[2] != key.shape[2]
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    mixed = functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=is_grouped
    )
    return mixed.transpose(1, 2).flatten(2)


class Gpt2Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.heads, is_gpt2 = config.width, config.heads, config.family == "gpt2"
        hidden = int(config.expansion * width)
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attention = nn.Linear(width, 3 * width, bias=is_gpt2)
        self.output = nn.Linear(width, width, bias=is_gpt2)
        self.up = nn.Linear(width, hidden, bias=is_gpt2)
        self.gelu = nn.GELU("tanh" if is_gpt2 else "none")
        self.down = nn.Linear(hidden, width, bias=is_gpt2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        parts = self.attention(self.first_norm(x)).unflatten(2, (3, self.heads, -1))
        x = x + self.output(attend(*parts.unbind(2)))
        output: torch.Tensor = x + self.down(self.gelu(self.up(self.second_norm(x))))
        return output


class LlamaBlock(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.head = config.width, config.width // config.heads
        hidden = int(config.expansion * width)
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.query, self.output = (nn.Linear(width, width, bias=False) for _ in range(2))
        key_width = width // config.queries_per_key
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
        output: torch.Tensor = x + self.down(functional.silu(self.gate(normed)) * self.up(normed))
        return output


class LanguageModel(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, is_llama = config.width, config.family == "llama"
        block, norm = (LlamaBlock, nn.RMSNorm) if is_llama else (Gpt2Block, nn.LayerNorm)
        self.embedding = nn.Embedding(config.vocabulary, width)
        self.positions = None if is_llama else nn.Parameter(torch.empty(config.tokens, width))
        self.blocks = nn.Sequential(*(block(config) for _ in range(config.layers)))
        self.norm, self.head = norm(width), nn.Linear(width, config.vocabulary, bias=False)
        if config.family == "gpt2":
            self.head.weight = self.embedding.weight
        tables = [self.embedding.weight, *self.parameters(recurse=False)]
        for weight in self.parameters() if config.family == "plain" else tables:
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of guessing each token but the first, in nats."""
        x = self.embedding(tokens[:, :-1])
        if self.positions is not None:
            x = x + self.positions
        logits = self.head(self.norm(self.blocks(x)))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
