"""Local steps, with an exchange of the weights' change every so often: DiLoCo through a hook."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, Literal

import torch
import torch.distributed as dist

from gradhook._comm._peers import Peers
from gradhook._comm._site import Site
from gradhook._common import _arguments
from gradhook._common._arguments import Keywords, Options, Path, Rules
from gradhook._common._optimizers import Optimizers
from gradhook._core import _catch_up
from gradhook._core._catch_up import Rejoined, Stateful
from gradhook._core._members import Members
from gradhook._errors import (
    CheckpointError,
    MismatchError,
    UsageError,
)
from gradhook._local_sgd import _pieces, _replica_groups
from gradhook._local_sgd._ddp_guard import DDPGuard
from gradhook._local_sgd._edits import EditDetector
from gradhook._local_sgd._exchanges import Exchanges
from gradhook._local_sgd._inner_optimizers import InnerOptimizers
from gradhook._local_sgd._late_results import LateResults
from gradhook._local_sgd._pacer import Pacer
from gradhook._local_sgd._replica import Replica, Tensors, is_buffer
from gradhook._local_sgd._replica_groups import Description
from gradhook._local_sgd._round_reducer import RoundReducer, RoundSession
from gradhook._local_sgd._rounds import Rounds
from gradhook._local_sgd._schedule import INCOMPLETE_STATE, Schedule
from gradhook._local_sgd._shared_weights import SharedWeights
from gradhook._local_sgd._step_count import StepCount
from gradhook._optimizer import OuterSGD
from gradhook._reducer import Reducer
from gradhook._tensor_parallel._copies import Copies
from gradhook._torch_compat import global_ranks, is_dcp_calling

_FORMAT = "gradhook.LocalSGD 2"
_FORMAT_1 = "gradhook.LocalSGD 1"


class LocalSGD:
    """Lets each rank train on its own, and averages the change of weights every `every` steps.

    Every rank makes one, for a plain or a `fully_shard` model, and calls `step()` after each step
    of `optimizer`. Making it gives all ranks the first rank's weights. Weights that are loaded
    later are exchanged exactly.

    With `stream`, one fragment of the model is on its way during each step, so that the link works
    all the time. `every="auto"` streams, and suits the rounds to the link as it measures it.
    The hook is `quantize` by default, which under `every="auto"` sends two bits and keeps a residual.

    `lr` and `momentum` are those of the outer step, with Nesterov momentum; by default a round
    gives the mean of the weights. With `overlap`, an exchange runs beside that many later steps.
    With `offload`, the shared weights, the hook's state and its work are in main memory. `group`
    has the ranks that hold the same weights or shard, which by default are found among all ranks.
    With `uneven`, a slow replica takes fewer steps in a round, and the others don't wait for it.
    An `elastic` one without `group` is made alone, and gets its peers from `rejoin`.
    The other arguments are those of `register`.
    """

    reducer: Reducer
    """It takes one step for each round. Use it for `swap`, `set_options`, `record` and the like."""

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: Optimizers,
        hook: Path | None = None,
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
        uneven: bool = False,
        elastic: bool = False,
    ) -> None:
        keywords = Keywords.from_arguments(locals())
        whole = _arguments.process_group(group, elastic)
        self._all_ranks = Peers(whole)

        schedule, outer, replica = self._all_ranks.agree(
            lambda: (
                Schedule(every, overlap, stream),
                _check_outer_step(lr, momentum),
                Replica(model),
            )
        )
        if hook is None:
            keywords = _with_default_hook(keywords, schedule, outer)
        flags = {"offload": bool(offload), "uneven": bool(uneven)}
        self._settings = schedule.settings() | flags | vars(outer)
        settings = self._settings | {"elastic": bool(elastic)}
        described = self._all_ranks.gather(
            lambda: _replica_groups.describe(replica, settings, optimizer)
        )
        ranks = [Description(*fields) for fields in described]
        groups = _replica_groups.partition(ranks, is_group_given=group is not None)
        if schedule.streams and (outer.lr, outer.momentum) != (1, 0):
            self._all_ranks.agree(replica.refuse_shared_memory)
        replicas = _replica_groups.own_group(groups, whole)
        peers = self._all_ranks if replicas is whole else Peers(replicas)
        weights = replica.weights()
        trained = [name for name in weights if not is_buffer(name)]
        model_device = next(iter(weights.values())).device
        device = torch.device("cpu") if offload else model_device

        hook_ranks = global_ranks().get(replicas, ())
        is_paced = schedule.is_automatic or uneven
        is_site_unknown = whole is None or group is not None
        self._ddp_guard, layers = self._all_ranks.agree(
            lambda: (
                DDPGuard(model, replicas, must_know_all=(is_paced or elastic) and is_site_unknown),
                Copies(model, trained, keywords, (), hook_ranks),
            )
        )
        site_groups = [*replica.site_groups(), *self._ddp_guard.site_groups(), *layers.groups()]
        site = Site(site_groups if is_paced or elastic else [])
        self._count = StepCount(schedule)
        pacer = Pacer(schedule, self._count, site, bool(uneven)) if is_paced else None
        copied = [{trained[index] for index in each} for each in layers.indices()]
        if schedule.is_automatic:
            (most,) = site.largest([max(each.elements for each in ranks)])
            schedule.suit(int(most))
        if pacer:
            pacer.connect(peers)
        pieces = _pieces.cut(replica.shapes, schedule.slices, copied)
        session = self._all_ranks.agree(
            lambda: RoundSession(replica, pieces, device, keywords, replicas, outer, schedule)
        )
        self.reducer, self._schedule = RoundReducer(session), schedule
        self._session, self._replica = session, replica
        tensors = replica.all_tensors()
        for name in _replica_groups.unequal_tensors(ranks, replica.shard):
            peers.broadcast(tensors[name])
        self._all_ranks.gather(lambda: layers.check_weights(model_device))

        def equalize(changes: Tensors) -> None:
            by_index = {at: changes[name] for at, name in enumerate(trained) if name in changes}
            layers.equalize(by_index, model_device)

        inner_momentum = max(each.inner_momentum for each in ranks)
        has_unbounded_steps = any(each.has_unbounded_steps for each in ranks)
        late = LateResults(schedule, outer, inner_momentum, has_unbounded_steps)
        detector = EditDetector(replica.parameters())
        shared = SharedWeights(weights, pieces, session, late)
        self._site = site if elastic else Site()
        members = self._make_members(self._site)
        self._exchanges = Exchanges(self._count, pacer, session, shared, peers, members)
        self._rounds = Rounds(
            schedule,
            self._count,
            pacer,
            replica,
            session,
            self._exchanges,
            shared,
            detector,
            InnerOptimizers(model, optimizer, detector),
            equalize if layers else None,
        )

    @property
    def every(self) -> int:
        """The steps in a round. With `every="auto"`, it changes."""
        return self._schedule.pace.every

    @property
    def steps(self) -> int:
        """Those that the job has taken, before this rank came too. The fastest replica counts."""
        return self._count.total

    def step(self) -> None:
        """Call it on all ranks after each step of the optimizer, even one that a scaler skipped."""
        self._check()
        self._rounds.step()

    def synchronize(self) -> None:
        """Ends the round now, so that all ranks have the same weights. Called on all ranks.

        A rank that comes early takes part in the others' rounds until they have come too.
        """
        self._check()
        self._rounds.synchronize()

    def rejoin(
        self, group: dist.ProcessGroup | None = None, state: Sequence[Stateful] = ()
    ) -> Rejoined:
        """Goes on among the ranks of `group`, which all call it, also after a `TransportError`.

        They hold the same weights or shard. An exchange that has not been applied is made again after
        the next step. Ranks that are behind get the weights, `steps`, and the objects in `state`.
        A rank with another model, hook or settings gets a `MismatchError`, and the others go on.
        """

        def facts() -> dict[str, str]:
            settings = {key: str(value) for key, value in self._settings.items()}
            own = {"the class": "LocalSGD", "state=": _catch_up.describe(state)}
            return own | settings | self._replica.facts()

        def join() -> Rejoined:
            link = self._session.connect(members)
            self._exchanges.leave()
            rejoined = self._session.rejoin(members, link, facts)
            self._all_ranks = self._session.peers
            self._rounds.join(self._session.peers, rejoined, state)
            return rejoined

        members = _arguments.process_group(group)
        try:
            return self._site.join_together(join, lambda: self.steps)
        except BaseException:
            self._exchanges.leave()
            raise

    def stats(self) -> dict[str, Any]:
        """The reducer's, whose `steps` are rounds. It doesn't wait for an exchange, or count it."""
        return self._rounds.stats()

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, at any step. It includes the weights that rounds exchange."""
        self._exchanges.wait()
        state = {"format": _FORMAT, "holder": self._holder(), **self._rounds.state_dict()}
        state["hook"] = self.reducer.state_dict()
        # DCP keeps one copy of each key for all ranks, and stores a tuple whole.
        return {self._key(): (state,)} if is_dcp_calling() else state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Called on all ranks, each with its own state. It also sets the model's weights."""
        self._exchanges.wait()
        if isinstance(state, Mapping) and isinstance(state.get(self._key()), tuple):
            (state,) = state[self._key()]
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
        self._rounds.load_state_dict(state, state["format"] == _FORMAT_1)
        if not self._session.has_group:
            self._rounds.end_loaded_exchange()

    def _make_members(self, site: Site) -> Members:
        return Members(site)

    def _check(self) -> None:
        self._session.check_has_group()
        self._ddp_guard.check()

    def _key(self) -> str:
        """The global rank tells apart the shards, and the groups of a model-parallel job."""
        rank = dist.get_rank() if dist.is_initialized() else 0
        if self._session.keywords.elastic:
            return f"rank {rank}, elastic"
        return f"rank {rank} with {self._session.rank_info.world_size} replicas"

    def _holder(self) -> str:
        if self._session.keywords.elastic:
            return f"an elastic rank with {self._replica.shard or 'the whole model'}"
        return self._key()

    def _check_state(self, state: object) -> tuple[int, ...]:
        if not isinstance(state, Mapping) or state.get("format") not in (_FORMAT, _FORMAT_1):
            raise CheckpointError("this is not what LocalSGD's state_dict() returned; load that")
        if state.get("holder") != self._holder():
            raise CheckpointError(
                f"the state is that of {state.get('holder')}, and this is {self._holder()}; give "
                "each rank its own. For another number of ranks, call synchronize() before you "
                "save the model, and start a new LocalSGD from those weights"
            )
        if not isinstance(state.get("hook"), Mapping):
            raise CheckpointError(INCOMPLETE_STATE)
        return self._rounds.check_state(state, state["format"] == _FORMAT_1)


def _with_default_hook(keywords: Keywords, schedule: Schedule, outer: OuterSGD) -> Keywords:
    """Where the link sets the length, rounds half as long gain more than the fewer bits lose."""
    # Outer momentum diverges with a residual.
    if schedule.is_automatic and keywords.options is None and not outer.momentum:
        keywords = keywords._replace(options={"format": "int2", "use_error_feedback": True})
    return keywords._replace(hook="quantize")


def _check_outer_step(lr: object, momentum: object) -> OuterSGD:
    if not isinstance(lr, Real) or not 0 < float(lr) < math.inf:
        raise UsageError(f"lr must be a positive number, and is {lr!r}")
    if not isinstance(momentum, Real) or not 0 <= float(momentum) < 1:
        raise UsageError(f"momentum must be at least 0 and under 1, and is {momentum!r}")
    return OuterSGD(float(lr), float(momentum))
