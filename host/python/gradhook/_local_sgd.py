"""Local steps, with an exchange of the weights' change every so often: DiLoCo through a hook."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, cast

import torch
import torch.distributed as dist

from gradhook import _arguments, _dcp, _replica_groups
from gradhook._arguments import Options, Path, Rules
from gradhook._errors import CheckpointError, MismatchError, UsageError, attempt
from gradhook._momentum import Optimizers
from gradhook._optimizer import BeforeFirstStep, OuterSGD
from gradhook._peers import Peers
from gradhook._reducer import Handle, Reducer
from gradhook._replica import BUFFER_PREFIX, Replica, is_buffer
from gradhook._replica_groups import Description
from gradhook._shared_weights import SharedWeights

_FORMAT = "gradhook.LocalSGD 1"
# A warm-up of more rounds than this was probably meant as steps.
_LONGEST_WARM_UP = 10

_logger = logging.getLogger("gradhook")


class _OverlappingReducer(Reducer):
    _must_overlap = True


class LocalSGD:
    """Lets each rank train on its own, and averages the change of weights every `every` steps.

    Every rank makes one, for a plain or a `fully_shard` model, and calls `step()` after each step
    of `optimizer`. Making it gives all ranks the first rank's weights.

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
    ) -> None:
        if not isinstance(group, dist.ProcessGroup | None):
            raise UsageError(f"group must be a process group that this rank is in, not {group!r}")
        whole = dist.group.WORLD if group is None and dist.is_initialized() else group
        self._peers = Peers(whole)

        def describe() -> Description:
            self._every, self._overlap = _check_schedule(every, overlap)
            self._outer = _check_outer_step(lr, momentum)
            self._replica = Replica(model, optimizer)
            settings = {"every": self._every, "overlap": self._overlap, "offload": bool(offload)}
            return _replica_groups.describe(self._replica, settings | vars(self._outer))

        ranks = [Description(*fields) for fields in self._peers.gather(describe)]
        groups = _replica_groups.partition(ranks, is_group_given=group is not None)
        replicas = _replica_groups.own_group(groups, whole)
        weights = self._replica.weights()
        device = torch.device("cpu") if offload else next(iter(weights.values())).device

        def make_reducer() -> None:
            patterns = [exclude] if isinstance(exclude, str) else [*(exclude or ())]
            self.reducer = (_OverlappingReducer if self._overlap else Reducer)(
                {name: weight.shape for name, weight in weights.items()},
                hook,
                options,
                replicas,
                optimizer=cast(Any, self._outer),
                on_failure=on_failure,
                exclude=patterns + [f"{BUFFER_PREFIX}*"] * any(map(is_buffer, weights)),
                seed=seed,
                device=device,
                between=between,
                ranks_per_node=ranks_per_node,
                rules=rules,
                measure_every=measure_every,
            )
            self._check_claims()

        self._peers.gather(make_reducer)
        self._copy_from_first_rank(
            _replica_groups.unequal_tensors(ranks, self._replica.shard), replicas, whole
        )
        self._weights = SharedWeights(weights, self._outer, device)
        self._steps_in_round = 0
        self._exchange: Handle | None = None
        self._stats = self.reducer.stats()
        self._first_step = BeforeFirstStep(optimizer, self._check_first_weights)

    def step(self) -> None:
        """Call it on all ranks after each step of the optimizer, even one that a scaler skipped."""
        self._steps_in_round += 1
        if self._steps_in_round >= self._overlap:
            self._end_round()
        if self._steps_in_round >= self._every:
            self._begin_round(overlaps=self._overlap > 0)

    def synchronize(self) -> None:
        """Ends the round now, so that all ranks have the same weights. Called on all ranks."""
        self._end_round()
        # An error counts as a difference, so that the round raises it on all ranks.
        differs = self._steps_in_round or attempt(
            lambda: self._weights.differ(self._replica.weights())
        )
        if self.reducer._engine.holds_anywhere("synchronize()", bool(differs)):
            self._begin_round(overlaps=False)

    def stats(self) -> dict[str, Any]:
        """The reducer's, whose `steps` are rounds. It doesn't wait for an exchange, or count it."""
        return self.reducer.stats() if self._exchange is None else self._stats

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, at any step. It includes the weights that rounds exchange."""
        self._wait()
        state = {
            "format": _FORMAT,
            "holder": self._holder(),
            "steps_in_round": self._steps_in_round,
            "hook": self.reducer.state_dict(),
            **self._weights.state_dict(self._replica.weights()),
        }
        # DCP keeps one copy of each key for all ranks, and stores a tuple whole.
        return {self._holder(): (state,)} if _dcp.is_calling() else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Called on all ranks, each with its own state. It also sets the model's weights."""
        self._wait()
        if isinstance(state, Mapping) and isinstance(state.get(self._holder()), tuple):
            (state,) = state[self._holder()]
        steps = self._peers.gather(lambda: self._check_state(state))
        if len(set(steps)) > 1:
            raise MismatchError(
                f"the ranks' states are {min(steps)} and {max(steps)} steps into a round; "
                "load one whole checkpoint"
            )
        self._peers.gather(lambda: self.reducer.load_state_dict(state["hook"]))
        self._weights.load_state_dict(state, self._replica.weights())
        self._steps_in_round = state["steps_in_round"]
        self._first_step.cancel()

    def _begin_round(self, overlaps: bool) -> None:
        self._steps_in_round, self._stats = 0, self.reducer.stats()
        self._first_step.cancel()
        # The hook may have been swapped.
        self._check_claims()
        change = attempt(lambda: self._weights.begin_round(self._replica.weights(), overlaps))
        if isinstance(change, Exception):
            # The step that other ranks are about to take then fails with this error.
            self.reducer._in_order(lambda: self.reducer._engine.reduce(change, 0))
        else:
            self._exchange = self.reducer._start(change, runs_ahead=self._overlap > 0)
        if not overlaps:
            self._end_round()

    def _end_round(self) -> None:
        if self._weights.change is None:
            return
        self._wait()
        if not self._weights.end_round(self._replica.weights()):
            _logger.warning(
                "a rank's weights were not finite, so this round is dropped, and all ranks go back "
                "to the weights from before it; if that repeats, look at each rank's loss and "
                "optimizer state"
            )

    def _wait(self) -> None:
        if self._exchange is not None:
            self._exchange.wait()
            self._exchange = None

    def _check_first_weights(self) -> None:
        """Only until the optimizer has moved the weights can a load be told from training."""
        weights = self._replica.weights().items()
        if self._weights.differ({name: each for name, each in weights if not is_buffer(name)}):
            _logger.warning(
                "the model's weights were loaded or changed after LocalSGD was made, so the first "
                "round will compress that difference as if it were training, which can ruin them; "
                "make LocalSGD afterwards, or load its own state too"
            )

    def _copy_from_first_rank(self, names: list[str], replicas: Any, whole: Any) -> None:
        if names:
            # Kept, since a rank that hung up at once could fail one that is still receiving.
            self._replica_peers = self._peers if replicas is whole else Peers(replicas)
            tensors = self._replica.all_tensors()
            for name in names:
                self._replica_peers.broadcast(tensors[name])

    def _check_claims(self) -> None:
        claims, warn = json.loads(self.reducer._engine.claims()), self.reducer._momentum.warn_once
        if (rounds := claims["first_compressed_step"]) > _LONGEST_WARM_UP:
            warn(
                "under LocalSGD a hook's steps are rounds, so this one compresses nothing for "
                f"{rounds} rounds, or {rounds * self._every} steps; lower its warm-up, which for "
                "PowerSGD is start_powerSGD_iter"
            )
        if claims["rescales"]:
            warn(
                "this hook's result is not meant to have the size of the mean, and LocalSGD takes "
                "it as the change of weights; set lr to suit it, or use another hook"
            )

    def _holder(self) -> str:
        """The global rank tells apart the shards, and the groups of a model-parallel job."""
        rank = dist.get_rank() if dist.is_initialized() else 0
        return f"rank {rank} with {self.reducer._place.world_size} replicas"

    def _check_state(self, state: object) -> int:
        if not isinstance(state, Mapping) or state.get("format") != _FORMAT:
            raise CheckpointError("this is not what LocalSGD's state_dict() returned; load that")
        if state.get("holder") != self._holder():
            raise CheckpointError(
                f"the state is that of {state.get('holder')}, and this is {self._holder()}; give "
                "each rank its own. For another number of ranks, call synchronize() before you "
                "save the model, and start a new LocalSGD from those weights"
            )
        steps = state.get("steps_in_round")
        if not isinstance(steps, int) or "hook" not in state:
            raise CheckpointError("a part of the state is missing; load it as it was saved")
        self._replica.weights()
        self._weights.check_state(state)
        return steps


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
