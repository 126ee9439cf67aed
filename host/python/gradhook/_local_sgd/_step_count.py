"""Counts the job's steps, of which a slow replica takes fewer."""

from typing import NamedTuple

from gradhook._local_sgd._schedule import Schedule

_ROUNDING = 1e-6


class Begun(NamedTuple):
    """Where the rounds stood when an exchange began."""

    next_slice: int
    steps_before: int


class StepCount:
    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self.stride = 1.0
        """How many of the job's steps one of this rank's takes as long as."""
        self.before = 0
        """The job's steps up to the last exchange. All ranks have the same."""
        self.since = 0.0
        """Those since. It is negative on a slow rank that has begun that exchange early."""
        self.own_steps = 0
        """Those that this rank has taken since."""

    @property
    def total(self) -> int:
        return self.before + int(min(max(self.since, 0), self._schedule.gap))

    def step(self) -> None:
        self.since += self.stride
        self.own_steps += 1

    def is_due(self, steps: int) -> bool:
        """Whether this rank would be late, after one more step, for what comes after so many."""
        # It can be at most one streamed exchange ahead of the others.
        most = self._schedule.gap * (2 if self._schedule.streams else 1)
        return self.since + min(self.stride, most) > steps + _ROUNDING

    def begin_exchange(self, steps: int) -> Begun:
        """It stands for so many of the job's steps."""
        begun = Begun(self._schedule.next_slice, self.before)
        self.before, self.own_steps = self.before + steps, 0
        self.since = self.since - steps if self.stride > 1 else 0
        return begun

    def end_exchange(self) -> None:
        """A rank that was early has waited for the others."""
        self.since = max(self.since, 0)

    def go_back(self, begun: Begun) -> None:
        """To the step at which that exchange began."""
        self.since = self.before - begun.steps_before
        self._schedule.next_slice, self.before = begun
