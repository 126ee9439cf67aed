"""The communication hook for PyTorch DDP.

DDP compares a hook's annotations with the real classes, so they can't be strings here. A pickle
of a registered model names `gradhook_hook`, `_BeforeForward` and `_fail_again`, so they can't move.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.futures import Future

from gradhook._common._arguments import Keywords
from gradhook._common._specs import GRADIENT_DTYPES, BucketSpec
from gradhook._compare import _preserve
from gradhook._core._model_session import ModelSession
from gradhook._ddp import _ddp_model
from gradhook._errors import UsageError, attempt
from gradhook._torch_compat import (
    after_backward,
    divides_by_initial_world_size,
    is_in_backward,
    is_under_join,
    new_ddp_reducer,
)


class DdpSession(ModelSession):
    def __init__(self, ddp: Any, keywords: Keywords) -> None:
        describe = functools.partial(_ddp_model.describe, ddp)
        super().__init__(describe, keywords, ddp.process_group)
        self._indices = self.model.indices or {}
        # DDP holds this object from C++, where the garbage collector would not find a cycle.
        self._ddp = weakref.ref(ddp)
        self._used = (
            self._watch_use(ddp) if ddp.find_unused_parameters or ddp.static_graph else None
        )
        self._is_first_step = True
        self._pending: list[tuple[torch.Tensor, Future[torch.Tensor]]] = []
        self._ticket: int | None = None
        self._fail_again: Callable[[], NoReturn] | None = None
        ddp.register_forward_pre_hook(_BeforeForward(self))
        ddp.register_comm_hook(_Attachment(self), gradhook_hook)

    def root_module(self) -> torch.nn.Module:
        ddp: torch.nn.Module | None = self._ddp()
        if ddp is None:
            raise UsageError("the model has been freed; keep the DistributedDataParallel wrapper")
        return ddp

    def check_between_steps(self) -> None:
        super().check_between_steps()
        self.root_module()
        if self._fail_again is not None:
            self._fail_again()
        if self._pending:
            raise UsageError("the last backward pass did not end; call compare between steps")

    @contextlib.contextmanager
    def replaced_by(self, keywords: Keywords) -> Iterator[ModelSession]:
        ddp = self.root_module()
        with _preserve.aliased_parameters(ddp), new_ddp_reducer(ddp):
            yield type(self)(ddp, keywords)

    def finish_failed_backward(self) -> None:
        """One that failed halfway has left buckets, which new gradients are about to fill."""
        if self._pending and not is_in_backward():
            self._finish_buckets()
            if self.gpu is not None:
                self.gpu.hand_back()

    def _watch_use(self, ddp: Any) -> set[int]:
        """The parameters that have a gradient to send. DDP knows, but only after the last bucket."""
        used: set[int] = set()
        for parameter in ddp.module.parameters():
            if (index := self._indices.get(id(parameter))) is not None:
                if parameter.grad is not None:
                    used.add(index)
                mark = functools.partial(_mark, used, index)
                weakref.finalize(self, parameter.register_post_accumulate_grad_hook(mark).remove)
        return used

    def reduce(self, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        ddp, gradients = self._ddp(), bucket.buffer()
        assert ddp is not None
        # Under `join`, a rank that has run out of data is called outside backward.
        is_joined_rank = not is_in_backward()
        found = [self._indices.get(id(parameter)) for parameter in bucket.parameters()]
        parameters = [index for index in found if index is not None]
        if len(parameters) < len(found) or gradients.is_sparse:
            future = self._average_exactly(gradients, ddp.process_group)
        else:
            spec = attempt(lambda: self._describe(ddp, gradients, parameters, is_joined_rank))
            future = self._submit(gradients, spec)

        if bucket.is_last() and self.gpu is None and self._pending:
            # The rest of backward may be another model's, which must not hold these buckets up.
            self._ticket = self.engine.end_step()

        # DDP's own wait would ignore Ctrl-C, and lose the error's class.
        if bucket.is_last() and (is_joined_rank or (ddp.static_graph and self._is_first_step)):
            self._end_step()
        elif not is_joined_rank and (bucket.is_last() or ddp.skip_all_reduce_unused_params):
            after_backward(self._end_step)
        return future

    def _describe(
        self, ddp: Any, gradients: torch.Tensor, parameters: list[int], is_joined_rank: bool
    ) -> BucketSpec:
        if not divides_by_initial_world_size(ddp):
            raise UsageError(
                "DDP doesn't tell a hook how many ranks have joined, so "
                "join(divide_by_initial_world_size=False) can't work; leave it True"
            )
        if ddp.process_group is not self.group:
            raise UsageError("the model's process group has changed; wrap and register it anew")
        if not self._pending:
            # A rank that has joined sees no gradients, and would take nothing back.
            self.watch.may_roll_back = not is_under_join(ddp)
            self._begin_step()
        used = None
        if self._used is not None:
            used = [index in self._used for index in parameters]
            self._used.difference_update(parameters)
        return self._describe_bucket(gradients, parameters)._replace(
            used=used,
            is_joined_rank=is_joined_rank,
            # A view of the bucket is the parameter's gradient, whatever DDP copies back.
            discards_unused=not ddp.gradient_as_bucket_view,
            may_be_skipped=ddp.skip_all_reduce_unused_params,
        )

    def _submit(
        self, gradients: torch.Tensor, spec: BucketSpec | Exception
    ) -> Future[torch.Tensor]:
        future = self.gpu.new_future() if self.gpu else Future()
        self._pending.append((gradients, future))
        self._hand_over(gradients, spec)
        return future

    def _finish_buckets(self) -> None:
        if not self._pending:
            return
        pending, ticket, self._pending, self._ticket = self._pending, self._ticket, [], None
        try:
            self._wait_for_step(ticket, [each for each, _ in pending])
        except BaseException as error:
            # PyTorch annotates `set_exception` as taking a result.
            failure: Any = RuntimeError(str(error))
            for _, future in pending:
                future.set_exception(failure)
            if (ddp := self._ddp()) is not None:
                # DDP is left in mid-step, and would blame unused parameters at the next forward.
                # The error itself would keep the model alive, through its traceback.
                self._fail_again = functools.partial(_fail_again, type(error), error.args)
                ddp.register_forward_pre_hook(self._fail_again)
            raise
        for gradients, future in pending:
            self.gpu.complete_future(future, gradients) if self.gpu else future.set_result(
                gradients
            )
        if self.gpu is not None:
            self.gpu.buckets.clear()

    def _end_step(self) -> None:
        self._is_first_step, has_buckets = False, bool(self._pending)
        self._finish_buckets()
        if has_buckets and is_in_backward():
            # Queued now, it runs after DDP's own callback has written the gradients.
            after_backward(self._note_result)

    def _note_result(self) -> None:
        self.watch.note_gradients(self._scaler, self.momentum.applies_momentum)

    def _average_exactly(self, gradients: torch.Tensor, group: Any) -> Future[torch.Tensor]:
        if gradients.dtype in GRADIENT_DTYPES and not gradients.is_sparse:
            self.warn_once(
                "a bucket is averaged without compression, since one of its parameters was "
                "frozen or replaced after DDP wrapped the model; do that before wrapping it"
            )
        if self.gpu is not None and self.gpu.group_has_nccl and not gradients.is_sparse:
            return self.gpu.average(gradients, group)
        work: Any = dist.all_reduce(gradients.div_(group.size()), group=group, async_op=True)
        future: Future[torch.Tensor] = work.get_future().then(lambda done: done.value()[0])
        return future


class _Attachment:
    """A copy or a pickle of a DDP model has no hook, whoever made it. This lets one be made."""

    def __init__(self, session: DdpSession) -> None:
        self.session = session

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()


class _BeforeForward:
    def __init__(self, session: DdpSession | None) -> None:
        self._session = session and weakref.ref(session)

    def __call__(self, *arguments: object) -> None:
        if session := self._session and self._session():
            session.finish_failed_backward()

    def __reduce__(self) -> tuple[type, tuple[None]]:
        return _BeforeForward, (None,)


def gradhook_hook(state: _Attachment, bucket: dist.GradBucket) -> Future[torch.Tensor]:
    return state.session.reduce(bucket)


def _mark(used: set[int], index: int, parameter: torch.Tensor) -> None:
    # An output that is left out of the loss brings its parameters here with no gradient.
    if parameter.grad is not None:
        used.add(index)


def _fail_again(kind: type[BaseException], arguments: tuple[object, ...], *_: object) -> NoReturn:
    raise kind(*arguments)
