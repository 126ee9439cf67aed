"""Real gradients: backward passes of freshly initialised models, on data from the repository."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
import torchvision
import transformers

from . import REPOSITORY, Shapes

# A benchmark's steps cycle through the gradients of this many batches.
BATCHES = 3


@dataclass
class Gradients:
    title: str
    shapes: Shapes
    batches: list[torch.Tensor]
    seconds: list[float] = field(default_factory=list)
    """What each batch's forward and backward passes took."""


def digits(side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The digits that `gradhook run` trains on, as colour images of this size, and their labels."""
    rows = torch.from_numpy(np.loadtxt(REPOSITORY / "host/data/digits.csv.gz", delimiter=","))
    images = rows[:, :64].float().view(-1, 1, 8, 8) / 16
    images = torch.nn.functional.interpolate(images, size=side, mode="bilinear")
    return images.expand(-1, 3, -1, -1), rows[:, 64].long()


def backward(title: str, model: torch.nn.Module, loss: Callable[[int], torch.Tensor]) -> Gradients:
    parameters = dict(model.named_parameters())
    batches, seconds = [], []
    for batch in range(BATCHES):
        started = time.perf_counter()
        gradients = torch.autograd.grad(loss(batch), list(parameters.values()))
        seconds.append(time.perf_counter() - started)
        batches.append(torch.cat([gradient.flatten() for gradient in gradients]))
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
    return Gradients(title, shapes, batches, seconds)


def resnet50() -> Gradients:
    model = torchvision.models.resnet50()
    images, labels = (data.split(8) for data in digits(96))
    cross_entropy = torch.nn.functional.cross_entropy
    return backward("ResNet-50", model, lambda at: cross_entropy(model(images[at]), labels[at]))


def gpt2() -> Gradients:
    transformers.logging.set_verbosity_error()
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    tokens = torch.tensor(list(b" ".join((REPOSITORY / "LICENSE").read_bytes().split())))
    texts = tokens[None].split(128, dim=1)
    return backward("GPT-2", model, lambda at: model(texts[at], labels=texts[at]).loss)


@functools.cache
def of(model: str) -> Gradients:
    torch.manual_seed(0)
    return {"resnet50": resnet50, "gpt2": gpt2}[model]()
