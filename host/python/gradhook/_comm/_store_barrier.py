"""Tells whether all ranks are making a call that a framework lets one rank make alone."""

import time
from typing import Any

import torch.distributed as dist

from gradhook._comm._groups import Timeout
from gradhook._comm._meeting import fresh_store

PATIENCE_SECONDS = 5.0
"""How long a call waits for ranks that may never make it. Those that are merely late lose nothing."""
_NAP_SECONDS = 0.01
_VERDICT, _ALL, _SOME = "verdict", "all", "some"


class StoreBarrier:
    """A barrier that may fail. It uses the store, since a collective that a rank stays out of ends the job."""

    def __init__(self, group: Any) -> None:
        """Called on all ranks."""
        self._rank, self._size = group.rank(), group.size()
        self._store = fresh_store(group, Timeout(group))
        self._round = 0
        self._latest: Any = None

    def wait(self, patience_seconds: float, occasion: object = "") -> bool:
        """Whether all ranks have come in time. All that come get the same answer."""
        store = self._latest = dist.PrefixStore(f"{self._round} {occasion}", self._store)
        store.set(str(self._rank), "here")
        deadline, is_full = time.monotonic() + patience_seconds, False
        while not store.check([_VERDICT]) and time.monotonic() < deadline:
            if is_full := self._rank == 0 and self.have_all_come():
                break
            time.sleep(_NAP_SECONDS)
        # The first verdict stands.
        verdict = store.compare_set(_VERDICT, "", _ALL if is_full else _SOME)
        return verdict == _ALL.encode()

    def have_all_come(self) -> bool:
        """To where this rank last waited, in time or not."""
        return bool(self._latest.check([str(rank) for rank in range(self._size)]))

    def reset(self) -> None:
        """Called on all ranks. Until then, the barrier keeps its verdict."""
        self._round += 1
