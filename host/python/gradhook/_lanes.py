"""Runs buckets through the native engine, and ends cleanly whatever is under way."""

import os
import queue
import threading
from collections.abc import Callable, Sequence

import torch

from gradhook import _native
from gradhook._link import Link, leak
from gradhook._specs import BucketSpec

Done = Callable[[BaseException | None], None]
_Task = tuple[int, torch.Tensor, BucketSpec | Exception, Done]


class Lanes:
    """Each lane takes one bucket at a time, and has a thread once it is given one to overlap."""

    def __init__(self, engine: _native.Engine, links: Sequence[Link]) -> None:
        self.engine = engine
        self._links = links
        self._tickets = 0
        self._workers: dict[int, tuple[threading.Thread, queue.SimpleQueue[_Task | None]]] = {}
        self._process = os.getpid()

    def reduce(self, tensor: torch.Tensor, bucket: BucketSpec | Exception) -> None:
        """Reduces a bucket on this thread, for callers that never overlap, and so need no turn."""
        self._run(0, 0, tensor, bucket)

    def submit(
        self, lane: int, tensor: torch.Tensor, bucket: BucketSpec | Exception, done: Done
    ) -> None:
        """Reduces a bucket on the lane's thread, which then calls `done` with any error."""
        if lane not in self._workers:
            tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
            # Python waits for other threads before it calls `close`, which is what ends these.
            thread = threading.Thread(
                target=self._serve, args=(lane, tasks), name=f"gradhook-{lane}", daemon=True
            )
            thread.start()
            self._workers[lane] = (thread, tasks)
        self._workers[lane][1].put((self._tickets, tensor, bucket, done))
        # Counted last, since Ctrl-C must not leave a gap that later buckets would wait at.
        self._tickets += 1

    def close(self) -> None:
        if os.getpid() != self._process:
            # A forked child has none of the threads that freeing these would wait for.
            leak(self)
            return
        for link in self._links:
            link.interrupt()
        for _, tasks in self._workers.values():
            tasks.put(None)
        threads = [thread for thread, _ in self._workers.values()]
        if threading.current_thread() not in threads:
            for thread in threads:
                thread.join()
            for link in self._links:
                link.disconnect()

    def _run(
        self, ticket: int, lane: int, tensor: torch.Tensor, bucket: BucketSpec | Exception
    ) -> None:
        try:
            self.engine.reduce(ticket, lane, bucket)
        except BaseException:
            if any(link.is_abandoned for link in self._links):
                leak(self.engine, tensor)
            raise

    def _serve(self, lane: int, tasks: "queue.SimpleQueue[_Task | None]") -> None:
        while (task := tasks.get()) is not None:
            ticket, tensor, bucket, done = task
            try:
                self._run(ticket, lane, tensor, bucket)
            except BaseException as error:
                done(error)
            else:
                done(None)
            del task, tensor, bucket, done
