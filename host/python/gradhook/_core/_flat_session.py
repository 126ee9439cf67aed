"""The session of a caller that hands over all tensors at once, end to end."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from gradhook._common._arguments import Keywords
from gradhook._common._specs import DTYPES, BucketSpec
from gradhook._core._session import ModelInfo, Session
from gradhook._errors import Error, UsageError, attempt, or_raise

# DDP's default of 25 MiB in f32. Scratch memory grows with the bucket, not with the model.
_BUCKET_ELEMENTS = 25 * 2**18
# A stream takes about 1,000 pending operations, and then a launch waits for the GPU. A bucket has
# a few dozen, whatever its size.
_MOST_BUCKETS_AHEAD = 16


class FlatSession(Session):
    def __init__(
        self, describe: Callable[[], ModelInfo], keywords: Keywords, group: Any, commits: bool
    ) -> None:
        super().__init__(describe, keywords, group, commits=commits)
        self._length = sum(math.prod(parameter.shape) for parameter in self.model.parameters)
        self._indices = list(range(len(self.model.parameters)))
        self._has_dtype = False
        self._bucket_elements = 0

    def reduce(self, flat: torch.Tensor) -> None:
        with self._clock.running():
            whole = attempt(lambda: self._describe_step(flat))
            self._reduce_now(flat, whole, self._bucket_bytes(whole))
            self._has_dtype = True
            if self.gpu is not None:
                self.gpu.hand_back()
        self._note_result(flat)

    def start(
        self, flat: torch.Tensor, runs_ahead: bool = True, only: list[int] | None = None
    ) -> Callable[[], object]:
        """Returns what waits. Unless the caller `runs_ahead` of the GPU, a launch may wait too.

        With `only`, the tensor holds just those parameters.
        """
        gpu, lent = self.gpu, [flat]
        whole = attempt(lambda: self._describe_step(flat, only))
        if isinstance(whole, BucketSpec):
            self._has_dtype = True
            if gpu is not None and whole.loss_scale_address is not None:
                lent.append(gpu.copy_scale(self._scaler))
                whole = whole._replace(loss_scale_address=lent[-1].data_ptr())
        # NCCL needs all ranks to launch in one order, the caller's own collectives included, so
        # only this thread may launch them. The worker then gets only checks that wait for the GPU.
        launches_here = gpu is not None and gpu.route != "gloo"
        cap = self._bucket_bytes(whole, fits_queue=launches_here and runs_ahead)
        start = self.engine.launch if launches_here else self.engine.start
        if runs_ahead:
            self._warn_of_lost_overlap("later work on the GPU waits for a step in the background")
        self.workers.start()
        try:
            with self.workers.using(flat):
                ticket = gpu.run(flat, lambda: start(whole, cap)) if gpu else start(whole, cap)
        except Error as error:
            # On the CPU no step has begun, so this is a refusal of the call itself.
            if gpu is None:
                raise
            return functools.partial(or_raise, error)
        for tensor in lent if ticket is not None else []:
            self.workers.lend(tensor)
        if gpu is None:
            follow = None
        else:
            follow = (
                gpu.complete_future(gpu.new_future(), flat).wait if launches_here else gpu.hand_back
            )
        return functools.partial(self._wait, ticket, lent, follow)

    def _wait(
        self, ticket: int | None, lent: list[torch.Tensor], follow: Callable[[], object] | None
    ) -> None:
        """`follow` has the current stream follow the step's work on the GPU."""
        with self._clock.running():
            try:
                if ticket is not None:
                    self.workers.wait(ticket, lent)
            finally:
                if follow is not None:
                    follow()
        self._note_result(lent[0])

    def _note_result(self, flat: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(flat)

    def _bucket_bytes(self, whole: BucketSpec | Exception, fits_queue: bool = False) -> int:
        """The first step decides, since other buckets would lose the state kept for these."""
        if isinstance(whole, Exception):
            return 0
        if not self._bucket_elements:
            least = math.ceil(self._length / _MOST_BUCKETS_AHEAD) if fits_queue else 0
            self._bucket_elements = max(_BUCKET_ELEMENTS, least)
        return self.model.bucket_cap_bytes or self._bucket_elements * DTYPES[whole.dtype].itemsize

    def _describe_step(self, flat: torch.Tensor, only: list[int] | None = None) -> BucketSpec:
        if not isinstance(flat, torch.Tensor):
            raise UsageError(f"reduce takes a torch.Tensor, not {type(flat).__name__}")
        if only is None and flat.numel() != self._length:
            raise UsageError(
                f"the tensor has {flat.numel()} elements, and the shapes add up to {self._length}"
            )
        self._begin_step()
        whole = self._describe_bucket(flat, only or self._indices)
        if not self._has_dtype:
            self.engine.set_dtype(whole.dtype)
        return whole
