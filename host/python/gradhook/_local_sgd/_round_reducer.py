"""The reducer of `LocalSGD`, whose steps are rounds and whose input is a change of weights."""

from collections.abc import Collection
from typing import Any

import torch

from gradhook._comm import _cuda
from gradhook._common._arguments import Keywords, patterns
from gradhook._common._specs import ParameterSpec
from gradhook._core import _state
from gradhook._core._flat_session import FlatSession
from gradhook._core._session import ModelInfo
from gradhook._errors import ConfigError
from gradhook._local_sgd._replica import BUFFER_PREFIX, Replica, is_buffer
from gradhook._optimizer import OuterSGD
from gradhook._reducer import Reducer

# A warm-up of more rounds than this was probably meant as steps.
_LONGEST_WARM_UP = 10

RESIDUAL_REFUSAL = (
    "the hook keeps a residual, which delays part of each round's change, and outer momentum makes "
    "training diverge on such delays; leave out LocalSGD's momentum, or use a hook without a large "
    "residual, such as quantize or int8. This round has not been applied"
)


class RoundReducer(Reducer):
    def __init__(self, session: FlatSession) -> None:
        self._session = session


class RoundSession(FlatSession):
    def __init__(
        self,
        replica: Replica,
        device: torch.device,
        keywords: Keywords,
        group: Any,
        outer: OuterSGD,
        every: int,
        overlaps: bool,
    ) -> None:
        self._outer, self._every, self._must_overlap = outer, every, overlaps
        specs = [
            ParameterSpec(name, tuple(weight.shape), "f32", aliases=replica.aliases.get(name, ()))
            for name, weight in replica.weights().items()
        ]
        buffers = [f"{BUFFER_PREFIX}*"] * any(is_buffer(each.name) for each in specs)
        own = keywords._replace(optimizer=outer, exclude=patterns(keywords.exclude or ()) + buffers)
        super().__init__(lambda: ModelInfo(specs, _cuda.resolve(device)), own, group)
        self.check_suits_rounds()

    def check_suits_rounds(self) -> None:
        claims = self.claims()
        if claims["rescales"] and self._outer.lr == 1:
            raise ConfigError(
                "this hook's result is not meant to have the size of the mean, and LocalSGD would "
                "take it as the change of weights; set lr to suit it, or use another hook"
            )
        if (rounds := claims["first_compressed_step"]) > _LONGEST_WARM_UP:
            self.warn_once(
                "under LocalSGD a hook's steps are rounds, so this one compresses nothing for "
                f"{rounds} rounds, or {rounds * self._every} steps; lower its warm-up, which for "
                "PowerSGD is start_powerSGD_iter"
            )

    def has_residual_under_momentum(self) -> bool:
        """A hook makes its residual only when it needs it. One from a swap is on its way out."""
        return bool(self._outer.momentum) and self.engine.has_large_residual()

    def forget(self, names: Collection[str]) -> None:
        """On all ranks. Zeroes these parameters' state, from which any hook can go on."""
        if not self.engine.holds_anywhere("a load of weights", self.engine.has_state()):
            return
        state = _state.take(self.engine)
        for key, slot in _state.header(state)["slots"].items():
            is_named = isinstance(slot["owner"], dict) and slot["owner"].get("parameter") in names
            if is_named and key in state and state[key].is_floating_point():
                state[key].zero_()
        self.load_state_dict(state)

    def _find_scaler(self) -> None:
        return None
