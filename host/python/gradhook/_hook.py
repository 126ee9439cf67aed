"""What `register` returns, whichever way the model is parallel."""

import contextlib
import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradhook import _launch_order
from gradhook._arguments import Path
from gradhook._job import Job, Keywords, Model
from gradhook._specs import BucketSpec

# With two, one group of buckets' waiting overlaps the next one's work.
_LANES = 2


class Hook(Job):
    """What `register` returns. The model keeps it alive."""

    def __init__(
        self,
        describe: Callable[[], Model],
        hook: Path,
        keywords: Keywords,
        group: Any,
        peers: Any = None,
    ) -> None:
        super().__init__(describe, hook, keywords, group, _LANES, peers)
        self._group = group
        self._indices = self._model.indices or {}
        if self._gpu is not None and self._gpu.holds_up_caller() and group.rank() == 0:
            logging.getLogger("gradhook").warning(
                'with transport="nccl" or between="nodes", backward waits for the hook, since two '
                "NCCL communicators could otherwise deadlock; to overlap them, start every rank "
                f"with {_launch_order.SETTING}=1 (NCCL 2.26 or later)"
            )

    def _leave_model(self) -> None:
        """Makes way for another hook, on a model that outlasts this one."""

    def _hand_over(self, gradients: torch.Tensor, spec: BucketSpec | Exception) -> None:
        self._workers.lend(gradients)
        if self._gpu is None:
            self._engine.submit(spec, None)
            return
        with self._clock.running() if self._gpu.holds_up_caller() else contextlib.nullcontext():
            self._gpu.hand_over(gradients, functools.partial(self._engine.submit, spec))

    def _wait_for_step(self, ticket: int | None, lent: Sequence[torch.Tensor]) -> None:
        """Ends the step, unless it has a ticket already."""
        with self._clock.running(until_side_stream_ends=True):
            self._in_order(lambda: self._workers.wait(ticket or self._engine.end_step(), lent))


def parameter_name(name: str) -> str:
    """Without the level that `torch.compile` adds, checkpoints load with and without it."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
