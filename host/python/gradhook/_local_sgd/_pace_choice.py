"""The policy of `every="auto"`: the pace that reaches a loss soonest on a measured link."""

import math
from typing import NamedTuple

from gradhook._local_sgd._schedule import Pace

# How many more steps a loss takes, for each step of a round's length and of a result's delay.
_COST_OF_LENGTH, _COST_OF_DELAY = 0.012, 0.036
# The rest absorbs the link's and the steps' jitter.
_BUSY_SHARE = 0.85
# Shorter rounds gain less in loss than the hook's own work costs.
_SHORTEST_ROUND = 4
# A pace stays unless another saves so much time, and the link is slower, or this much faster.
_WORTH_A_CHANGE, _FASTER_LINK = 1.05, 1.3


class Link(NamedTuple):
    """In units of a step's compute."""

    latency: float
    """Of one exchange, whatever its size."""
    transfer: float
    """Of the whole model."""


class PaceChoice:
    def __init__(self, slices: int, streams: bool) -> None:
        self._slices, self._streams = slices, streams
        self.chosen_on: Link | None = None
        """The link that the current pace was chosen for."""

    def next_pace(self, current: Pace, link: Link) -> Pace:
        best = self.best_pace(link)
        if self.chosen_on is not None:
            gain = self._time_to_loss(current, link) / self._time_to_loss(best, link)
            then, now = (self.exchange(each, current.fragments) for each in (self.chosen_on, link))
            if gain < _WORTH_A_CHANGE or now <= then <= now * _FASTER_LINK:
                return current
        self.chosen_on = link
        return best

    def best_pace(self, link: Link) -> Pace:
        if not self._streams:
            every = round(math.sqrt(self.exchange(link, 1) / _COST_OF_LENGTH))
            return Pace(max(every, _SHORTEST_ROUND))
        busier, candidates = Link(link.latency / _BUSY_SHARE, link.transfer / _BUSY_SHARE), set()
        for size in range(1, self._slices + 1):
            fragments = math.ceil(self._slices / size)
            gap, least = self.exchange(busier, fragments), math.ceil(_SHORTEST_ROUND / fragments)
            for whole_gap in math.floor(gap), math.ceil(gap):
                candidates.add(Pace(fragments * max(whole_gap, least), fragments))
        return min(sorted(candidates), key=lambda pace: self._time_to_loss(pace, busier))

    def exchange(self, link: Link, fragments: int) -> float:
        """The time of the largest fragment."""
        return link.latency + link.transfer * math.ceil(self._slices / fragments) / self._slices

    def _time_to_loss(self, pace: Pace, link: Link) -> float:
        """As a multiple of that on an unlimited link."""
        gap = pace.every // pace.fragments
        busy, steps = self.exchange(link, pace.fragments) / gap, 1 + _COST_OF_LENGTH * pace.every
        return (
            (steps + _COST_OF_DELAY * gap) * max(busy, 1) if self._streams else steps * (1 + busy)
        )
