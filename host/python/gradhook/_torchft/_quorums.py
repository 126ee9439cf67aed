"""Follows a torchft `Manager`. Each exchange, and each rejoin, is one of its steps.

The quorum forms while the exchange runs among the members of the last one. If it brings others, that
exchange is given up, and its step goes to the rejoin.
"""

import traceback
import weakref
from collections.abc import Callable
from typing import Any

from gradhook._comm._site import Site
from gradhook._core._members import Members
from gradhook._errors import TransportError, UsageError, attempt, log

_STATE_KEY = "gradhook"


class Quorums(Members):
    def __init__(self, manager: Any) -> None:
        super().__init__(Site())
        _check(manager)
        self._manager = manager
        self._rejoin: Callable[[], Any] = lambda: None
        self._joined_id: int | None = None
        self._is_open = False
        """A quorum has been started, and its step has had no vote."""

    def join(self, rejoin: Callable[[Any], object]) -> None:
        """`rejoin` is a method, which gets each new group."""
        # torchft heals its own step count only if something is registered.
        self._manager.register_state_dict_fn(_STATE_KEY, lambda _: None, dict)
        self._rejoin = weakref.WeakMethod(rejoin)
        self._form_group()

    def propose(self) -> None:
        if not self._is_open:
            self._manager.start_quorum()
            self._is_open = True

    def check(self) -> None:
        if self._has_changed():
            raise TransportError("the quorum has changed")

    def recover(self, error: TransportError) -> None:
        log.debug("an exchange is given up, and will be made again: %s", error)
        self._form_group()

    def _form_group(self) -> None:
        while True:
            self.propose()
            self._manager.wait_quorum()
            self._joined_id = self._manager._quorum_id
            if self._vote(has_succeeded=not self._manager.errored() and self._try_to_rejoin()):
                return

    def _try_to_rejoin(self) -> bool:
        manager = self._manager
        if manager._healing:
            # The vote would load it, over what the rejoin has brought.
            manager._apply_pending_state_dict()
            manager._healing = False
        try:
            rejoined = self._rejoin()(manager._pg.parent)
        except TransportError as error:
            log.warning("the new members could not connect, and try again: %s", str(error))
            # They hold the group's sockets and threads, and may last until a full collection.
            traceback.clear_frames(error.__traceback__)
            return False
        log.info(
            "this is member %d of %d, of which %d had to catch up",
            rejoined.rank,
            len(rejoined.members),
            len(rejoined.behind),
        )
        return True

    def _has_changed(self) -> bool:
        self.propose()
        self._manager.wait_quorum()
        return bool(self._manager._quorum_id != self._joined_id)

    def _vote(self, has_succeeded: bool) -> bool:
        if self._has_changed():
            return False
        if not has_succeeded:
            # The next quorum then has a new number, so that all members rejoin.
            self._manager.report_error(TransportError("a member has gone"))
        self._is_open = False
        return bool(self._manager.should_commit())


def _check(manager: Any) -> None:
    if not any(kind.__module__.startswith("torchft.") for kind in type(manager).__mro__) or (
        not hasattr(manager, "start_quorum")
    ):
        raise UsageError(f"manager must be a torchft.Manager, not {type(manager).__name__}")
    if not hasattr(type(manager._pg), "parent"):
        raise UsageError(
            f"gradhook can't reach the members of a {type(manager._pg).__name__}; give the Manager "
            "a torchft.ProcessGroupGloo or ProcessGroupNCCL"
        )
    if attempt(lambda: manager._replica_world_size_mode.name) == "FIXED_WITH_SPARES":
        raise UsageError("gradhook trains on every member; leave out the Manager's world_size_mode")
    if _STATE_KEY in manager._user_state_dicts:
        raise UsageError("this Manager already drives a gradhook model; make one for each")
