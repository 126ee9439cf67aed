"""A few elements of a result, as the hook gave them and as the trainer applied them."""

import math
from typing import Any

import torch

from gradhook._common._tensors import HostCopy, is_capturing
from gradhook._torch_compat import local, loss_scale

# Enough that the sparsest result has some that aren't 0.
_MOST_ELEMENTS = 1 << 16
# Enough that another tensor doesn't look alike by chance.
_FEWEST_ELEMENTS = 64
# Clipping by value leaves this squared cosine at 0.64 or more, for normal numbers.
_LEAST_LIKENESS = 0.25


def cost(elements: int) -> tuple[bool, int]:
    """Orders tensors by how well they serve as a sample."""
    return (False, elements) if elements >= _FEWEST_ELEMENTS else (True, -elements)


def head(tensor: torch.Tensor) -> torch.Tensor:
    """A copy of the first elements."""
    flat = local(tensor).detach().reshape(-1)
    return (flat[:_MOST_ELEMENTS] if flat.numel() > _MOST_ELEMENTS else flat).clone()


class Sample:
    def __init__(self, result: torch.Tensor, scaler: Any) -> None:
        self._given = head(result)
        self._scale = loss_scale(scaler)
        self._pair: torch.Tensor | None = None
        self._products: HostCopy | None = None

    def is_zero(self) -> bool:
        return not self._given.any()

    def note_applied(self, gradient: torch.Tensor, optimizer: Any = None) -> None:
        """Nothing here waits for a GPU."""
        if self._pair is not None:
            return
        applied = head(gradient)
        if (applied.shape, applied.device) != (self._given.shape, self._given.device):
            return
        if is_capturing(applied.device):
            return
        pair = self._pair = torch.stack([self._given, applied]).double()
        # A fused optimizer unscales by itself. Without one, the scale may have moved on.
        if self._scale is not None and getattr(optimizer, "grad_scale", None) is None:
            if optimizer is None:
                return
            pair[1] *= self._scale.to(pair.device)
        self._products = HostCopy([(pair[:, None] * pair).sum(2).view(-1)])

    def take_factor(self) -> float | None:
        """What the trainer multiplied the result by, if that shows. It is NaN for a sample of zeros.

        At the next step, the GPU has had the sample for a whole forward pass.
        """
        products, self._products = self._products, None
        if products is None:
            return None
        given, both, _, applied = products.wait().tolist()
        if given == 0:
            return math.nan
        is_alike = both > 0 and both**2 > _LEAST_LIKENESS * given * applied
        return min(math.sqrt(applied / given), 1.0) if is_alike else None

    def was_applied_alone(self) -> bool | None:
        """Whether no other result was added to it, as far as signs show. None if that isn't known."""
        if self._pair is None:
            return None
        given, applied = self._pair.nan_to_num().sign()
        return bool(((applied == given) | (applied == 0)).all())
