"""The optimizers of a run, and their schedule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from gradhook._errors import UsageError
from gradhook._optimizer import DGCSGD
from gradhook._quality._models import LanguageModel
from gradhook._quality._pretrained import Pretrained
from gradhook._quality._sizes import Size

TITLES = {"adamw": "AdamW", "muon": "Muon"}
WEIGHT_DECAY = 0.1
MUON_RATE_OVER_ADAMW = 2
SGD_RATE, SGD_WEIGHT_DECAY = 0.1, 1e-4
WARM_UP_SHARE = 0.1
LAST_RATE_SHARE = 0.05


def check_available(name: str) -> None:
    if name == "muon" and not hasattr(torch.optim, "Muon"):
        raise UsageError(
            f"Muon needs PyTorch 2.9 or later, and this is {torch.__version__}; "
            "upgrade it, or use AdamW"
        )


def named(name: str, network: LanguageModel | Pretrained, lr: float) -> list[Optimizer]:
    """AdamW comes last. Muon takes the blocks' matrices from it."""
    optimizers: list[Optimizer] = []
    others = list(network.parameters())
    if name == "muon":
        matrices = [each for each in network.blocks.parameters() if each.ndim == 2]
        others = [each for each in others if not any(each is matrix for matrix in matrices)]
        rate = MUON_RATE_OVER_ADAMW * lr
        muon = torch.optim.Muon(matrices, rate, WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
        optimizers.append(muon)
    adamw = torch.optim.AdamW(others, lr, (0.9, 0.95), weight_decay=WEIGHT_DECAY, fused=True)
    return [*optimizers, adamw]


def without_momentum(
    network: torch.nn.Module, size: Size, rate: float | None, rescales: bool
) -> list[Optimizer]:
    """For a hook that applies momentum itself."""
    if rescales:
        # `demo` gives signs, which are as large as Adam's updates.
        return [torch.optim.SGD(network.parameters(), rate or size.lr, weight_decay=WEIGHT_DECAY)]
    return [DGCSGD(network.parameters(), rate or SGD_RATE, 0.9, weight_decay=SGD_WEIGHT_DECAY)]


class Float32ForBfloat16(TorchFunctionMode):
    """Muon orthogonalizes in bf16, which on a CPU without it takes ten times the rest of a step."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.bfloat16:
            return args[0].to(torch.float32, copy=True)
        if function is torch.Tensor.to and kwargs.get("dtype") is torch.bfloat16:
            kwargs = kwargs | {"dtype": torch.float32}
        return function(*args, **kwargs)


def step(optimizer: Optimizer, device: torch.device) -> None:
    if device.type == "cpu" and type(optimizer).__name__ == "Muon":
        with Float32ForBfloat16():
            optimizer.step()
    else:
        optimizer.step()


def rate_share(step: int, steps: int) -> float:
    """A linear warm-up, and then a cosine."""
    warm_up = WARM_UP_SHARE * steps
    if step < warm_up:
        return min(1.0, (step + 1) / warm_up)
    cosine = (1 + math.cos(math.pi * (step - warm_up) / (steps - warm_up))) / 2
    return LAST_RATE_SHARE + (1 - LAST_RATE_SHARE) * cosine
