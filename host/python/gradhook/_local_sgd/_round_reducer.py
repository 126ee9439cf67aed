"""The reducer of `LocalSGD`, whose steps are rounds and whose input is a change of weights."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from gradhook._comm import _cuda
from gradhook._common._arguments import Keywords, patterns
from gradhook._common._specs import ParameterSpec
from gradhook._core import _state
from gradhook._core._rejoining_session import RejoiningSession
from gradhook._core._session import ModelInfo, parse_stats
from gradhook._errors import ConfigError, UsageError
from gradhook._local_sgd._pieces import Piece
from gradhook._local_sgd._replica import BUFFER_PREFIX, Replica, is_buffer
from gradhook._local_sgd._schedule import Schedule
from gradhook._optimizer import OuterSGD
from gradhook._reducer import Handle, Reducer

# A warm-up of more rounds than this was probably meant as steps.
_LONGEST_WARM_UP = 10

RESIDUAL_REFUSAL = (
    "the hook keeps a residual, which delays part of each round's change, and outer momentum makes "
    "training diverge on such delays; leave out LocalSGD's momentum, or use a hook without a large "
    "residual, such as quantize or int8. This round has not been applied"
)


class RoundReducer(Reducer):
    def __init__(self, session: RejoiningSession) -> None:
        self._session = session

    def rejoin(self, group: Any = None, state: object = ()) -> NoReturn:
        raise UsageError("the weights must follow too; call rejoin on the LocalSGD itself")


class Traffic(NamedTuple):
    """Of one exchange, apart from its header."""

    seconds: float
    messages: int


class RoundSession(RejoiningSession):
    def __init__(
        self,
        replica: Replica,
        pieces: Sequence[Piece],
        device: torch.device,
        keywords: Keywords,
        group: Any,
        outer: OuterSGD,
        schedule: Schedule,
    ) -> None:
        self._pieces, self.outer, self._schedule = pieces, outer, schedule
        self._must_overlap = schedule.delay > 0

        def spec(piece: Piece) -> ParameterSpec:
            """Rules and exclusions find a piece by its tensor's names."""
            whole = () if piece.name == piece.tensor else (piece.tensor,)
            aliases = (*whole, *replica.aliases.get(piece.tensor, ()))
            return ParameterSpec(piece.name, piece.shape, "f32", aliases=aliases)

        specs = list(map(spec, pieces))
        buffers = [f"{BUFFER_PREFIX}*"] * any(is_buffer(each.name) for each in specs)
        own = keywords._replace(optimizer=outer, exclude=patterns(keywords.exclude or ()) + buffers)
        super().__init__(lambda: ModelInfo(specs, _cuda.resolve(device)), own, group, True)
        self._suitable_policy: object = None
        self._stats_before = self.engine.stats()
        self._events: list[torch.cuda.Event] = []
        self.check_suits_rounds()
        self.continue_round()

    def start_exchange(self, change: torch.Tensor, slices: range) -> Handle:
        indices = [at for at, piece in enumerate(self._pieces) if piece.slice in slices]
        self._clock.read()
        self._stats_before, self._events = self.engine.stats(), []
        if not indices:
            return Handle(lambda: None)
        # Over NCCL the host only enqueues, so its own clock says nothing of the link.
        is_timed = self.gpu and self.gpu.route != "gloo" and self._schedule.is_automatic
        gpu = self.gpu if is_timed else None
        self._events += [gpu.timestamp()] if gpu else []
        handle = Handle(self.start(change, self._must_overlap, indices))
        if gpu:
            with gpu.on_stream():
                self._events.append(gpu.timestamp())
        return handle

    def stats_before_exchange(self) -> dict[str, Any]:
        return parse_stats(*self._stats_before)

    def last_traffic(self) -> Traffic:
        """Once the last exchange has ended, on a GPU too."""
        before, now = self.stats_before_exchange(), self.stats()
        stages = "communicate", "compute"
        seconds = sum(now["seconds"][stage] - before["seconds"][stage] for stage in stages)
        if self._events and all(event.query() for event in self._events):
            seconds = self._events[0].elapsed_time(self._events[1]) / 1000
        return Traffic(seconds, now["messages"] - before["messages"])

    def continue_round(self) -> None:
        """Tells the host how far a streamed round has come, so that the hook's step is a round."""
        if self._schedule.streams:
            next_slice = self._schedule.next_slice
            done = [at for at, piece in enumerate(self._pieces) if piece.slice < next_slice]
            self.engine.continue_step(done)

    def check_suits_rounds(self) -> None:
        if self._suitable_policy is self.policy:
            return
        claims = self.claims()
        if claims["rescales"] and self.outer.lr == 1:
            raise ConfigError(
                "this hook's result is not meant to have the size of the mean, and LocalSGD would "
                "take it as the change of weights; set lr to suit it, or use another hook"
            )
        if (rounds := claims["first_compressed_step"]) > _LONGEST_WARM_UP:
            self.warn_once(
                "under LocalSGD a hook's steps are rounds, so this one compresses nothing for "
                f"{rounds} rounds, or {rounds * self._schedule.pace.every} steps; lower its "
                "warm-up, which for PowerSGD is start_powerSGD_iter"
            )
        self._suitable_policy = self.policy

    def has_residual_under_momentum(self) -> bool:
        """A hook makes its residual only when it needs it. One from a swap is on its way out."""
        return bool(self.outer.momentum) and self.engine.has_large_residual()

    def forget(self, tensors: Collection[str]) -> None:
        """On all ranks. Zeroes these parameters' state, from which any hook can go on."""
        if not self.engine.holds_anywhere("a load of weights", self.engine.has_state()):
            return
        state = _state.take(self.engine)
        names = {piece.name for piece in self._pieces if piece.tensor in tensors}
        for key, slot in _state.header(state)["slots"].items():
            is_named = isinstance(slot["owner"], dict) and slot["owner"].get("parameter") in names
            if is_named and key in state and state[key].is_floating_point():
                state[key].zero_()
        self.load_state_dict(state)

    def _find_scaler(self) -> None:
        return None
