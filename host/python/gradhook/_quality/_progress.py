"""A progress bar on standard error, which forked ranks advance, and the user's wish to stop."""

import multiprocessing
import threading


class Interrupted(Exception):
    """Its argument is the signal's number."""


class Progress:
    def __init__(self, total_steps: int, is_shown: bool) -> None:
        self._steps = multiprocessing.RawValue("q", 0)
        self._signal: int | None = None
        self._bar = None
        if is_shown:
            from tqdm import tqdm

            # Only this process draws, and it forks, so it wants no thread or shared lock of tqdm's.
            tqdm.monitor_interval = 0
            tqdm.set_lock(threading.RLock())
            self._bar = tqdm(
                total=total_steps, unit="step", leave=False, dynamic_ncols=True, smoothing=0.05
            )

    def count_step(self) -> None:
        """The first rank calls it."""
        self._steps.value += 1

    def describe(self, task: str) -> None:
        if self._bar is not None:
            self._bar.set_description_str(task)

    def interrupt(self, number: int, _frame: object) -> None:
        """A signal's handler. An exception from here could be lost in an import or a fork."""
        self._signal = number

    def poll(self) -> None:
        """Draws the bar, or raises `Interrupted`."""
        if self._signal is not None:
            raise Interrupted(self._signal)
        if self._bar is not None and self._steps.value > self._bar.n:
            self._bar.update(self._steps.value - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
