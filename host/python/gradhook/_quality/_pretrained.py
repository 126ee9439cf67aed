"""A model from the Hugging Face hub, with the interface of `LanguageModel`."""

import functools
import os
from typing import Any

import torch
from torch.nn import functional


class Pretrained(torch.nn.Module):
    def __init__(self, name: str) -> None:
        from transformers import AutoModelForCausalLM, logging

        super().__init__()
        logging.disable_progress_bar()
        no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
        self.gpt2: Any = AutoModelForCausalLM.from_pretrained(name, use_cache=False, **no_dropout)

    @property
    def blocks(self) -> Any:
        return self.gpt2.transformer.h

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        logits = self.gpt2(tokens[:, :-1]).logits
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


@functools.cache
def tokenizer(name: str) -> Any:
    # Its threads would not survive the ranks' fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(name)


def tokenize(name: str, text: bytes) -> torch.Tensor:
    # GPT-2 spends a token on each space, so indentation would be most of the text.
    words = " ".join(text.decode(errors="ignore").split())
    return torch.tensor(tokenizer(name)(words, verbose=False)["input_ids"])
