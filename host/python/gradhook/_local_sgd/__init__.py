"""Local steps, with an exchange of the weights' change every so often: DiLoCo through a hook."""

import enum
import math
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, cast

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
from gradhook._local_sgd import _inner_optimizers, _replica_groups, _round_reducer, _settle
from gradhook._local_sgd._ddp_guard import DDPGuard
from gradhook._local_sgd._edits import EditDetector, Edits
from gradhook._local_sgd._inner_optimizers import InnerOptimizers
from gradhook._local_sgd._replica import Replica, Tensors, is_buffer
from gradhook._local_sgd._replica_groups import Description
from gradhook._local_sgd._round_reducer import RoundReducer, RoundSession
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
    """What ranks tell each other beside a round. Each learns what holds on any of them."""

    GOES_ON = 1
    """It is in `step()`, so those in `synchronize()` must stay for more."""
    HAS_PROGRESS = 2
    HAS_EDITS = 4
    HAS_RESIDUAL_UNDER_MOMENTUM = 8


class LocalSGD:
    """Lets each rank train on its own, and averages the change of weights every `every` steps.

    Every rank makes one, for a plain or a `fully_shard` model, and calls `step()` after each step
    of `optimizer`. Making it gives all ranks the first rank's weights. Weights that are loaded
    later are exchanged exactly.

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
        hook: Path,
        options: Options | None = None,
        *,
        every: int,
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
            self._every, self._overlap = _check_schedule(every, overlap)
            self._outer = _check_outer_step(lr, momentum)
            self._replica = Replica(model)
            trainable = (each for each in self._replica.parameters().values() if each.requires_grad)
            _inner_optimizers.check(optimizer, trainable)
            settings = {"every": self._every, "overlap": self._overlap, "offload": bool(offload)}
            inner_momentum = _inner_optimizers.largest_momentum(optimizer)
            return _replica_groups.describe(
                self._replica, settings | vars(self._outer), inner_momentum
            )

        ranks = [Description(*fields) for fields in self._all_ranks.gather(describe)]
        groups = _replica_groups.partition(ranks, is_group_given=group is not None)
        replicas = _replica_groups.own_group(groups, whole)
        self._peers = self._all_ranks if replicas is whole else Peers(replicas)
        weights = self._replica.weights()
        device = torch.device("cpu") if offload else next(iter(weights.values())).device
        self._ddp_guard = self._all_ranks.agree(lambda: DDPGuard(model, replicas))
        schedule = self._outer, self._every, self._overlap > 0
        self._session = self._all_ranks.agree(
            lambda: RoundSession(self._replica, device, keywords, replicas, *schedule)
        )
        self.reducer = RoundReducer(self._session)
        tensors = self._replica.all_tensors()
        for name in _replica_groups.unequal_tensors(ranks, self._replica.shard):
            self._peers.broadcast(tensors[name])
        self._trained = [name for name in weights if not is_buffer(name)]
        self._model_device = next(iter(weights.values())).device

        def find_copies() -> None:
            ranks = global_ranks().get(replicas, ())
            self._copies = Copies(model, self._trained, keywords, replicas=(), hook_ranks=ranks)
            self._copies.check_weights(self._model_device)

        self._all_ranks.gather(find_copies)
        inner_momentum = max(each.inner_momentum for each in ranks)
        late = LateShares.of(self._every, self._overlap, self._outer, inner_momentum)
        self._weights = SharedWeights(weights, self._outer, late, device)
        self._detector = EditDetector(self._replica.parameters())
        self._inner = InnerOptimizers(model, optimizer, self._detector)
        self._steps_in_round = 0
        self._exchange: Handle | None = None
        self._status = _Status(0)
        self._wait_for_status: Callable[[], int] | None = None
        self._were_dropped: deque[bool] = deque(maxlen=_RECENT_ROUNDS)
        self._checked_policy: object = None
        self._stats = self.reducer.stats()

    def step(self) -> None:
        """Call it on all ranks after each step of the optimizer, even one that a scaler skipped."""
        self._ddp_guard.check()
        self._inner.end_step()
        self._detector.end_step()
        self._steps_in_round += 1
        if self._steps_in_round >= self._overlap:
            self._end_round()
        if self._steps_in_round >= self._every:
            edits = attempt(self._find_edits)
            self._start_status(_Status.GOES_ON | _Status.HAS_PROGRESS, edits)
            self._begin_round(edits, is_late=self._overlap > 0)

    @torch.inference_mode(False)
    def synchronize(self) -> None:
        """Ends the round now, so that all ranks have the same weights. Called on all ranks.

        A rank that comes early takes part in the others' rounds until they have come too.
        """
        self._ddp_guard.check()
        self._inner.end_step()
        self._end_round(is_final=True)
        while True:
            edits = attempt(lambda: self._find_edits(is_final=True))
            # An error counts as progress, so that the round raises it on all ranks.
            has_progress = self._has_progress() or isinstance(edits, Exception)
            self._start_status(_Status.HAS_PROGRESS if has_progress else _Status(0), edits)
            self._wait()
            if _Status.HAS_PROGRESS in self._status or isinstance(edits, Exception):
                self._begin_round(edits, is_late=False)
            else:
                self._end_without_round(edits)
            if _Status.GOES_ON not in self._status:
                self._detector.steps = 0
                return

    def stats(self) -> dict[str, Any]:
        """The reducer's, whose `steps` are rounds. It doesn't wait for an exchange, or count it."""
        return self.reducer.stats() if self._exchange is None else self._stats

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, at any step. It includes the weights that rounds exchange."""
        self._wait()
        self._replica.refresh()
        state = {
            "format": _FORMAT,
            "holder": self._holder(),
            "steps_in_round": self._steps_in_round,
            "has_stepped": self._inner.has_stepped,
            "status": int(self._status),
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
        steps = self._all_ranks.gather(lambda: self._check_state(state))
        if len(set(steps)) > 1:
            raise MismatchError(
                f"the ranks' states are {min(steps)} and {max(steps)} steps into a round; "
                "load one whole checkpoint"
            )
        self._all_ranks.gather(lambda: self.reducer.load_state_dict(state["hook"]))
        self._weights.load_state_dict(self._weights.check_state(state), self._replica.weights())
        self._steps_in_round = state["steps_in_round"]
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

    def _has_progress(self) -> bool:
        return self._steps_in_round > 0 or self._inner.has_stepped

    def _find_edits(self, is_final: bool = False) -> Edits:
        """The tensors that something other than training has written to."""
        self._replica.refresh()
        self._detector.follow(self._replica.parameters())
        self._inner.look_again()
        weights = self._replica.weights()
        if self._has_progress():
            self._detector.note_partial(self._weights.with_changed_placeholders(weights))
        else:
            self._detector.note_partial(self._weights.changed(weights))
        return self._detector.edits(is_final)

    def _start_status(self, own: _Status, edits: Edits | Exception) -> None:
        self._wait()
        if edits and not isinstance(edits, Exception):
            own |= _Status.HAS_EDITS
        if self._session.has_residual_under_momentum():
            own |= _Status.HAS_RESIDUAL_UNDER_MOMENTUM
        self._wait_for_status = self._peers.start_union(own)

    @torch.inference_mode(False)
    def _begin_round(self, edits: Edits | Exception, is_late: bool) -> None:
        self._steps_in_round, self._inner.has_stepped = 0, False
        self._stats = self.reducer.stats()

        def own_change() -> torch.Tensor:
            edited = or_raise(edits)
            # The hook may have been swapped.
            self._session.check_suits_rounds()
            return self._weights.begin_round(self._replica.weights(), edited, is_late)

        change = attempt(own_change)
        if isinstance(change, Exception):
            # The step that other ranks are about to take then fails with this error.
            self._session.in_stream_order(lambda: self._session.engine.reduce(change, 0))
        else:
            self._exchange = Handle(self._session.start(change, runs_ahead=self._overlap > 0))
        if not is_late and not isinstance(edits, Exception):
            self._apply_round(edits)

    def _end_round(self, is_final: bool = False) -> None:
        """Takes the result of an exchange that has run beside training, if there is one."""
        if self._weights.change is not None:
            self._apply_round(self._find_edits(is_final))

    @torch.inference_mode(False)
    def _apply_round(self, edits: Edits) -> None:
        self._wait()
        self._refuse_residual_under_momentum()
        weights = self._replica.weights()
        sources = self._find_sources(edits, trained=weights)
        # What was edited while the exchange ran is left as it is, for the next round to settle.
        waiting = {name for name in edits if name not in sources and not is_buffer(name)}
        if any(edits[name].is_load for name in waiting):
            waiting |= {name for name in weights if is_buffer(name)}
        trained = {name: each for name, each in weights.items() if name not in waiting}
        if self._copies:
            changes = self._weights.changes()
            by_index = dict(enumerate(changes[name] for name in self._trained))
            self._copies.equalize(by_index, self._model_device)
        is_finite = self._weights.is_change_finite()
        if is_finite:
            self._weights.end_round({name: trained[name] for name in trained.keys() - sources})
        else:
            self._weights.cancel_round()
            self._weights.reset({name: trained[name] for name in trained.keys() - sources})
        self._were_dropped.append(not is_finite)
        self._adopt(sources)
        if not is_finite:
            self._recover_from_dropped_round()

    def _end_without_round(self, edits: Edits) -> None:
        """No rank has trained, so there is nothing for the hook or the outer step."""
        sources, weights = self._find_sources(edits, trained={}), self._replica.weights()
        self._weights.reset({name: weights[name] for name in weights.keys() - sources})
        self._adopt(sources)

    def _find_sources(self, edits: Edits, trained: Tensors) -> dict[str, _settle.Source]:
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
            self._weights.cancel_round()
            self._inner.has_stepped = True
            self._session.forget(self._replica.weights())
            raise ConfigError(_round_reducer.RESIDUAL_REFUSAL)

    def _wait(self) -> None:
        if self._exchange is not None:
            self._exchange.wait()
            self._exchange = None
        if self._wait_for_status is not None:
            self._status, self._wait_for_status = _Status(self._wait_for_status()), None

    def _holder(self) -> str:
        """The global rank tells apart the shards, and the groups of a model-parallel job."""
        rank = dist.get_rank() if dist.is_initialized() else 0
        return f"rank {rank} with {self._session.rank_info.world_size} replicas"

    def _check_state(self, state: object) -> int:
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
        self._replica.refresh()
        self._weights.check_state(state)
        return cast(int, steps)


def _check_schedule(every: object, overlap: object) -> tuple[int, int]:
    steps = attempt(lambda: _arguments.count("every", every))
    if isinstance(steps, Exception) or steps == 0:
        raise UsageError(f"every must be a number of steps from 1, and is {every!r}")
    if isinstance(overlap, bool) or _arguments.count("overlap", overlap) > steps:
        raise UsageError(
            f"overlap must be a number of steps from 0 to every={steps}, and is {overlap!r}"
        )
    return steps, _arguments.count("overlap", overlap)


def _check_outer_step(lr: object, momentum: object) -> OuterSGD:
    if not isinstance(lr, Real) or not 0 < float(lr) < math.inf:
        raise UsageError(f"lr must be a positive number, and is {lr!r}")
    if not isinstance(momentum, Real) or not 0 <= float(momentum) < 1:
        raise UsageError(f"momentum must be at least 0 and under 1, and is {momentum!r}")
    return OuterSGD(float(lr), float(momentum))
