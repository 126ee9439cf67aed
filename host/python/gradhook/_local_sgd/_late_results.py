"""How much of a result is taken when training has gone on without it."""

import math

from gradhook._local_sgd._schedule import Schedule
from gradhook._optimizer import LateShares, OuterSGD

# After so many steps, and half a round or more, a rank has undone much of its difference by itself.
_STALE_DELAY, _MOST_STALE_FRAGMENTS = 8, 2
_STALE_PULL = 0.5


class LateResults:
    def __init__(
        self, schedule: Schedule, outer: OuterSGD, inner_momentum: float, has_unbounded_steps: bool
    ) -> None:
        self._schedule, self._outer = schedule, outer
        self.inner = inner_momentum, has_unbounded_steps
        """What is known of the inner optimizers. All ranks must have the same."""

    @property
    def _may_swing(self) -> bool:
        schedule, (_, has_unbounded_steps) = self._schedule, self.inner
        return schedule.delay > 0 and (has_unbounded_steps or not schedule.streams)

    @property
    def pulls_partly(self) -> bool:
        """Whether a rank goes only part of the way to the mean. The pace may change that."""
        every, fragments = self._schedule.pace
        is_stale = fragments <= _MOST_STALE_FRAGMENTS and every >= _STALE_DELAY * fragments
        return self._may_swing or (self._schedule.streams and is_stale)

    def shares(self) -> LateShares:
        every, fragments = self._schedule.pace
        delay = math.ceil(every / fragments) if self._schedule.streams else self._schedule.delay
        late = LateShares.of(every, delay, self._outer, self.inner[0])
        if self._may_swing:
            return late
        return LateShares(_STALE_PULL if self.pulls_partly else 1.0, late.outer)
