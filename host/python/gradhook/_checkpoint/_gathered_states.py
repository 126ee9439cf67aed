"""Brings every rank's state to rank 0, for a framework whose checkpoint is one file."""

from collections.abc import Callable

import torch.distributed as dist

from gradhook._checkpoint import _serialized
from gradhook._comm import _store_barrier
from gradhook._comm._groups import Timeout
from gradhook._comm._peers import Peers
from gradhook._core._state import State
from gradhook._errors import UsageError, attempt, log

# A save in an emergency gets no second try, so it waits longer for the other ranks.
_EMERGENCY_PATIENCE_SECONDS = 20.0


class GatheredStates:
    def __init__(self, timeout: Timeout) -> None:
        """Called on all of the job's ranks, whichever group's hook they have."""
        self._timeout, self._barrier = timeout, _store_barrier.StoreBarrier(dist.group.WORLD)
        self._has_missed_ranks = False
        self._is_second_try = False
        """All ranks are known to come, so none gives up on the others."""

    def gather(self, state_dict: Callable[[], State], step: int, is_emergency: bool) -> list[State]:
        """On rank 0, the states of all ranks, or only its own if some don't save in time."""
        is_second_try, self._is_second_try = self._is_second_try, False
        state = attempt(state_dict)
        own = [] if isinstance(state, Exception) else [state]
        if isinstance(state, Exception):
            # The weights matter more, above all in the checkpoint that follows a failure.
            log.warning("the checkpoint goes without the hook's state on this rank: %s", state)
            if is_emergency and not isinstance(state, UsageError):
                return []
        patience = self._timeout.now().total_seconds()
        if is_emergency or not (own or is_second_try):
            patience = min(patience, _EMERGENCY_PATIENCE_SECONDS)
        elif dist.get_rank() == 0 and not is_second_try:
            patience = _store_barrier.PATIENCE_SECONDS
        try:
            if self._barrier.wait(patience, step):
                self._barrier.reset()
                return self._send_to_rank_0(own)
        except RuntimeError as error:
            log.warning("the checkpoint goes without the other ranks' state: %s", error)
            return own
        self._has_missed_ranks = not (is_emergency or is_second_try)
        if not self._has_missed_ranks:
            _warn_of_absent_ranks()
        return own

    def were_ranks_late(self) -> bool:
        """Call it after the barrier that ends a save. If so, all ranks should save again."""
        has_missed_ranks, self._has_missed_ranks = self._has_missed_ranks, False
        if has_missed_ranks and self._barrier.have_all_come():
            self._barrier.reset()
            self._is_second_try = True
            return True
        if has_missed_ranks:
            _warn_of_absent_ranks()
        return False

    def _send_to_rank_0(self, own: list[State]) -> list[State]:
        """Over a Gloo link of their own, since NCCL would put them all on rank 0's GPU."""
        with Peers(dist.group.WORLD, self._timeout) as peers:
            sent = own[0] if own and peers.rank > 0 else None
            parts = peers.gather_to_first(lambda: _serialized.as_bytes(sent))
        return own if peers.rank > 0 else own + [*filter(None, map(_serialized.from_bytes, parts))]


def _warn_of_absent_ranks() -> None:
    log.warning(
        "not all ranks saved, so the checkpoint goes without the other ranks' state; call "
        "save_checkpoint on all ranks to keep it"
    )
