"""Tells the host what the trainer has done with a result, so that the state holds only that."""

import contextlib
from typing import Any

from gradhook import _native


class Watch:
    """This one sees nothing, for results that the trainer doesn't apply."""

    may_roll_back = True

    def __init__(self, engine: _native.Engine) -> None:
        self._engine = engine

    def begin_step(self) -> None:
        self.settle()

    def note_gradients(self, scaler: Any, has_momentum: bool) -> None:
        """The results are in the model's gradients."""

    def settle(self) -> None:
        """Acts on what is known of the last result. No other rank takes part."""

    def as_applied(self) -> contextlib.AbstractContextManager[None]:
        """For a while, the state lacks what the trainer has thrown away, or is about to."""
        self.settle()
        return contextlib.nullcontext()

    def conclude(self) -> None:
        """The same for good, before another hook takes the state."""
        self.settle()

    def take_back(self) -> bool:
        """The trainer has thrown the last result away. Returns whether that was undone exactly."""
        self.forget()
        return False

    def forget(self) -> None:
        """The state no longer holds the last result."""
