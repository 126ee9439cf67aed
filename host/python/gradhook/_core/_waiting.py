"""How long the trainer stands still for its results."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from gradhook import _native
from gradhook._comm._cuda import Gpu


class WaitClock:
    """On a GPU it is the trainer's stream that waits, so events time that, and are read later."""

    def __init__(self, engine: _native.Engine, gpu: Gpu | None) -> None:
        self._engine, self._gpu = engine, gpu
        self._unread: deque[tuple[Any, Any]] = deque()

    @contextlib.contextmanager
    def running(self, until_side_stream_ends: bool = False) -> Iterator[None]:
        """Times a block, or from its start until the side stream has done what it is given there."""
        if self._gpu is None:
            started = time.perf_counter()
            yield
            self._engine.note_wait(time.perf_counter() - started)
            return
        start = self._gpu.timestamp()
        yield
        with self._gpu.on_stream() if until_side_stream_ends else contextlib.nullcontext():
            self._unread.append((start, self._gpu.timestamp()))
        self.read()

    def read(self) -> None:
        """Passes on the waits that the GPU has come through, without waiting for it."""
        while self._unread and all(event.query() for event in self._unread[0]):
            start, end = self._unread.popleft()
            self._engine.note_wait(max(start.elapsed_time(end), 0) / 1000)
