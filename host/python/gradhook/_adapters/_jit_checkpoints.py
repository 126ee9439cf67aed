"""The Transformers `Trainer`'s checkpoint after a signal, made on all ranks at the same step."""

from pathlib import Path
from typing import Any

import torch.distributed as dist

from gradhook._comm._peers import Peers
from gradhook._core._session import Session

_MARKER = "checkpoint-is-incomplete.txt"


class JitCheckpoints:
    def __init__(self) -> None:
        self.callback: Any = None
        """The Trainer's, once it has been taken over."""
        self._all_ranks: Peers | None = None

    def take_over(self, handler: Any) -> None:
        """The Trainer's callback saves on each rank's own timer, even before the optimizer's step."""
        for callback in handler.callbacks:
            if getattr(callback, "jit_manager", None) is not None:
                self.callback = callback
        # A new list, since the handler is going through the old one.
        handler.callbacks = [each for each in handler.callbacks if each is not self.callback]

    def is_due(self, session: Session | None) -> bool:
        """On all ranks, once any has been told to stop. A hook's session saves a connection."""
        if self.callback is None:
            return False
        manager = self.callback.jit_manager
        is_due: bool = manager.is_checkpoint_requested
        # The other groups of a tensor-parallel job must stop at the same step.
        if session is not None and session.rank_info.world_size == dist.get_world_size():
            is_due = session.engine.holds_anywhere("a look for a signal to stop", is_due)
        else:
            self._all_ranks = self._all_ranks or Peers(dist.group.WORLD)
            is_due = any(self._all_ranks.gather(lambda: manager.is_checkpoint_requested))
        if is_due:
            manager.is_checkpoint_requested = True
        return is_due

    def save(self, event: str, *arguments: Any, **keywords: Any) -> None:
        """Passes the event on to the Trainer's callback, which saves and stops."""
        try:
            getattr(self.callback, event)(*arguments, **keywords)
        except FileNotFoundError as error:
            # After its save, each rank removes the same file if it is there. Another may be quicker.
            path = Path(str(error.filename))
            if path.name != _MARKER or not path.parent.is_dir():
                raise
