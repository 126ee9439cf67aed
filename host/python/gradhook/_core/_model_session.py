"""The session of a model that hands its gradients over in buckets, during backward."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from gradhook._common._arguments import Keywords
from gradhook._common._specs import BucketSpec
from gradhook._core._session import Session
from gradhook._errors import UsageError
from gradhook._model_watch import ModelWatch
from gradhook._torch_compat import is_in_backward
from gradhook._trainer import _scalers


class BucketObserver(Protocol):
    def note_bucket(self, parameters: list[int], gradients: torch.Tensor) -> None: ...
    def note_results(self) -> None: ...


class ModelSession(Session):
    """The model keeps it alive."""

    tensor_parallel_place: Sequence[int] = ()
    """Which of the model's hooks this is. Empty if it has only one."""
    probe: BucketObserver | None = None
    """Set on one of `compare`'s trials, while that measures its error."""
    # With two, one group of buckets' waiting overlaps the next one's work.
    _lanes = 2

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._warn_of_lost_overlap("backward waits for the hook")

    def watch_trainer(self, called: torch.nn.Module) -> None:
        """From now on, the state follows what the trainer does with each result."""
        self.watch = ModelWatch(self.engine, called, self.weights(), self.momentum)

    def leave_model(self) -> None:
        """Makes way for another hook, on a model that outlasts this one."""

    def root_module(self) -> torch.nn.Module:
        """The model that was registered."""
        raise NotImplementedError

    def weights(self) -> list[torch.Tensor]:
        """The tensors that get the averaged gradients."""
        return list(self.root_module().parameters())

    def check_between_steps(self) -> None:
        if is_in_backward():
            raise UsageError("compare was called during a backward pass; call it between steps")

    def replaced_by(self, keywords: Keywords) -> contextlib.AbstractContextManager["ModelSession"]:
        """Gives the model's buckets to a new session for a while."""
        raise NotImplementedError

    def _find_scaler(self) -> torch.amp.GradScaler | None:
        if is_in_backward():
            return _scalers.of_this_backward()
        # A rank that has run out of data has no backward pass, and must do as the others.
        return super()._find_scaler() or self._scaler

    def _describe_bucket(self, gradients: torch.Tensor, parameters: list[int]) -> BucketSpec:
        spec = super()._describe_bucket(gradients, parameters)
        if self.probe is not None:
            self.probe.note_bucket(parameters, gradients)
        return spec

    def _hand_over(self, gradients: torch.Tensor, spec: BucketSpec | Exception) -> None:
        self.workers.lend(gradients)
        if self.gpu is None:
            self.engine.submit(spec, None)
            return
        with self._clock.running() if self.gpu.holds_up_caller() else contextlib.nullcontext():
            self.gpu.hand_over(gradients, functools.partial(self.engine.submit, spec))

    def _wait_for_step(self, ticket: int | None, lent: Sequence[torch.Tensor]) -> None:
        """Ends the step, unless it has a ticket already."""
        with self._clock.running(until_side_stream_ends=True):
            self.in_stream_order(lambda: self.workers.wait(ticket or self.engine.end_step(), lent))
        self._warn_of_late_start()
        if self.probe is not None:
            if self.gpu is not None:
                self.gpu.hand_back()
            self.probe.note_results()
