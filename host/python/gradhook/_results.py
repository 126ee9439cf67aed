"""Notices a result that is zeroed with no optimizer step, while the hook's state keeps its share."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradhook._momentum import stamp

# A step that overflowed is rightly skipped, and telling that takes a pass over the gradients. So
# only the first few results are checked, and those that follow one that was thrown away.
_FIRST_CHECKS = 3
_CHECKS_AFTER_A_DROP = 16


class _Steps:
    """What optimizers tell. They keep it, since a finalizer might remove a hook in mid-step."""

    is_under_way = has_ended = False

    def begin(self, *_: object) -> None:
        self.is_under_way = True

    def end(self, *_: object) -> None:
        self.is_under_way, self.has_ended = False, True


class ResultWatch:
    def __init__(self, parameters: Sequence[torch.Tensor], optimizers: Sequence[Any]) -> None:
        """The last of `parameters` stands for all."""
        self._parameters, self._sample = parameters, parameters[-1]
        self._sees_steps = False
        """Some loops update weights in a way that leaves no sign."""
        self._steps = _Steps()
        self._was_dropped = self._has_warned = False
        self._unapplied: tuple[tuple[int, int] | None, int] | None = None
        """The stamp of the last result, and the weight's version then."""
        self._norms: torch.Tensor | None = None
        self._checks_left = _FIRST_CHECKS
        for optimizer in optimizers:
            # Accelerate's and Lightning's wrappers also take calls that make no step.
            while hasattr(optimizer, "optimizer") and optimizer.optimizer is not None:
                optimizer = optimizer.optimizer
            if hasattr(optimizer, "_optimizer_step_post_hooks"):
                self._sees_steps = True
                optimizer.register_step_pre_hook(self._steps.begin)
                optimizer.register_step_post_hook(self._steps.end)

    def forget(self) -> None:
        """The last result is accounted for."""
        self._unapplied = None

    def note_backward(self) -> None:
        """Call it before backward adds to the sample's gradient."""
        result, self._unapplied = self._unapplied, None
        if result is None or self._steps.has_ended:
            return
        gradient, (written, version) = self._sample.grad, result
        if self._sample._version != version:
            self._sees_steps = True
        elif written is not None and stamp(self._sample) != written:
            self._was_dropped = gradient is None or not gradient.any()

    def note_result(self, has_state: Callable[[], bool]) -> None:
        """Call it once DDP has written the gradients."""
        was_dropped, self._was_dropped = self._was_dropped, False
        norms, self._norms = self._norms, None
        if was_dropped and has_state():
            self._checks_left = _CHECKS_AFTER_A_DROP
            if norms is not None and norms.isfinite().all():
                self._warn()
        # A closure's backward passes run inside the step, which uses their results.
        if self._has_warned or self._steps.is_under_way:
            return
        self._steps.has_ended = False
        self._unapplied = (stamp(self._sample), self._sample._version)
        if self._checks_left and self._sees_steps:
            self._checks_left -= 1
            self._norms = self._measure() if has_state() else None

    def _measure(self) -> torch.Tensor | None:
        gradients = [parameter.grad for parameter in self._parameters]
        dense = [each.detach() for each in gradients if each is not None and not each.is_sparse]
        return torch.stack(torch._foreach_norm(dense)) if dense else None

    def _warn(self) -> None:
        self._has_warned = True
        logging.getLogger("gradhook").warning(
            "gradients were averaged, and then zeroed with no optimizer step, but the hook's state "
            "keeps part of them for later steps. If that backward pass only goes through the model, "
            "as a GAN's generator loss goes through its discriminator, keep it out of DDP: run it, "
            "with its forward pass, under model.no_sync() or on model.module. To throw away a bad "
            "batch, call hook.discard_step()."
        )
