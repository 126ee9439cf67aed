"""Times the steps and the link, for `every="auto"` and `uneven`. All ranks act on that together."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradhook._comm._peers import Peers
from gradhook._comm._site import Site
from gradhook._errors import log
from gradhook._local_sgd._pace_choice import Link, PaceChoice
from gradhook._local_sgd._round_reducer import Traffic
from gradhook._local_sgd._schedule import Schedule
from gradhook._local_sgd._step_count import StepCount

# Ranks compare their timings after so many steps.
_FIRST_WINDOW, _WINDOW = 4, 16
# Equal machines differ by less, and would lose a step of each round to noise.
_LEAST_STRIDE = 1.1


class _Timing(NamedTuple):
    """One rank's, in seconds. Each is 0 if the rank has not seen it."""

    step: float
    latency: float
    transfer: float


class Pacer:
    """Ranks exchange their timings in the background, beside the same exchange of a round."""

    def __init__(self, schedule: Schedule, count: StepCount, site: Site, is_uneven: bool) -> None:
        self._schedule, self._count, self._site, self._is_uneven = schedule, count, site, is_uneven
        self._peers, self._one_way = Peers(None), 0.0
        self._wait_for_timings: Callable[[], list[list[float]]] | None = None
        self._timings: list[_Timing] = []

    def connect(self, replicas: Peers) -> None:
        """Called on all of them."""
        # A link of its own, since its exchanges run in the background beside the others'.
        self._peers = replicas.twin()
        self._one_way = _measure_latency(self._peers) if self._schedule.is_automatic else 0.0
        self.restart()

    def abort(self) -> None:
        self._peers.abort()
        self._wait_for_timings = None

    def wait(self) -> None:
        """For the timings that are on their way."""
        if self._wait_for_timings is not None:
            self._timings = [_Timing(*each) for each in self._wait_for_timings()]
            self._wait_for_timings = None

    def restart(self) -> None:
        self.wait()
        self._timings = []
        self._choice = PaceChoice(self._schedule.slices, self._schedule.streams)
        self.weight = 1.0
        """That of this rank's change in the mean. The replicas' average 1."""
        self._steps_left = _FIRST_WINDOW
        self._training_since: float | None = None
        self._steps: list[float] = []
        self._exchanges: list[tuple[float, float]] = []

    def start_clock(self) -> None:
        """Training goes on."""
        self._training_since = time.perf_counter()

    def stop_clock(self, steps: int) -> None:
        """Training has taken so many steps since, and a GPU has finished them."""
        if self._training_since is not None and steps:
            self._steps.append((time.perf_counter() - self._training_since) / steps)
        self._training_since = None

    def note_exchange(self, slices: range, traffic: Traffic) -> None:
        if traffic.messages:
            # The machine may have been busy when it was measured.
            one_way = min(self._one_way, traffic.seconds / traffic.messages)
            on_link = traffic.seconds - traffic.messages * one_way
            # The header is one more message.
            latency = (traffic.messages + 1) * one_way
            self._exchanges.append((latency, on_link * self._schedule.slices / len(slices)))

    def update_pace(self) -> None:
        """Between exchanges, by the timings that went with the last one, if any did."""
        if timings := self._timings:
            self._timings, steps = [], [each.step for each in timings]
            step = self._find_stride(steps) if self._is_uneven else max(steps)
            if self._schedule.is_automatic:
                self._choose(step, timings)

    def begin_exchange(self) -> None:
        if self._steps_left <= 0:
            latencies, transfers = ([each[at] for each in self._exchanges] for at in (0, 1))
            own = [_median(self._steps), _median(latencies), _until_last_rank(transfers)]
            self._wait_for_timings = self._peers.start_gather(own)
            self._steps_left, self._steps, self._exchanges = _WINDOW, [], []
        self._steps_left -= self._schedule.gap

    def _choose(self, step: float, timings: Sequence[_Timing]) -> None:
        """A median leaves out pauses, such as to evaluate."""
        seen = [each for each in timings if each.latency or each.transfer]
        latencies, transfers = [each.latency for each in seen], [each.transfer for each in seen]
        step, latency, transfer = self._site.largest([step, _median(latencies), _median(transfers)])
        if not step or not (latency or transfer):
            return
        schedule, link = self._schedule, Link(latency / step, transfer / step)
        schedule.pace = pace = self._choice.next_pace(schedule.pace, link)
        if self._choice.chosen_on is link and self._peers.rank == 0 and self._site.is_first:
            gap = pace.every // pace.fragments
            log.info(
                "a step takes %.3g ms, and a round's bytes take %.3g ms on the link, with %.3g ms of "
                "latency in each exchange; so rounds now run as with every=%d%s",
                *(1e3 * step * each for each in (1, link.transfer, link.latency)),
                pace.every,
                f", stream=True, overlap={gap}" if schedule.streams else "",
            )

    def _find_stride(self, steps: Sequence[float]) -> float:
        """Returns the fastest replica's time for a step. Those in `synchronize()` have none."""
        fastest, own = min(filter(None, steps), default=0.0), steps[self._peers.rank]
        speeds = [1 / _stride(step, fastest) for step in steps]
        self.weight = speeds[self._peers.rank] * len(speeds) / sum(speeds)
        fastest, own = self._site.largest([fastest, own])
        self._count.stride = _stride(own, fastest)
        return fastest


def _stride(step: float, fastest: float) -> float:
    return step / fastest if step > _LEAST_STRIDE * fastest else 1.0


def _measure_latency(peers: Peers) -> float:
    """Of one message. Two in a row take a round trip, whichever rank starts late."""

    def two_messages() -> float:
        started = time.perf_counter()
        for _ in range(2):
            peers.start_gather([0])()
        return time.perf_counter() - started

    return min(two_messages() for _ in range(2)) / 2


def _until_last_rank(transfers: Sequence[float]) -> float:
    """Ranks take turns to finish first, and the link is busy until the last one has."""
    return sorted(transfers)[3 * len(transfers) // 4] if transfers else 0.0


def _median(values: Sequence[float]) -> float:
    return statistics.median(values) if values else 0.0
