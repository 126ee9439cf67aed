"""How much of a result is taken when training has gone on without it."""

import math

from gradhook._local_sgd._schedule import Schedule
from gradhook._optimizer import LateShares, OuterSGD


class LateResults:
    def __init__(
        self, schedule: Schedule, outer: OuterSGD, inner_momentum: float, has_unbounded_steps: bool
    ) -> None:
        self._schedule, self._outer, self._inner_momentum = schedule, outer, inner_momentum
        self.pulls_partly = schedule.delay > 0 and (has_unbounded_steps or not schedule.streams)
        """A rank goes only part of the way to the mean, which keeps SGD from swinging."""

    def shares(self) -> LateShares:
        every, fragments = self._schedule.pace
        delay = math.ceil(every / fragments) if self._schedule.streams else self._schedule.delay
        late = LateShares.of(every, delay, self._outer, self._inner_momentum)
        return late if self.pulls_partly else LateShares(1.0, late.outer)
