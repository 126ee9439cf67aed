"""How many steps a method needs for a loss, from runs of other lengths.

Over a short range, loss falls in a straight line with the logarithm of the steps. A `slope` is that
fall for each unit of the logarithm.
"""

import math
from dataclasses import dataclass

# An answer is between two runs whose lengths are at most this far apart,
WIDEST_BRACKET = 1.5
# or this near to one run's length.
FARTHEST_EXTRAPOLATION = 1.1
# Before it is settled, a method is credited with this much less of the way that it has to go.
BENEFIT_OF_THE_DOUBT = 0.25

Losses = dict[int, float]
"""By the steps of each run."""


@dataclass(frozen=True)
class Steps:
    count: float
    """If it isn't settled, an optimistic guess, which only decides what to run."""
    is_settled: bool = False
    too_few: int = 0
    """The longest run that fell short."""
    next_run: int | None = None
    """None if it is settled, or has not arrived within the cap."""


def slope_near(losses: Losses, target: float) -> float | None:
    """From the run nearest to the target, and the next that is far enough from it to tell."""
    order = sorted(
        (n for n in losses if losses[n] < math.inf), key=lambda n: abs(losses[n] - target)
    )
    for other in order[1:]:
        distance = math.log(other / order[0])
        if abs(distance) > math.log(FARTHEST_EXTRAPOLATION):
            slope = (losses[order[0]] - losses[other]) / distance
            return slope if slope > 0 else None
    return None


def steps_needed(losses: Losses, target: float, slope: float, cap: int) -> Steps:
    """`losses` has at least one run."""
    enough = min((n for n, loss in losses.items() if loss <= target), default=math.inf)
    too_few = max((n for n in losses if n < enough), default=0)
    if too_few and not losses[too_few] < math.inf:
        # It has diverged.
        return Steps(math.inf, too_few=too_few)

    if too_few and enough in losses:
        share = (losses[too_few] - target) / (losses[too_few] - losses[enough])
        ratio = enough / too_few
        count = too_few * ratio**share
        is_near = min(count / too_few, enough / count) <= FARTHEST_EXTRAPOLATION
        if is_near or ratio <= WIDEST_BRACKET or enough - too_few == 1:
            return Steps(count, True, too_few)
        hopeful = too_few * ratio ** (share * (1 - BENEFIT_OF_THE_DOUBT))
        return Steps(hopeful, False, too_few, min(max(round(count), too_few + 1), enough - 1))

    nearest = too_few or enough
    # Kept within what a float's exponential can hold.
    way = min((losses[nearest] - target) / slope, 100)
    count = nearest * math.exp(way)
    next_run = max(1, round(min(count, cap)))
    if abs(way) <= math.log(FARTHEST_EXTRAPOLATION) or (next_run == nearest and count <= cap):
        return Steps(count, True, too_few)
    hopeful = count * math.exp(-BENEFIT_OF_THE_DOUBT * abs(way))
    return Steps(hopeful, False, too_few, next_run if too_few < cap else None)
