"""Times the steps and the link for `every="auto"`, and has all ranks change their pace together."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradhook._comm._peers import Peers
from gradhook._errors import log
from gradhook._local_sgd._pace_choice import Link, PaceChoice
from gradhook._local_sgd._round_reducer import Traffic
from gradhook._local_sgd._schedule import Schedule

# Ranks compare their timings after so many steps.
_FIRST_WINDOW, _WINDOW = 4, 16


class _Timing(NamedTuple):
    """One rank's, in seconds. Each is 0 if the rank has not seen it."""

    step: float
    latency: float
    transfer: float


class Pacer:
    """Ranks exchange their timings in the background, beside the same exchange of a round."""

    def __init__(self, schedule: Schedule, group: Any, partners: Sequence[Any]) -> None:
        """`partners` are groups of ranks that step with this one, and have other replicas."""
        self._partners = [*map(Peers, partners)]
        # A link of its own, since its exchanges run in the background beside the others'.
        self._schedule, self._peers = schedule, Peers(group)
        self._one_way = _measure_latency(self._peers)
        self._wait_for_timings: Callable[[], list[list[float]]] | None = None
        self.restart()

    def slice_model(self, elements: int) -> None:
        (most,) = self._largest_among_partners([elements])
        self._schedule.suit(int(most))
        self.restart()

    def restart(self) -> None:
        if self._wait_for_timings is not None:
            self._wait_for_timings()
        self._wait_for_timings = None
        self._choice = PaceChoice(self._schedule.slices, self._schedule.streams)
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
        if self._wait_for_timings is not None:
            self._choose([_Timing(*each) for each in self._wait_for_timings()])
            self._wait_for_timings = None

    def begin_exchange(self) -> None:
        if self._steps_left <= 0:
            latencies, transfers = ([each[at] for each in self._exchanges] for at in (0, 1))
            own = [_median(self._steps), _median(latencies), _until_last_rank(transfers)]
            self._wait_for_timings = self._peers.start_gather(own)
            self._steps_left, self._steps, self._exchanges = _WINDOW, [], []
        self._steps_left -= self._schedule.gap

    def _choose(self, timings: Sequence[_Timing]) -> None:
        """The slowest rank sets the step. A median leaves out pauses, such as to evaluate."""
        seen = [each for each in timings if each.latency or each.transfer]
        latencies, transfers = [each.latency for each in seen], [each.transfer for each in seen]
        step, latency, transfer = self._largest_among_partners(
            [max(each.step for each in timings), _median(latencies), _median(transfers)]
        )
        if not step or not (latency or transfer):
            return
        schedule, link = self._schedule, Link(latency / step, transfer / step)
        schedule.pace = pace = self._choice.next_pace(schedule.pace, link)
        if self._choice.chosen_on is link and self._peers.rank == 0:
            gap = pace.every // pace.fragments
            log.info(
                "a step takes %.3g ms, and a round's bytes take %.3g ms on the link, with %.3g ms of "
                "latency in each exchange; so rounds now run as with every=%d%s",
                *(1e3 * step * each for each in (1, link.transfer, link.latency)),
                pace.every,
                f", stream=True, overlap={gap}" if schedule.streams else "",
            )

    def _largest_among_partners(self, numbers: Sequence[float]) -> Sequence[float]:
        for partners in self._partners:
            numbers = [*map(max, zip(*partners.start_gather(numbers)(), strict=True))]
        return numbers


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
