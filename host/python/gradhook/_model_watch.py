"""Takes back a model's steps whose results the trainer zeroes, and tells the host of clipping.

Undoing a step exactly needs a copy of the state from before it, which is too slow for every step. So
one is made only for a kind of backward pass that is new, or that has been thrown away of late.
"""

import contextlib
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from gradhook import _native
from gradhook._common._optimizers import innermost, parameters_of
from gradhook._errors import UsageError
from gradhook._trainer import _scalers
from gradhook._trainer._momentum import MomentumGuard
from gradhook._trainer._tracker import Fate, Run, Track
from gradhook._trainer._watch import Watch, listen

# How many passes get a copy, by whether they go on through the model's inputs, as a GAN's do.
_FIRST_COPIES = {False: 2, True: 8}
_COPIES_AFTER_A_DROP = {False: 16, True: 128}
# For any other pass, a copy of a larger model's state could take memory that the job needs.
_MOST_ELEMENTS_TO_COPY = 1 << 26


class ModelWatch(Watch):
    def __init__(
        self,
        weights: Sequence[torch.Tensor],
        momentum: MomentumGuard,
        indices: Mapping[int, int],
    ) -> None:
        trained = [weight for weight in weights if weight.requires_grad]
        # Each optimizer may apply a pass that another throws away.
        shares = [_held(innermost(each), trained) for each in momentum.optimizers()]
        self._tracks = [Track(share, has_optimizer=True) for share in shares if share]
        self._tracks = self._tracks or [Track(trained, has_optimizer=False)]
        self._indices, self._momentum = indices, momentum
        self._is_small = sum(weight.numel() for weight in trained) <= _MOST_ELEMENTS_TO_COPY
        self._copies_left = dict(_FIRST_COPIES)
        self._was_dropped = {False: False, True: False}
        """Whether the trainer has thrown away a pass of each kind, while they have had copies."""
        self.may_take_back = True
        self.passes_through = False
        self._unscaled_at: int | None = None
        """When the state last took gradients for which no scaler was found."""
        listen(self)

    def follow_inputs(self, model: torch.nn.Module) -> None:
        handle = model.register_forward_pre_hook(_InputCheck(self), with_kwargs=True)
        weakref.finalize(self, handle.remove)

    def begin_step(self, engine: _native.Engine) -> None:
        self._refuse_hidden_scale()
        self.settle(engine)
        kind, self.passes_through = self.passes_through, False
        if not (idle := [track for track in self._tracks if track.run is None]):
            return
        is_copied = self._copies_left[kind] > 0 and (kind or self._is_small) and self.may_take_back
        self._copies_left[kind] -= is_copied
        self._was_dropped[kind] &= is_copied
        run = Run(kind, engine.savepoint() if is_copied else None)
        for track in idle:
            track.run = run

    def note_results(self, scaler: Any, has_state: bool, has_momentum: bool) -> None:
        self._unscaled_at = _scalers.now() if has_state and scaler is None else None
        for track in self._tracks:
            is_copied = track.run is not None and track.run.savepoint is not None
            track.note_result(scaler, has_state or is_copied, has_momentum)

    def note_step(self, optimizer: Any) -> None:
        for track in self._tracks:
            if track.holds(optimizer):
                self._momentum.note_optimizer(optimizer)
                track.note_step(optimizer)

    def settle(self, engine: _native.Engine) -> None:
        factors, dropped = [], []
        for track in self._tracks:
            track.look()
            if track.fate is Fate.APPLIED:
                track.refuse_feedback()
                factors.append(track.take_factor())
            elif track.fate is Fate.DROPPED and track.run and track.throws_away(track.run):
                dropped.append(track)
            elif track.fate is Fate.SKIPPED:
                factors.append(0.0)
        if dropped and not self._undo(engine, dropped) and any(t.is_trained for t in dropped):
            factors.append(0.0)
        if known := [factor for factor in factors if factor is not None]:
            engine.note_clipping(min(known))
        for track in self._tracks:
            if track.fate is not None:
                track.run = track.fate = None

    @contextlib.contextmanager
    def as_applied(self, engine: _native.Engine) -> Iterator[None]:
        self.settle(engine)
        # The result may yet be applied, and other ranks may not be making this call.
        present = engine.savepoint() if (doomed := self._doomed()) else None
        try:
            self._roll_back(engine, doomed)
            yield
        finally:
            if present is not None:
                engine.roll_back(present, None)

    def conclude(self, engine: _native.Engine) -> None:
        self.settle(engine)
        self._roll_back(engine, self._doomed())
        self.forget()

    def take_back(self, engine: _native.Engine) -> bool:
        is_undone = self._undo(engine, [track for track in self._tracks if track.run])
        self.forget()
        return is_undone

    def forget(self) -> None:
        for track in self._tracks:
            track.forget()

    def close(self) -> None:
        super().close()
        for track in self._tracks:
            track.close()

    def _refuse_hidden_scale(self) -> None:
        offered = [] if self._unscaled_at is None else _scalers.offered_since(self._unscaled_at)
        if any(track.holds(optimizer) for optimizer in offered for track in self._tracks):
            raise UsageError(
                "a GradScaler unscales this model's gradients, but backward did not start from its "
                "scale(loss), so the hook's state would be wrong once the scale changes; pass "
                "scaler= to register"
            )

    def _undo(self, engine: _native.Engine, dropped: list[Track]) -> bool:
        for track in dropped:
            # A loop that never steps its optimizer, such as a benchmark's, is left alone.
            if track.run and (track.is_trained or track.run.passes_through):
                kind = track.run.passes_through
                self._copies_left[kind], self._was_dropped[kind] = _COPIES_AFTER_A_DROP[kind], True
        return self._roll_back(engine, dropped)

    def _roll_back(self, engine: _native.Engine, tracks: list[Track]) -> bool:
        runs = [(track, track.run.savepoint) for track in tracks if track.run]
        copied = [(track, savepoint) for track, savepoint in runs if savepoint is not None]
        if not copied or not self.may_take_back:
            return False
        if len(copied) == len(self._tracks) and all(each is copied[0][1] for _, each in copied):
            engine.roll_back(copied[0][1], None)
            return True
        for track, savepoint in copied:
            indices = [self._indices.get(id(weight)) for weight in track.weights]
            engine.roll_back(savepoint, [index for index in indices if index is not None])
        return len(copied) == len(tracks)

    def _doomed(self) -> list[Track]:
        """Those whose last result is still in the gradients, in a loop that throws such ones away."""
        copied = [(track, track.run) for track in self._tracks if track.run and track.run.savepoint]
        return [track for track, run in copied if self._was_dropped[run.passes_through]]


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
