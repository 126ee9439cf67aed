"""The policy of `every="auto"`: the pace that reaches a loss soonest on a measured link."""

import math
from typing import NamedTuple

from gradhook._local_sgd._schedule import MOST_SLICES, Pace

# How many more steps a loss takes, for each step of a round's length and of a result's delay.
_COST_OF_LENGTH, _COST_OF_DELAY = 0.012, 0.036
# The rest absorbs the link's and the steps' jitter.
_BUSY_SHARE = 0.85
# Shorter rounds gain less in loss than the hook's own work costs.
_SHORTEST_ROUND = 4
# A pace stays until the link has changed by this factor, or another would save this share of time
# that the steps now wait.
_NEW_LINK, _WORTH_A_CHANGE = 1.3, 1.05


class Link(NamedTuple):
    """In units of a step's compute."""

    latency: float
    """Of one exchange, whatever its size."""
    transfer: float
    """Of the whole model."""

    def exchange(self, fragments: int) -> float:
        """Of the largest fragment."""
        return self.latency + self.transfer * math.ceil(MOST_SLICES / fragments) / MOST_SLICES


def best_pace(link: Link, streams: bool) -> Pace:
    if not streams:
        every = round(math.sqrt(link.exchange(1) / _COST_OF_LENGTH))
        return Pace(max(every, _SHORTEST_ROUND))
    candidates = []
    for fragments in sorted({math.ceil(MOST_SLICES / size) for size in range(1, MOST_SLICES + 1)}):
        gap, least = link.exchange(fragments) / _BUSY_SHARE, math.ceil(_SHORTEST_ROUND / fragments)
        gaps = {max(math.floor(gap), least), max(math.ceil(gap), least)}
        candidates += [Pace(fragments * each, fragments) for each in sorted(gaps)]
    busier = Link(link.latency / _BUSY_SHARE, link.transfer / _BUSY_SHARE)
    return min(candidates, key=lambda pace: _time_to_loss(pace, busier, streams))


def next_pace(current: Pace, chosen_on: Link | None, link: Link, streams: bool) -> Pace:
    """`chosen_on` is the link that `current` was chosen for."""
    best = best_pace(link, streams)
    if chosen_on is None:
        return best
    gain = _time_to_loss(current, link, streams) / _time_to_loss(best, link, streams)
    then, now = (each.exchange(current.fragments) for each in (chosen_on, link))
    may_change = best.every > current.every or now * _NEW_LINK < then
    return best if may_change and gain > _WORTH_A_CHANGE else current


def _time_to_loss(pace: Pace, link: Link, streams: bool) -> float:
    """As a multiple of that on an unlimited link."""
    gap = pace.every // pace.fragments
    busy = link.exchange(pace.fragments) / gap
    steps = 1 + _COST_OF_LENGTH * pace.every + (_COST_OF_DELAY * gap if streams else 0)
    return steps * (max(busy, 1) if streams else 1 + busy)
