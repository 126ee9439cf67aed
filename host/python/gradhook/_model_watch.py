"""Takes back a model's steps whose results the trainer zeroes, and tells the host of clipping.

Undoing a step exactly needs a copy of the state from before it, which is too slow for every step. So
one is made only for a kind of backward pass that is new, or that has been thrown away of late.

A pickle of a registered model names `_InputCheck` in this module, so neither can move.
"""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradhook import _native
from gradhook._common._optimizers import after_closure, innermost, parameters_of
from gradhook._errors import UsageError
from gradhook._trainer import _scalers
from gradhook._trainer._momentum import MomentumGuard
from gradhook._trainer._tracker import Accumulation, GradientTracker, Outcome
from gradhook._trainer._watch import Watch

# How many passes get a copy, by whether they go on through the model's inputs, as a GAN's do.
_FIRST_COPIES = {False: 2, True: 8}
_COPIES_AFTER_A_DROP = {False: 16, True: 128}
# For any other pass, a copy of a larger model's state could take memory that the job needs.
_MOST_ELEMENTS_TO_COPY = 1 << 26


class ModelWatch(Watch):
    def __init__(
        self,
        engine: _native.Engine,
        model: torch.nn.Module,
        weights: Sequence[torch.Tensor],
        momentum: MomentumGuard,
    ) -> None:
        """The trainer calls `model` to run a forward pass."""
        super().__init__(engine)
        trained = [weight for weight in weights if weight.requires_grad]
        # Each optimizer may apply a pass that another throws away.
        shares = [_held(innermost(each), trained) for each in momentum.optimizers()]
        self._trackers = [GradientTracker(share, has_optimizer=True) for share in shares if share]
        self._trackers = self._trackers or [GradientTracker(trained, has_optimizer=False)]
        self._momentum = momentum
        self._is_small = sum(weight.numel() for weight in trained) <= _MOST_ELEMENTS_TO_COPY
        self._copies_left = dict(_FIRST_COPIES)
        self._was_dropped = {False: False, True: False}
        """Whether the trainer has thrown away a pass of each kind, while they have had copies."""
        self.passes_through = False
        self._unscaled_at: int | None = None
        """When the state last took gradients for which no scaler was found."""
        after_closure.listen(self._note_step)
        handle = model.register_forward_pre_hook(_InputCheck(self), with_kwargs=True)
        weakref.finalize(self, handle.remove)

    def begin_step(self) -> None:
        self._refuse_hidden_scale()
        self.settle()
        kind, self.passes_through = self.passes_through, False
        if not (idle := [tracker for tracker in self._trackers if tracker.accumulation is None]):
            return
        is_copied = self._copies_left[kind] > 0 and (kind or self._is_small) and self.may_roll_back
        self._copies_left[kind] -= is_copied
        self._was_dropped[kind] &= is_copied
        accumulation = Accumulation(kind, self._engine.savepoint() if is_copied else None)
        for tracker in idle:
            tracker.accumulation = accumulation

    def note_gradients(self, scaler: Any, has_momentum: bool) -> None:
        has_state = self._engine.has_state()
        self._unscaled_at = _scalers.now() if has_state and scaler is None else None
        for tracker in self._trackers:
            is_copied = (
                tracker.accumulation is not None and tracker.accumulation.savepoint is not None
            )
            tracker.note_result(scaler, has_state or is_copied, has_momentum)

    def _note_step(self, optimizer: Any) -> None:
        for tracker in self._trackers:
            if tracker.holds(optimizer):
                self._momentum.check(optimizer)
                tracker.note_step(optimizer)

    def settle(self) -> None:
        factors, dropped = [], []
        for tracker in self._trackers:
            tracker.look()
            if tracker.outcome is Outcome.APPLIED:
                tracker.refuse_feedback()
                factors.append(tracker.take_factor())
            elif (
                tracker.outcome is Outcome.DROPPED
                and tracker.accumulation
                and tracker.throws_away(tracker.accumulation)
            ):
                dropped.append(tracker)
            elif tracker.outcome is Outcome.SKIPPED:
                factors.append(0.0)
        if dropped and not self._undo(dropped) and any(t.is_trained for t in dropped):
            factors.append(0.0)
        if known := [factor for factor in factors if factor is not None]:
            self._engine.note_clipping(min(known))
        for tracker in self._trackers:
            if tracker.outcome is not None:
                tracker.accumulation = tracker.outcome = None

    @contextlib.contextmanager
    def as_applied(self) -> Iterator[None]:
        self.settle()
        # The result may yet be applied, and other ranks may not be making this call.
        present = self._engine.savepoint() if (likely_dropped := self._likely_dropped()) else None
        try:
            self._roll_back(likely_dropped)
            yield
        finally:
            if present is not None:
                self._engine.roll_back(present, None)

    def conclude(self) -> None:
        self.settle()
        self._roll_back(self._likely_dropped())
        self.forget()

    def take_back(self) -> bool:
        is_undone = self._undo([tracker for tracker in self._trackers if tracker.accumulation])
        self.forget()
        return is_undone

    def forget(self) -> None:
        for tracker in self._trackers:
            tracker.forget()

    def _refuse_hidden_scale(self) -> None:
        offered = [] if self._unscaled_at is None else _scalers.offered_since(self._unscaled_at)
        if any(tracker.holds(optimizer) for optimizer in offered for tracker in self._trackers):
            raise UsageError(
                "a GradScaler unscales this model's gradients, but backward did not start from its "
                "scale(loss), so the hook's state would be wrong once the scale changes; pass "
                "scaler= to register"
            )

    def _undo(self, dropped: list[GradientTracker]) -> bool:
        for tracker in dropped:
            # A loop that never steps its optimizer, such as a benchmark's, is left alone.
            if tracker.accumulation and (tracker.is_trained or tracker.accumulation.passes_through):
                kind = tracker.accumulation.passes_through
                self._copies_left[kind], self._was_dropped[kind] = _COPIES_AFTER_A_DROP[kind], True
        return self._roll_back(dropped)

    def _roll_back(self, trackers: list[GradientTracker]) -> bool:
        savepoints = [
            (tracker, tracker.accumulation.savepoint)
            for tracker in trackers
            if tracker.accumulation
        ]
        copied = [
            (tracker, savepoint) for tracker, savepoint in savepoints if savepoint is not None
        ]
        if not copied or not self.may_roll_back:
            return False
        if len(copied) == len(self._trackers) and all(each is copied[0][1] for _, each in copied):
            self._engine.roll_back(copied[0][1], None)
            return True
        for tracker, savepoint in copied:
            self._engine.roll_back(savepoint, self._momentum.indices_of(tracker.weights))
        return len(copied) == len(trackers)

    def _likely_dropped(self) -> list[GradientTracker]:
        """Those whose last result is still in the gradients, in a loop that throws such ones away."""
        copied = [
            (tracker, tracker.accumulation)
            for tracker in self._trackers
            if tracker.accumulation and tracker.accumulation.savepoint
        ]
        return [
            tracker
            for tracker, accumulation in copied
            if self._was_dropped[accumulation.passes_through]
        ]


class _InputCheck:
    def __init__(self, watch: ModelWatch | None) -> None:
        self._watch = watch and weakref.ref(watch)

    def __call__(self, _: object, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        watch = self._watch and self._watch()
        if watch and torch.is_grad_enabled() and _needs_gradient((arguments, keywords)):
            watch.passes_through = True

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return _InputCheck, (None,)


def _needs_gradient(given: object) -> bool:
    if isinstance(given, torch.Tensor):
        return given.requires_grad
    if isinstance(given, dict):
        return any(map(_needs_gradient, given.values()))
    return isinstance(given, list | tuple) and any(map(_needs_gradient, given))


def _held(optimizer: Any, weights: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    ids = set(map(id, parameters_of(optimizer)))
    return [weight for weight in weights if id(weight) in ids]
