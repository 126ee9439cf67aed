"""Local steps, with an exchange of the weights' change every so often: DiLoCo through a hook."""

import enum
import functools
import math
import operator
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, cast

import torch
import torch.distributed as dist

from gradhook._comm._peers import Peers
from gradhook._common import _arguments
from gradhook._common._arguments import Keywords, Options, Path, Rules
from gradhook._common._optimizers import Optimizers
from gradhook._errors import (
    CheckpointError,
    ConfigError,
    MismatchError,
    UsageError,
    attempt,
    log,
    or_raise,
)
from gradhook._local_sgd import _inner_optimizers, _pieces, _replica_groups, _round_reducer, _settle
from gradhook._local_sgd._ddp_guard import DDPGuard
from gradhook._local_sgd._edits import EditDetector, Edits
from gradhook._local_sgd._inner_optimizers import InnerOptimizers
from gradhook._local_sgd._pacer import Pacer
from gradhook._local_sgd._replica import Replica, Tensors, is_buffer
from gradhook._local_sgd._replica_groups import Description
from gradhook._local_sgd._round_reducer import RoundReducer, RoundSession
from gradhook._local_sgd._schedule import Schedule
from gradhook._local_sgd._shared_weights import SharedWeights
from gradhook._optimizer import LateShares, OuterSGD
from gradhook._reducer import Handle, Reducer
from gradhook._tensor_parallel._copies import Copies
from gradhook._torch_compat import global_ranks, is_dcp_calling

_FORMAT = "gradhook.LocalSGD 2"
_FORMAT_1 = "gradhook.LocalSGD 1"
# With so many dropped among the last rounds, the cause is no single bad batch.
_MOST_DROPPED, _RECENT_ROUNDS = 4, 10


class _Status(enum.IntFlag):
    """What ranks tell each other beside a round's last exchange. Each learns what holds on any of them."""

    GOES_ON = 1
    """It has progress that this round leaves out, so those in `synchronize()` must stay for more."""
    HAS_PROGRESS = 2
    HAS_EDITS = 4
    HAS_RESIDUAL_UNDER_MOMENTUM = 8


class LocalSGD:
    """Lets each rank train on its own, and averages the change of weights every `every` steps.

    Every rank makes one, for a plain or a `fully_shard` model, and calls `step()` after each step
    of `optimizer`. Making it gives all ranks the first rank's weights. Weights that are loaded
    later are exchanged exactly.

    With `stream`, one fragment of the model is on its way during each step, so that the link works
    all the time. `every="auto"` streams, and suits the rounds to the link as it measures it.

    `lr` and `momentum` are those of the outer step, with Nesterov momentum; by default a round
    gives the mean of the weights. With `overlap`, an exchange runs beside that many later steps.
    With `offload`, the shared weights, the hook's state and its work are in main memory. `group`
    has the ranks that hold the same weights or shard, which by default are found among all ranks.
    The other arguments are those of `register`.
    """

    reducer: Reducer
    """It takes one step for each round. Use it for `swap`, `set_options`, `record` and the like."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizers,
        hook: Path = "quantize",
        options: Options | None = None,
        *,
        every: int | Literal["auto"],
        stream: bool | None = None,
        lr: float = 1.0,
        momentum: float = 0.0,
        overlap: int = 0,
        offload: bool = False,
        group: dist.ProcessGroup | None = None,
        on_failure: str | None = None,
        exclude: Sequence[str] = (),
        seed: int = 0,
        between: str | None = None,
        ranks_per_node: int | None = None,
        rules: Rules | None = None,
        measure_every: int | None = None,
        tensor_group: dist.ProcessGroup | None = None,
        copies: Sequence[str] | None = None,
    ) -> None:
        keywords, whole = Keywords.from_arguments(locals()), _arguments.process_group(group)
        self._all_ranks = Peers(whole)

        def describe() -> Description:
            self._schedule = Schedule(every, overlap, stream)
            self._outer = _check_outer_step(lr, momentum)
            self._replica = Replica(model)
            trainable = (each for each in self._replica.parameters().values() if each.requires_grad)
            _inner_optimizers.check(optimizer, trainable)
            settings = self._schedule.settings() | {"offload": bool(offload)} | vars(self._outer)
            return _replica_groups.describe(self._replica, settings, optimizer)

        ranks = [Description(*fields) for fields in self._all_ranks.gather(describe)]
        groups = _replica_groups.partition(ranks, is_group_given=group is not None)
        replicas = _replica_groups.own_group(groups, whole)
        self._peers = self._all_ranks if replicas is whole else Peers(replicas)
        weights = self._replica.weights()
        device = torch.device("cpu") if offload else next(iter(weights.values())).device
        self._ddp_guard = self._all_ranks.agree(lambda: DDPGuard(model, replicas))
        self._trained = [name for name in weights if not is_buffer(name)]
        self._model_device = next(iter(weights.values())).device
        hook_ranks = global_ranks().get(replicas, ())
        self._copies = self._all_ranks.agree(
            lambda: Copies(model, self._trained, keywords, replicas=(), hook_ranks=hook_ranks)
        )
        copied = [{self._trained[index] for index in each} for each in self._copies.indices()]
        schedule = self._schedule
        pieces = _pieces.cut(self._replica.shapes, schedule.slices, copied)
        self._session = self._all_ranks.agree(
            lambda: RoundSession(
                self._replica, pieces, device, keywords, replicas, self._outer, schedule
            )
        )
        self.reducer = RoundReducer(self._session)
        tensors = self._replica.all_tensors()
        for name in _replica_groups.unequal_tensors(ranks, self._replica.shard):
            self._peers.broadcast(tensors[name])
        self._all_ranks.gather(lambda: self._copies.check_weights(self._model_device))
        self._inner_momentum = max(each.inner_momentum for each in ranks)
        may_swing = not schedule.streams or any(each.has_unbounded_steps for each in ranks)
        self._pulls_partly = may_swing and schedule.delay > 0
        self._weights = SharedWeights(
            weights, pieces, self._outer, self._session, keeps_sent=self._pulls_partly
        )
        self._pacer = Pacer(schedule, whole) if schedule.is_automatic else None
        self._detector = EditDetector(self._replica.parameters())
        self._inner = InnerOptimizers(model, optimizer, self._detector)
        self._steps_since_exchange = 0
        self._is_synchronized = True
        """No exchange has begun since all ranks had the same weights."""
        self._exchange: Handle | None = None
        self._status = _Status(0)
        self._wait_for_status: Callable[[], list[list[float]]] | None = None
        self._were_dropped: deque[bool] = deque(maxlen=_RECENT_ROUNDS)
        self._checked_policy: object = None

    @property
    def every(self) -> int:
        """The steps in a round. With `every="auto"`, it changes."""
        return self._schedule.pace.every

    def step(self) -> None:
        """Call it on all ranks after each step of the optimizer, even one that a scaler skipped."""
        self._ddp_guard.check()
        self._inner.end_step()
        self._detector.end_step()
        self._steps_since_exchange += 1
        schedule = self._schedule
        has_looked = self._steps_since_exchange >= schedule.delay and self._end_late_exchange()
        if self._steps_since_exchange < schedule.gap:
            return
        if self._pacer:
            self._pacer.update_pace()
        is_last = schedule.is_next_last()
        is_known = has_looked and not is_last
        edits = (
            self._detector.known_edits() if is_known else attempt(lambda: self._find_edits(is_last))
        )
        if self._pacer:
            self._pacer.stop_clock(self._steps_since_exchange)
        if is_last or self._is_synchronized:
            self._start_status(_Status.GOES_ON | _Status.HAS_PROGRESS, edits)
        self._begin_exchange(edits, is_late=schedule.delay > 0)
        if self._pacer:
            self._pacer.start_clock()

    @torch.inference_mode(False)
    def synchronize(self) -> None:
        """Ends the round now, so that all ranks have the same weights. Called on all ranks.

        A rank that comes early takes part in the others' rounds until they have come too.
        """
        self._ddp_guard.check()
        self._inner.end_step()
        self._end_late_exchange(is_final=True)
        while self._finish_round():
            pass
        self._detector.steps, self._is_synchronized = 0, True

    def stats(self) -> dict[str, Any]:
        """The reducer's, whose `steps` are rounds. It doesn't wait for an exchange, or count it."""
        session = self._session
        return session.stats() if self._exchange is None else session.stats_before_exchange()

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, at any step. It includes the weights that rounds exchange."""
        self._wait()
        self._replica.refresh()
        state = {
            "format": _FORMAT,
            "holder": self._holder(),
            "steps_in_round": self._steps_since_exchange,
            "has_stepped": self._inner.has_stepped,
            "is_synchronized": self._is_synchronized,
            "status": int(self._status),
            "schedule": self._schedule.state_dict(),
            "detector": self._detector.state_dict(),
            "hook": self.reducer.state_dict(),
            **self._weights.state_dict(self._replica.weights()),
        }
        # DCP keeps one copy of each key for all ranks, and stores a tuple whole.
        return {self._holder(): (state,)} if is_dcp_calling() else state

    @torch.inference_mode(False)
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Called on all ranks, each with its own state. It also sets the model's weights."""
        self._wait()
        if isinstance(state, Mapping) and isinstance(state.get(self._holder()), tuple):
            (state,) = state[self._holder()]
        steps, *places = zip(*self._all_ranks.gather(lambda: self._check_state(state)), strict=True)
        if len(set(steps)) > 1:
            raise MismatchError(
                f"the ranks' states are {min(steps)} and {max(steps)} steps into a round; "
                "load one whole checkpoint"
            )
        if any(len(set(each)) > 1 for each in places):
            raise MismatchError(
                "the ranks' states are from different fragments of a round; load one whole checkpoint"
            )
        self._all_ranks.gather(lambda: self.reducer.load_state_dict(state["hook"]))
        self._weights.load_state_dict(state, self._replica.weights())
        self._schedule.load_state_dict(state.get("schedule"))
        self._session.continue_round()
        if self._pacer:
            self._pacer.restart()
        self._steps_since_exchange = state["steps_in_round"]
        self._is_synchronized = state.get("is_synchronized", False)
        self._were_dropped.clear()
        self._inner.end_step()
        self._detector.restart(self._replica.parameters())
        if state["format"] == _FORMAT:
            self._status = _Status(state["status"])
            self._inner.has_stepped = state["has_stepped"]
            self._detector.load_state_dict(state["detector"])
        else:
            self._status, self._inner.has_stepped = _Status.HAS_EDITS, False
            self._detector.note_partial(self._weights.restore_placeholders(self._replica.weights()))

    def _finish_round(self) -> bool:
        """Takes part in the rest of a round, with no delay. Returns whether another must follow."""
        schedule = self._schedule
        # Earlier fragments have been trained on since they went.
        goes_on = _Status.GOES_ON if schedule.next_slice else _Status(0)
        while True:
            may_skip = self._is_synchronized or not schedule.streams
            if self._pacer:
                self._pacer.stop_clock(steps=0)
                self._pacer.update_pace()
            is_last = schedule.is_next_last()
            edits = attempt(functools.partial(self._find_edits, is_last or may_skip, is_final=True))
            # An error counts as progress, so that the exchange raises it on all ranks.
            has_progress = self._has_progress() or isinstance(edits, Exception)
            if is_last or may_skip:
                self._start_status(goes_on | (_Status.HAS_PROGRESS * has_progress), edits)
                self._wait()
                if _Status.HAS_PROGRESS not in self._status:
                    self._end_without_round(or_raise(edits))
                    return False
            self._begin_exchange(edits, is_late=False)
            if is_last:
                return _Status.GOES_ON in self._status

    def _has_progress(self) -> bool:
        has_late_progress = self._schedule.streams and not self._is_synchronized
        return self._steps_since_exchange > 0 or self._inner.has_stepped or has_late_progress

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

    def _start_status(self, own: int, edits: Edits | Exception) -> None:
        self._wait()
        if edits and not isinstance(edits, Exception):
            own |= _Status.HAS_EDITS
        if self._session.has_residual_under_momentum():
            own |= _Status.HAS_RESIDUAL_UNDER_MOMENTUM
        self._wait_for_status = self._peers.start_gather([int(own)])

    @torch.inference_mode(False)
    def _begin_exchange(self, edits: Edits | Exception, is_late: bool) -> None:
        self._steps_since_exchange, self._inner.has_stepped = 0, False
        self._is_synchronized, slices = False, self._schedule.next_slices()

        def own_change() -> torch.Tensor:
            edited = or_raise(edits)
            # The hook may have been swapped.
            self._session.check_suits_rounds()
            own = self._replica.some_weights(self._weights.tensors_in(slices))
            return self._weights.begin_exchange(slices, own, edited, is_late)

        change = attempt(own_change)
        if isinstance(change, Exception):
            # The step that other ranks are about to take then fails with this error.
            self._session.in_stream_order(lambda: self._session.engine.reduce(change, 0))
        else:
            self._exchange = self._session.start_exchange(change, slices)
            if self._pacer:
                self._pacer.begin_exchange()
            self._schedule.advance()
        if not is_late and not isinstance(edits, Exception):
            self._end_exchange(edits)

    def _end_late_exchange(self, is_final: bool = False) -> bool:
        """Takes the result of an exchange that has run beside training, and says if there was one."""
        if self._weights.change is None:
            return False
        edits = self._find_edits(is_thorough=self._schedule.next_slice == 0, is_final=is_final)
        if self._pacer:
            self._pacer.stop_clock(self._steps_since_exchange)
        self._end_exchange(edits)
        return True

    @torch.inference_mode(False)
    def _end_exchange(self, edits: Edits) -> None:
        was_under_way, ends_round = self._exchange is not None, self._schedule.next_slice == 0
        self._wait()
        if ends_round:
            self._refuse_residual_under_momentum()
        sources = self._find_sources(edits, trained=self._replica.shapes) if ends_round else {}
        # What was edited since the round's status is left as it is, for the next round to settle.
        waiting = {name for name in edits if name not in sources and not is_buffer(name)}
        if any(edits[name].is_load for name in waiting):
            waiting |= set(filter(is_buffer, self._replica.shapes))

        def trained(names: Iterable[str]) -> Tensors:
            own = (name for name in names if name not in waiting and name not in sources)
            return self._replica.some_weights(own)

        if self._copies:
            changes = self._weights.changes()
            by_index = {
                at: changes[name] for at, name in enumerate(self._trained) if name in changes
            }
            self._copies.equalize(by_index, self._model_device)
        is_finite, slices = self._weights.is_change_finite(), self._weights.slices
        if self._pacer and was_under_way:
            self._pacer.note_exchange(slices, self._session.last_traffic())
        if is_finite:
            self._weights.end_exchange(
                trained(self._weights.tensors_in(slices)), self._late_shares()
            )
        else:
            self._weights.cancel_exchange()
            self._weights.reset(trained(self._replica.shapes))
        if ends_round or not is_finite:
            self._were_dropped.append(not is_finite)
        self._adopt(sources)
        if not is_finite:
            self._recover_from_dropped_round()

    def _late_shares(self) -> LateShares:
        every, fragments = self._schedule.pace
        delay = math.ceil(every / fragments) if self._schedule.streams else self._schedule.delay
        late = LateShares.of(every, delay, self._outer, self._inner_momentum)
        return late if self._pulls_partly else LateShares(1.0, late.outer)

    def _end_without_round(self, edits: Edits) -> None:
        """No rank has trained, so there is nothing for the hook or the outer step."""
        sources, weights = self._find_sources(edits, trained={}), self._replica.weights()
        self._weights.reset({name: weights[name] for name in weights.keys() - sources})
        self._adopt(sources)

    def _find_sources(
        self, edits: Edits, trained: Mapping[str, object]
    ) -> dict[str, _settle.Source]:
        if _Status.HAS_EDITS not in self._status:
            return {}
        return _settle.find_sources(self._peers, self._replica.saved_tensors(), edits, trained)

    def _adopt(self, sources: Mapping[str, _settle.Source]) -> None:
        """Ends a round's writes: edited tensors become the same on all ranks."""
        tensors = self._replica.saved_tensors() if sources else {}
        weights = self._replica.weights() if sources else {}
        for name, source in sources.items():
            if source.ranks:
                values = _settle.exact_mean(self._peers, name, tensors[name], source)
                if name in weights:
                    self._weights.adopt(name, values, source.is_load)
                else:
                    tensors[name].copy_(values)
        self._weights.reset({name: weights[name] for name in weights.keys() & sources})
        self._detector.after_round(sources)
        if sources:
            self._inner.reset_non_finite_state()
        if loaded := [name for name, source in sources.items() if source.is_load]:
            # A residual is progress on weights that are gone.
            self._session.forget(set(loaded))
        if lost := [name for name in loaded if not sources[name].ranks]:
            raise UsageError(
                f"`{lost[0]}` was loaded, and is not finite on any rank that loaded it, so all ranks "
                "have gone back to its earlier values; load finite weights again, and call "
                "synchronize() before the next step"
            )

    def _recover_from_dropped_round(self) -> None:
        self._inner.reset_non_finite_state()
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

    def _refuse_residual_under_momentum(self) -> None:
        """A new hook is checked in its first round. The status tells of a residual made later."""
        is_new = self._checked_policy is not self._session.policy
        self._checked_policy = self._session.policy
        is_due = is_new or _Status.HAS_RESIDUAL_UNDER_MOMENTUM in self._status
        if not self._outer.momentum or not is_due:
            return
        if any(self._peers.gather(self._session.has_residual_under_momentum)):
            self._weights.cancel_exchange()
            self._inner.has_stepped = True
            self._session.forget(self._replica.weights())
            raise ConfigError(_round_reducer.RESIDUAL_REFUSAL)

    def _wait(self) -> None:
        if self._exchange is not None:
            self._exchange.wait()
            self._exchange = None
        if self._wait_for_status is not None:
            flags = (int(each) for (each,) in self._wait_for_status())
            self._status, self._wait_for_status = (
                _Status(functools.reduce(operator.or_, flags)),
                None,
            )

    def _holder(self) -> str:
        """The global rank tells apart the shards, and the groups of a model-parallel job."""
        rank = dist.get_rank() if dist.is_initialized() else 0
        return f"rank {rank} with {self._session.rank_info.world_size} replicas"

    def _check_state(self, state: object) -> tuple[int, ...]:
        """Returns where the state stands in its round."""
        if not isinstance(state, Mapping) or state.get("format") not in (_FORMAT, _FORMAT_1):
            raise CheckpointError("this is not what LocalSGD's state_dict() returned; load that")
        if state.get("holder") != self._holder():
            raise CheckpointError(
                f"the state is that of {state.get('holder')}, and this is {self._holder()}; give "
                "each rank its own. For another number of ranks, call synchronize() before you "
                "save the model, and start a new LocalSGD from those weights"
            )
        steps = state.get("steps_in_round")
        is_whole = isinstance(steps, int) and isinstance(state.get("hook"), Mapping)
        if state["format"] == _FORMAT:
            is_whole &= state.keys() >= {"status", "has_stepped"}
            is_whole &= self._detector.is_whole_state(state.get("detector"))
        if not is_whole:
            raise CheckpointError("a part of the state is missing; load it as it was saved")
        next_slice, pace = self._schedule.check_state(state.get("schedule"))
        self._replica.refresh()
        self._weights.check_state(state)
        return cast(int, steps), next_slice, *pace


def _check_outer_step(lr: object, momentum: object) -> OuterSGD:
    if not isinstance(lr, Real) or not 0 < float(lr) < math.inf:
        raise UsageError(f"lr must be a positive number, and is {lr!r}")
    if not isinstance(momentum, Real) or not 0 <= float(momentum) < 1:
        raise UsageError(f"momentum must be at least 0 and under 1, and is {momentum!r}")
    return OuterSGD(float(lr), float(momentum))
