"""The reducer of `LocalSGD`, whose steps are rounds and whose input is a change of weights."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from gradhook import _native
from gradhook._common._specs import ParameterSpec
from gradhook._core import _state
from gradhook._core._session import Model
from gradhook._errors import ConfigError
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
    _reduces_gradients = False

    def __init__(
        self,
        *arguments: Any,
        aliases: Mapping[str, tuple[str, ...]],
        outer: OuterSGD,
        overlaps: bool,
        **keywords: Any,
    ) -> None:
        self._aliases, self._outer, self._must_overlap = aliases, outer, overlaps
        keywords["optimizer"] = outer
        super().__init__(*arguments, **keywords)

    def _prepare(
        self, model: Model, *arguments: Any, **keywords: Any
    ) -> tuple[_native.Policy, list[ParameterSpec]]:
        named = [
            each._replace(aliases=self._aliases.get(each.name, ())) for each in model.parameters
        ]
        return super()._prepare(model._replace(parameters=named), *arguments, **keywords)

    def _check_suits_rounds(self, every: int) -> None:
        claims = json.loads(self._engine.claims())
        if claims["rescales"] and self._outer.lr == 1:
            raise ConfigError(
                "this hook's result is not meant to have the size of the mean, and LocalSGD would "
                "take it as the change of weights; set lr to suit it, or use another hook"
            )
        if (rounds := claims["first_compressed_step"]) > _LONGEST_WARM_UP:
            self._momentum.warn_once(
                "under LocalSGD a hook's steps are rounds, so this one compresses nothing for "
                f"{rounds} rounds, or {rounds * every} steps; lower its warm-up, which for "
                "PowerSGD is start_powerSGD_iter"
            )

    def _has_residual_under_momentum(self) -> bool:
        """A hook makes its residual only when it needs it. One from a swap is on its way out."""
        return bool(self._outer.momentum) and self._engine.has_large_residual()

    def _forget(self, names: Collection[str]) -> None:
        """On all ranks. Zeroes these parameters' state, from which any hook can go on."""
        if not self._engine.holds_anywhere("a load of weights", self._engine.has_state()):
            return
        state = _state.take(self._engine)
        for key, slot in json.loads(state["gradhook"])["slots"].items():
            is_named = isinstance(slot["owner"], dict) and slot["owner"].get("parameter") in names
            if is_named and key in state and state[key].is_floating_point():
                state[key].zero_()
        self.load_state_dict(state)
