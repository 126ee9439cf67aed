"""Finds a group's other ranks through its store."""

import datetime
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from gradhook._comm import _forks
from gradhook._comm._groups import Timeout
from gradhook._errors import T, TransportError, attempt, or_raise
from gradhook._torch_compat import store_of

_NAP_SECONDS = 0.01
# For a wait that should end by itself, with an error that says more.
_GRACE_SECONDS = 2.0


def fresh_store(group: Any, timeout: Timeout) -> Any:
    """Called on all of the group's ranks. Nothing else has keys in it."""
    store, rank, limit = dist.PrefixStore("gradhook", store_of(group)), group.rank(), timeout.now()
    name = meet(lambda: _agree_on_name(store, rank, group.size(), limit), rank, limit)
    return dist.PrefixStore(name, store)


def meet(work: Callable[[], T], rank: int, timeout: datetime.timedelta) -> T:
    """On a thread, since a call to a store whose host is frozen never times out."""
    outcome: list[T | Exception] = []
    thread = threading.Thread(
        target=lambda: outcome.append(attempt(work)), name="gradhook-connect", daemon=True
    )
    try:
        with _forks.private_sockets():
            thread.start()
            thread.join(min(timeout.total_seconds() + _GRACE_SECONDS, threading.TIMEOUT_MAX))
        return or_raise(outcome.pop() if outcome else RuntimeError("the store doesn't answer"))
    except RuntimeError as error:
        raise TransportError(
            f"rank {rank} could not connect to the group's other ranks: {error}\n"
            "Every rank must make this call. On a machine with several networks, "
            "name one in GLOO_SOCKET_IFNAME."
        ) from error


def _agree_on_name(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> str:
    """A fresh name for this connection. The store may hold keys from before a restart of the job."""
    fresh, started = uuid.uuid4().hex, time.monotonic()

    def nap(absent: int) -> None:
        if (waited := time.monotonic() - started) > timeout.total_seconds():
            raise RuntimeError(f"timed out waiting for rank {absent}")
        time.sleep(min(waited / 8, _NAP_SECONDS))

    if rank > 0:
        store.set(f"question/{rank}", fresh)
        while not store.check([f"answer/{fresh}"]):
            nap(0)
        name: str = store.get(f"answer/{fresh}").decode()
        store.set(f"{name}/heard/{rank}", "1")
        return name
    while absent := [peer for peer in range(1, size) if not store.check([f"{fresh}/heard/{peer}"])]:
        for peer in absent:
            if store.check([f"question/{peer}"]):
                store.set(f"answer/{store.get(f'question/{peer}').decode()}", fresh)
        nap(absent[0])
    return fresh
