"""The exchanges of `LocalSGD`, which ranks in `step()` and in `synchronize()` make in one order."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from gradhook._comm._peers import Peers
from gradhook._core._catch_up import Rejoined, Stateful
from gradhook._errors import (
    CheckpointError,
    ConfigError,
    TransportError,
    UsageError,
    attempt,
    log,
    or_raise,
)
from gradhook._local_sgd import _joining, _round_reducer, _settle
from gradhook._local_sgd._edits import EditDetector, Edits
from gradhook._local_sgd._exchanges import Exchanges, Status
from gradhook._local_sgd._inner_optimizers import InnerOptimizers
from gradhook._local_sgd._pacer import Pacer
from gradhook._local_sgd._replica import Replica, Tensors, is_buffer
from gradhook._local_sgd._round_reducer import RoundSession
from gradhook._local_sgd._schedule import INCOMPLETE_STATE, Schedule
from gradhook._local_sgd._shared_weights import SharedWeights
from gradhook._local_sgd._step_count import StepCount

# With so many dropped among the last rounds, the cause is no single bad batch.
_MOST_DROPPED, _RECENT_ROUNDS = 4, 10


class Rounds:
    def __init__(
        self,
        schedule: Schedule,
        count: StepCount,
        pacer: Pacer | None,
        replica: Replica,
        session: RoundSession,
        exchanges: Exchanges,
        weights: SharedWeights,
        detector: EditDetector,
        inner: InnerOptimizers,
        equalize_copies: Callable[[Tensors], None] | None,
    ) -> None:
        self._schedule, self._pacer, self._replica = schedule, pacer, replica
        self._session, self._exchanges, self._weights = session, exchanges, weights
        self._detector, self._inner, self._equalize_copies = detector, inner, equalize_copies
        self._count = count
        self._is_synchronized = True
        """No exchange has begun since all ranks had the same weights."""
        self._were_dropped: deque[bool] = deque(maxlen=_RECENT_ROUNDS)
        """The last is of this round."""
        self._may_be_spoilt = False
        """A fragment was dropped, and another shard of the model may notice only later."""
        self._checked_policy: object = None

    def step(self) -> None:
        self._inner.end_step()
        self._detector.end_step()
        self._count.step()
        try:
            self._exchange_what_is_due()
        except TransportError as error:
            self._exchanges.members.recover(error)

    @torch.inference_mode(False)
    def synchronize(self) -> None:
        self._inner.end_step()
        goes_on = True
        while goes_on:
            try:
                self._end_late_exchange(is_final=True)
                goes_on = self._finish_round()
            except TransportError as error:
                self._exchanges.members.recover(error)
        self._detector.steps, self._is_synchronized = 0, True

    def stats(self) -> dict[str, Any]:
        session, is_under_way = self._session, self._exchanges.handle is not None
        return session.stats_before_exchange() if is_under_way else session.stats()

    @torch.inference_mode(False)
    def join(self, peers: Peers, rejoined: Rejoined, objects: Sequence[Stateful]) -> None:
        """Called on all members, once they have left their last group."""
        count, late = self._count, self._weights.late
        steps = count.before, count.total - count.before
        own = _joining.Place(self._schedule.state_dict(), late.inner, *steps, self._is_synchronized)
        place = _joining.common_place(peers, rejoined, own)
        if self._pacer:
            self._pacer.connect(peers)
        if _joining.catch_up(peers, rejoined, self._replica, self._weights, objects):
            self._inner.end_step()
            self._inner.has_stepped = False
            self._detector.restart(self._replica.parameters())
        schedule, late.inner, count.before, count.since, self._is_synchronized = place
        self._schedule.load_state_dict(schedule)
        self._were_dropped, self._checked_policy = deque([False], maxlen=_RECENT_ROUNDS), None
        self._exchanges.go_on_with(peers)
        self._session.continue_round()
        self._session.engine.note_caught_up()

    def state_dict(self) -> dict[str, Any]:
        self._replica.refresh()
        return {
            **self._exchanges.state_dict(),
            "has_stepped": self._inner.has_stepped,
            "is_synchronized": self._is_synchronized,
            "may_be_spoilt": self._may_be_spoilt,
            "schedule": self._schedule.state_dict(),
            "detector": self._detector.state_dict(),
            **self._weights.state_dict(self._replica.weights()),
        }

    def check_state(self, state: Mapping[str, Any], is_format_1: bool) -> tuple[int, ...]:
        """Returns where it stands in its round."""
        steps = state.get("steps_in_round")
        is_whole = is_format_1 or (
            state.keys() >= {"status", "has_stepped"}
            and self._detector.is_whole_state(state.get("detector"))
        )
        if not is_whole or not isinstance(steps, int):
            raise CheckpointError(INCOMPLETE_STATE)
        next_slice, pace = self._schedule.check_state(state.get("schedule"))
        self._replica.refresh()
        self._weights.check_state(state)
        return steps, next_slice, *pace

    @torch.inference_mode(False)
    def load_state_dict(self, state: Mapping[str, Any], is_format_1: bool) -> None:
        self._weights.load_state_dict(state, self._replica.weights())
        self._schedule.load_state_dict(state.get("schedule"))
        self._session.continue_round()
        if self._pacer:
            self._pacer.restart()
        self._exchanges.load_state_dict(state)
        self._is_synchronized = state.get("is_synchronized", False)
        self._were_dropped = deque([False], maxlen=_RECENT_ROUNDS)
        self._may_be_spoilt = state.get("may_be_spoilt", False)
        self._inner.end_step()
        self._detector.restart(self._replica.parameters())
        if not is_format_1:
            self._inner.has_stepped = state["has_stepped"]
            self._detector.load_state_dict(state["detector"])
        else:
            self._inner.has_stepped = False
            self._detector.note_partial(self._weights.restore_placeholders(self._replica.weights()))

    def _exchange_what_is_due(self) -> None:
        schedule, count = self._schedule, self._count
        may_be_spoilt = self._may_be_spoilt
        has_looked = count.is_due(schedule.delay) and self._end_late_exchange()
        # A slow replica may owe several.
        while count.is_due(gap := schedule.gap):
            has_looked |= self._end_late_exchange()
            if may_be_spoilt:
                self._undo_spread_of_damage()
            if self._pacer:
                self._pacer.update_pace()
            is_last = schedule.is_next_last()
            find = functools.partial(self._find_edits, is_last)
            edits = self._detector.known_edits() if has_looked and not is_last else attempt(find)
            if self._pacer:
                self._pacer.stop_clock(count.own_steps)
            if is_last or self._is_synchronized:
                self._start_status(Status.GOES_ON | Status.HAS_PROGRESS, edits, gap)
            self._begin_exchange(edits, gap, is_late=schedule.delay > 0)
            if self._pacer:
                self._pacer.start_clock()

    def _finish_round(self) -> bool:
        """Takes part in the rest of a round, with no delay. Returns whether another must follow."""
        schedule = self._schedule
        # Earlier fragments have been trained on since they went.
        goes_on = Status.GOES_ON if schedule.next_slice else Status(0)
        while True:
            may_skip = self._is_synchronized or not schedule.streams
            if self._pacer:
                self._pacer.stop_clock(steps=0)
                self._pacer.update_pace()
            is_last = schedule.is_next_last()
            edits = attempt(functools.partial(self._find_edits, is_last or may_skip, is_final=True))
            # An error counts as progress, so that the exchange raises it on all ranks.
            has_progress = self._has_progress() or isinstance(edits, Exception)
            steps = self._count.total - self._count.before
            if is_last or may_skip:
                self._start_status(goes_on | (Status.HAS_PROGRESS * has_progress), edits, steps)
                # A failure comes out where the round ends.
                has_come = self._exchanges.wait(checks_members=True)
                if not has_come or Status.HAS_PROGRESS not in self._exchanges.status:
                    self._end_without_round(or_raise(edits))
                    return False
            self._begin_exchange(edits, steps, is_late=False)
            if is_last:
                return Status.GOES_ON in self._exchanges.status

    def _has_progress(self) -> bool:
        has_late_progress = self._schedule.streams and not self._is_synchronized
        return self._count.since > 0 or self._inner.has_stepped or has_late_progress

    def _find_edits(self, is_thorough: bool, is_final: bool = False) -> Edits:
        """The tensors that something other than training has written to.

        Once a round, the search `is_thorough`, and also finds tensors that have been replaced.
        """
        if is_thorough:
            self._replica.refresh()
            self._detector.follow(self._replica.parameters())
            self._inner.look_again()
            if self._has_progress():
                buffers = self._replica.some_weights(filter(is_buffer, self._replica.shapes))
                self._detector.note_partial(self._weights.with_changed_placeholders(buffers))
            else:
                self._detector.note_partial(self._weights.changed(self._replica.weights()))
        return self._detector.edits(is_final)

    def _start_status(self, own: int, edits: Edits | Exception, steps: int) -> None:
        if edits and not isinstance(edits, Exception):
            own |= Status.HAS_EDITS
        if self._session.has_residual_under_momentum():
            own |= Status.HAS_RESIDUAL_UNDER_MOMENTUM
        self._exchanges.start_status(own, steps)

    @torch.inference_mode(False)
    def _begin_exchange(self, edits: Edits | Exception, steps: int, is_late: bool) -> None:
        """It stands for so many of the job's `steps`."""
        self._inner.has_stepped = False
        self._is_synchronized, slices = False, self._schedule.next_slices()
        if slices.start == 0:
            self._were_dropped.append(False)

        def own_change() -> torch.Tensor:
            edited = or_raise(edits)
            # The hook may have been swapped.
            self._session.check_suits_rounds()
            own = self._replica.some_weights(self._weights.tensors_in(slices))
            following = edited.keys() - self._held_back(edited)
            return self._weights.begin_exchange(slices, own, edited, following, is_late)

        self._exchanges.start(own_change, slices, steps)
        self._schedule.advance()
        if not is_late:
            self._end_exchange(or_raise(edits))

    def _end_late_exchange(self, is_final: bool = False) -> bool:
        """Takes the result of an exchange that has run beside training, and says if there was one."""
        if self._exchanges.begun is None:
            return False
        edits = self._find_edits(is_thorough=self._schedule.next_slice == 0, is_final=is_final)
        if self._pacer:
            self._pacer.stop_clock(self._count.own_steps)
        self._end_exchange(edits)
        return True

    @torch.inference_mode(False)
    def _end_exchange(self, edits: Edits) -> None:
        was_under_way, ends_round = (
            self._exchanges.handle is not None,
            self._schedule.next_slice == 0,
        )

        def fetch() -> dict[str, _settle.Settled]:
            self._refuse_residual_under_momentum(ends_round)
            return self._settle_edits(edits, trained=self._replica.shapes) if ends_round else {}

        sources = self._exchanges.conclude(fetch)
        # What was edited since the round's status is left as it is, for the next round to settle.
        waiting = {name for name in self._held_back(edits) - sources.keys() if not is_buffer(name)}
        if any(edits[name].is_load for name in waiting):
            waiting |= set(filter(is_buffer, self._replica.shapes))

        def trained(names: Iterable[str]) -> Tensors:
            own = (name for name in names if name not in waiting and name not in sources)
            return self._replica.some_weights(own)

        if self._equalize_copies:
            self._equalize_copies(self._weights.changes())
        is_finite, slices = self._weights.is_change_finite(), self._weights.slices
        if self._pacer and was_under_way:
            self._pacer.note_exchange(slices, self._session.last_traffic())
        if is_finite:
            self._weights.end_exchange(trained(self._weights.tensors_in(slices)))
        else:
            self._weights.cancel_exchange()
            self._replica.refresh()
            self._weights.reset(trained(self._replica.shapes))
        self._adopt(sources)
        if not is_finite:
            self._recover_from_dropped_round()

    def _held_back(self, edits: Edits) -> set[str]:
        """The edited tensors that take no result until they are settled.

        Other ranks take a streamed result before that, so a partial write must follow it too.
        """
        streams = self._schedule.streams
        return {name for name in edits if not streams or edits[name].is_load or is_buffer(name)}

    @torch.inference_mode(False)
    def _undo_spread_of_damage(self) -> None:
        """Or two shards could go on spoiling each other in turn."""
        self._may_be_spoilt = False
        self._replica.refresh()
        own = self._replica.some_weights(self._replica.shapes.keys() - self._detector.known_edits())
        self._weights.reset({name: own[name] for name in own if not own[name].isfinite().all()})
        self._detector.after_round(settled={})
        self._inner.reset_non_finite_state()

    def _end_without_round(self, edits: Edits) -> None:
        """No rank has trained, so there is nothing for the hook or the outer step."""
        sources = self._exchanges.conclude(lambda: self._settle_edits(edits, trained={}))
        weights = self._replica.weights()
        self._weights.reset({name: weights[name] for name in weights.keys() - sources})
        self._adopt(sources)

    def _settle_edits(
        self, edits: Edits, trained: Mapping[str, object]
    ) -> dict[str, _settle.Settled]:
        if Status.HAS_EDITS not in self._exchanges.status:
            return {}
        return _settle.settle(self._exchanges.peers, self._replica.saved_tensors(), edits, trained)

    def _adopt(self, sources: Mapping[str, _settle.Settled]) -> None:
        """Ends a round's writes: edited tensors become the same on all ranks."""
        tensors = self._replica.saved_tensors() if sources else {}
        weights = self._replica.weights() if sources else {}
        for name, source in sources.items():
            if source.values is not None and name in weights:
                self._weights.adopt(name, source.values, source.is_load)
            elif source.values is not None:
                tensors[name].copy_(source.values)
        self._weights.reset({name: weights[name] for name in weights.keys() & sources})
        self._detector.after_round(sources)
        if sources:
            self._inner.reset_non_finite_state()
        if loaded := [name for name, source in sources.items() if source.is_load]:
            try:
                # A residual is progress on weights that are gone.
                self._session.forget(set(loaded))
            except TransportError as error:
                self._exchanges.give_up(error)
        if lost := [name for name in loaded if sources[name].values is None]:
            raise UsageError(
                f"`{lost[0]}` was loaded, and is not finite on any rank that loaded it, so all ranks "
                "have gone back to its earlier values; load finite weights again, and call "
                "synchronize() before the next step"
            )

    def _recover_from_dropped_round(self) -> None:
        self._inner.reset_non_finite_state()
        self._may_be_spoilt = self._schedule.streams and bool(self._replica.shard)
        was_dropped, self._were_dropped[-1] = self._were_dropped[-1], True
        if was_dropped:
            return
        if (dropped := sum(self._were_dropped)) > _MOST_DROPPED:
            raise UsageError(
                f"in {dropped} of the last {len(self._were_dropped)} rounds a rank's weights were "
                "not finite, so training makes little or no progress; look at each rank's data and "
                "loss, lower the learning rate, or skip such steps, as a GradScaler does. All "
                "ranks have the weights of the last good round"
            )
        log.warning(
            "a rank's weights were not finite, so this round is dropped: all ranks go back to the "
            "weights from before it, and optimizer state that is not finite starts anew"
        )

    def _refuse_residual_under_momentum(self, ends_round: bool) -> None:
        """A new hook is checked in its first round. The status tells of a residual made later."""
        is_due = self._checked_policy is not self._session.policy
        if ends_round:
            self._checked_policy = self._session.policy
            is_due |= Status.HAS_RESIDUAL_UNDER_MOMENTUM in self._exchanges.status
        if not self._session.outer.momentum or not is_due:
            return
        if any(self._exchanges.peers.gather(self._session.has_residual_under_momentum)):
            self._weights.cancel_exchange()
            self._exchanges.begun, self._inner.has_stepped = None, True
            self._session.forget(self._replica.weights())
            raise ConfigError(_round_reducer.RESIDUAL_REFUSAL)
