"""Which part of the model goes after which step. All ranks make the same exchanges in one order."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from gradhook._common import _arguments
from gradhook._errors import CheckpointError, UsageError, attempt

# Each piece has scales and passes of its own, so there are few, and where the choice is ours none is
# smaller than a tile. Multiples of 12 can be grouped evenly in many ways.
_FEWEST_SLICES, _MOST_SLICES, _SMALLEST_SLICE = 12, 60, 128 * 128

INCOMPLETE_STATE = "a part of the state is missing; load it as it was saved"


class Pace(NamedTuple):
    every: int
    fragments: int = 1


# A first guess, which wastes a few steps' time on a very slow link.
_FIRST_PACE = Pace(_FEWEST_SLICES, _FEWEST_SLICES)


class Schedule:
    """A round that doesn't stream has one fragment."""

    def __init__(self, every: object, overlap: object, stream: object) -> None:
        self.is_automatic = isinstance(every, str) and every == "auto"
        if not isinstance(stream, bool | None):
            raise UsageError(f"stream must be True or False, and is {stream!r}")
        self.streams = self.is_automatic if stream is None else stream
        if self.is_automatic and overlap != 0:
            raise UsageError('every="auto" chooses how long to wait; leave out overlap')
        steps = _FIRST_PACE.every if self.is_automatic else _check_every(every)
        self._overlap = _check_overlap(overlap, steps)
        gap = max(self._overlap, math.ceil(steps / _MOST_SLICES)) if self.streams else steps
        self.pace = Pace(steps, steps // gap)
        self.slices, self.next_slice = self.pace.fragments, 0

    def suit(self, elements: int) -> None:
        """Slices a model of this size finely enough for any pace that may be chosen."""
        if self.streams:
            dozens = max(elements // (_FEWEST_SLICES * _SMALLEST_SLICE), 1)
            self.slices = min(_FEWEST_SLICES * dozens, _MOST_SLICES)

    def settings(self) -> dict[str, object]:
        every = "auto" if self.is_automatic else self.pace.every
        return {"every": every, "overlap": self._overlap, "stream": self.streams}

    @property
    def gap(self) -> int:
        """Steps from the start of the last exchange to that of the next."""
        (every, fragments), fragment = self.pace, self._next_fragment()
        return (fragment + 1) * every // fragments - fragment * every // fragments

    @property
    def delay(self) -> int:
        """Steps from the start of the last exchange to its result."""
        return self.gap if self.streams else self._overlap

    def next_slices(self) -> range:
        end = (self._next_fragment() + 1) * self.slices // self.pace.fragments
        return range(self.next_slice, end)

    def is_next_last(self) -> bool:
        return self._next_fragment() + 1 == self.pace.fragments

    def advance(self) -> None:
        self.next_slice = self.next_slices().stop % self.slices

    def state_dict(self) -> dict[str, Any]:
        kept = {"streams": self.streams, "slices": self.slices, "next_slice": self.next_slice}
        return kept | {"pace": tuple(self.pace)}

    def check_state(self, state: object) -> tuple[int, Pace]:
        """Returns the next slice and the pace. Older states, which never streamed, have none."""
        if state is None:
            state = {"streams": False, "slices": 1, "next_slice": 0, "pace": self.pace}
        if not isinstance(state, Mapping) or not state.keys() >= self.state_dict().keys():
            raise CheckpointError(INCOMPLETE_STATE)
        if (state["streams"], state["slices"]) != (self.streams, self.slices):
            raise CheckpointError(
                f"the state's rounds {_describe(state['streams'], state['slices'])}, and these "
                f"{_describe(self.streams, self.slices)}; give LocalSGD the same every, overlap and "
                "stream. To change them, call synchronize() before you save the model, and start a "
                "new LocalSGD from those weights"
            )
        return state["next_slice"], Pace(*state["pace"]) if self.is_automatic else self.pace

    def load_state_dict(self, state: object) -> None:
        self.next_slice, self.pace = self.check_state(state)

    def _next_fragment(self) -> int:
        """After a change of pace, that which holds the next slice."""
        return ((self.next_slice + 1) * self.pace.fragments - 1) // self.slices


def _describe(streams: bool, slices: int) -> str:
    return f"stream in {slices} parts" if streams else "don't stream"


def _check_every(every: object) -> int:
    steps = attempt(lambda: _arguments.count("every", every))
    if isinstance(steps, Exception) or steps == 0:
        raise UsageError(f'every must be a number of steps from 1, or "auto", and is {every!r}')
    return steps


def _check_overlap(overlap: object, every: int) -> int:
    if isinstance(overlap, bool) or _arguments.count("overlap", overlap) > every:
        raise UsageError(
            f"overlap must be a number of steps from 0 to every={every}, and is {overlap!r}"
        )
    return _arguments.count("overlap", overlap)
