"""Finds out what becomes of the results for one optimizer's parameters. One stands for all."""

import enum
import functools
import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradhook import _native
from gradhook._common._optimizers import live_optimizers, parameters_of
from gradhook._errors import UsageError
from gradhook._torch_compat import backward_id, is_in_backward, local, version_of
from gradhook._trainer import _gradient_sample, _scalers


class Outcome(enum.Enum):
    APPLIED = enum.auto()
    SKIPPED = enum.auto()
    """A scaler has looked at it, and the optimizer has not stepped."""
    DROPPED = enum.auto()
    """It was zeroed, and the weights have not changed."""


@dataclass
class Accumulation:
    """The steps whose results have gone into the gradients since those were last used or zeroed."""

    passes_through: bool
    """In the first, the model's inputs needed gradients."""
    savepoint: _native.Savepoint | None


class _Result:
    def __init__(self, weight: torch.Tensor, scaler: Any, is_sampled: bool) -> None:
        assert weight.grad is not None
        self.weight, self.gradient = weight, weight.grad
        self.versions = version_of(weight), version_of(weight.grad)
        self.sample = _gradient_sample.Sample(weight.grad, scaler) if is_sampled else None
        self.weights_then = _gradient_sample.head(weight) if is_sampled else None
        self.time = _scalers.now()

    def has_moved(self) -> bool:
        """Writes to `.data`, and some fused kernels, leave the weight's version as it is."""
        then = self.weights_then
        return then is not None and not torch.equal(then, _gradient_sample.head(self.weight))

    def is_zeroed(self) -> bool:
        if (gradient := self.weight.grad) is None:
            return True
        own = local(gradient)
        if version_of(gradient) == self.versions[1] or own.any():
            return False
        # Views of a bucket share a version, so a result of zeros shows nothing. But a shard of
        # zeros must come to the same verdict as the other shards.
        return own is not gradient or self.sample is None or not self.sample.is_zero()


class GradientTracker:
    def __init__(self, weights: Sequence[torch.Tensor], has_optimizer: bool) -> None:
        self.weights = weights
        self.accumulation: Accumulation | None = None
        self.outcome: Outcome | None = None
        self.is_trained = False
        self.is_fed_back = False
        """Backward has added to a result with the hook's momentum, which has then gone in again."""
        self._ids = {id(weight) for weight in weights}
        self._has_optimizer: bool | None = has_optimizer or None
        usable = [each for each in weights if local(each).numel() and not each.is_complex()]
        self._candidates = sorted(usable, key=lambda each: _gradient_sample.cost(each.numel()))
        self._result: _Result | None = None
        self._applied: _gradient_sample.Sample | None = None
        self._momentum: weakref.ref[torch.Tensor] | None = None
        """The gradient that such a result is in, until a backward pass finds it zeroed."""
        self._has_seen_step = False
        """Since the last write that left the weight as it was."""
        self._looked_in = -1
        self._hook: tuple[torch.Tensor, Any] | None = None

    def holds(self, optimizer: Any) -> bool:
        return not self._ids.isdisjoint(map(id, parameters_of(optimizer)))

    def note_result(self, scaler: Any, is_sampled: bool, has_momentum: bool) -> None:
        weight = next(filter(_has_dense_gradient, self._candidates), None)
        self._result = None if weight is None else _Result(weight, scaler, is_sampled)
        self.outcome, self.is_fed_back = None, has_momentum and self._momentum is not None
        self._momentum = (
            weakref.ref(self._result.gradient) if has_momentum and self._result else None
        )
        if weight is None:
            self.accumulation = None
        elif self._hook is None or self._hook[0] is not weight:
            if self._hook is not None:
                self._hook[1]()
            handle = weight.register_hook(functools.partial(_look, weakref.ref(self)))
            self._hook = weight, weakref.finalize(self, handle.remove)

    def note_step(self, optimizer: Any) -> None:
        if result := self._result:
            if self.is_fed_back and id(result.weight) not in (
                held := set(map(id, parameters_of(optimizer)))
            ):
                # A gradient that no optimizer uses need not be zeroed.
                self._candidates.sort(key=lambda each: id(each) not in held)
                self.is_fed_back, self._momentum = False, None
            self.refuse_feedback()
            if result.sample is not None and result.weight.grad is not None:
                result.sample.note_applied(result.weight.grad, optimizer)
            self._has_optimizer = self._has_seen_step = True
            self._end(Outcome.APPLIED)

    def look(self) -> None:
        """In a backward pass, the first call must come before it adds to the gradient."""
        if is_in_backward() and self._looked_in == backward_id():
            return
        self._looked_in = backward_id()
        if (result := self._result) and self._was_written(result):
            self._end_by_hand(result)
        elif result and result.is_zeroed():
            self._end_unused(result)
        elif result and self.accumulation and self.accumulation.savepoint and result.has_moved():
            self._end_by_hand(result)
        if self._momentum is not None and self._hook is not None:
            gradient = self._hook[0].grad
            if gradient is None or gradient is not self._momentum() or not gradient.any():
                self._momentum = None

    def refuse_feedback(self) -> None:
        if self.is_fed_back:
            raise UsageError(
                "backward has added to gradients that already held the hook's momentum, which would "
                "make training diverge; call zero_grad before it, and accumulate under no_sync()"
            )

    def take_factor(self) -> float | None:
        """By which the last result was clipped."""
        factor = self._applied.take_factor() if self._applied else None
        if factor is not None and math.isnan(factor):
            self._candidates.append(self._candidates.pop(0))
            return None
        return factor

    def throws_away(self, accumulation: Accumulation) -> bool:
        """Whether a result that is zeroed is gone. Some loops keep copies, and add those up."""
        is_alone = self._applied.was_applied_alone() if self._applied else None
        if is_alone is not None and (self._has_optimizer or not is_alone):
            return is_alone
        if self.is_trained:
            return accumulation.passes_through or bool(self._has_optimizer)
        if self._has_optimizer is None and accumulation.savepoint is not None:
            # Only the first results of a loop that didn't name its optimizer cost this search.
            self._has_optimizer = any(map(self.holds, live_optimizers()))
        return bool(self._has_optimizer)

    def forget(self) -> None:
        self.accumulation = self.outcome = self._result = self._momentum = None
        self.is_fed_back = False

    def _was_written(self, result: _Result) -> bool:
        """Weights that one rank has swapped out and back in must not change its verdict.

        Once is enough for that. A compiled step, too, may leave a weight or a shard as it was.
        """
        weight = result.weight
        if version_of(weight) == result.versions[0]:
            return False
        is_copied = self.accumulation is not None and self.accumulation.savepoint is not None
        is_whole = local(weight) is weight
        if not (self._has_seen_step and is_copied and is_whole) or result.has_moved():
            return True
        self._has_seen_step, result.versions = False, (version_of(weight), result.versions[1])
        return False

    def _end(self, outcome: Outcome) -> None:
        result, self._result, self.outcome = self._result, None, outcome
        if result and outcome is Outcome.APPLIED:
            self.is_trained, self._applied = True, result.sample or self._applied

    def _end_by_hand(self, result: _Result) -> None:
        if result.sample is not None:
            result.sample.note_applied(result.gradient)
        self._end(Outcome.APPLIED)

    def _end_unused(self, result: _Result) -> None:
        if result.has_moved():
            self._end_by_hand(result)
        elif any(map(self.holds, _scalers.offered_since(result.time))):
            self._end(Outcome.SKIPPED)
        else:
            self._end(Outcome.DROPPED)


def _look(tracker: "weakref.ref[GradientTracker]", _: object) -> None:
    if (live := tracker()) is not None:
        live.look()


def _has_dense_gradient(weight: torch.Tensor) -> bool:
    """What a frozen weight still has is no result."""
    return weight.requires_grad and weight.grad is not None and not weight.grad.is_sparse
