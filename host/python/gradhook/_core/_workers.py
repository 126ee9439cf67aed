"""The native engine's threads, which end cleanly whatever is under way.

They are Python's, since they call PyTorch, and must be joined before the interpreter ends.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence

import torch

from gradhook import _native
from gradhook._comm._cuda import Gpu
from gradhook._comm._link import Link, keep_for_abandoned, leak
from gradhook._errors import Error


class Workers:
    def __init__(self, engine: _native.Engine, links: Sequence[Link], gpu: Gpu | None) -> None:
        self._engine, self._links, self._gpu = engine, links, gpu
        self._threads: list[threading.Thread] = []
        self._lent: list[torch.Tensor] = []
        self._process = os.getpid()

    def lend(self, tensor: torch.Tensor) -> None:
        """Keeps the tensor alive while the threads may use it, and starts them if need be."""
        self._lent.append(tensor)
        self.start()

    def start(self) -> None:
        for index in range(len(self._threads), self._engine.threads):
            # Python waits for other threads before it calls `close`, which is what ends these.
            thread = threading.Thread(
                target=self._serve, args=(index,), name=f"gradhook-{index}", daemon=True
            )
            thread.start()
            self._threads.append(thread)

    def wait(self, ticket: int, tensors: Sequence[torch.Tensor]) -> None:
        """Takes back tensors that were lent, unless the wait is interrupted."""
        try:
            with self.using(*tensors):
                self._engine.wait(ticket)
        except Error:
            self._take_back(tensors)
            raise
        self._take_back(tensors)

    @contextlib.contextmanager
    def using(self, *tensors: object) -> Iterator[None]:
        """Gloo can't be told to let go of the memory of a collective that was given up."""
        try:
            yield
        except BaseException:
            keep_for_abandoned(self._links, self._engine, tensors)
            raise

    def abort_links(self) -> None:
        """Makes what is under way fail at once, here and on the peers."""
        for link in self._links[:1]:
            link.start_abort()

    def replace_links(self, links: Sequence[Link]) -> None:
        """Once the threads have done what they were given."""
        self._engine.has_state()
        for link in self._links[:1]:
            link.close()
        self._links = links

    def close(self) -> None:
        if os.getpid() != self._process:
            # A forked child has none of the threads that freeing these would wait for.
            leak(self)
            return
        for link in self._links:
            link.interrupt()
        self._engine.close()
        if threading.current_thread() in self._threads:
            return
        for thread in self._threads:
            thread.join()
        self._engine.close()  # Ends a recording that a thread was busy with.
        for link in self._links:
            link.disconnect()

    def _take_back(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors:
            del self._lent[next(at for at, lent in enumerate(self._lent) if lent is tensor)]

    def _serve(self, index: int) -> None:
        with self._gpu.on_stream() if self._gpu else contextlib.nullcontext():
            self._engine.serve(index)
        keep_for_abandoned(self._links, self)
