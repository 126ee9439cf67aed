"""Sees how far a `Reducer`'s result was clipped, in the gradients that an optimizer gets."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from gradhook import _native
from gradhook._common._optimizers import after_closure, innermost, parameters_of
from gradhook._common._specs import ParameterSpec
from gradhook._trainer import _gradient_sample
from gradhook._trainer._watch import Watch


class FlatWatch(Watch):
    def __init__(
        self, engine: _native.Engine, parameters: Sequence[ParameterSpec], optimizers: Sequence[Any]
    ) -> None:
        """Without `optimizers`, any may be the one."""
        super().__init__(engine)
        sizes = [math.prod(parameter.shape) for parameter in parameters]
        # It is the first of its shape, and so is the optimizer's parameter that it is for.
        at = min(range(len(sizes)), key=lambda at: _gradient_sample.cost(sizes[at]), default=0)
        self._shape = parameters[at].shape if parameters else None
        self._span = slice(sum(sizes[:at]), sum(sizes[: at + 1]))
        self._given = [innermost(each) for each in optimizers]
        self._expects_steps = bool(optimizers)
        self._sample: _gradient_sample.Sample | None = None
        after_closure.listen(self._note_step)

    def note_result(self, flat: torch.Tensor, scaler: Any) -> None:
        if self._expects_steps:
            self._sample = _gradient_sample.Sample(flat.view(-1)[self._span], scaler)

    def _note_step(self, optimizer: Any) -> None:
        self._expects_steps = True
        if self._sample is None or (self._given and optimizer not in self._given):
            return
        held = parameters_of(optimizer)
        gradient = next((each.grad for each in held if each.shape == self._shape), None)
        if gradient is not None and not gradient.is_sparse and not gradient.is_complex():
            self._sample.note_applied(gradient, optimizer)

    def settle(self) -> None:
        factor = self._sample.take_factor() if self._sample else None
        if factor is not None and not math.isnan(factor):
            self._engine.note_clipping(factor)

    def forget(self) -> None:
        self._sample = None
