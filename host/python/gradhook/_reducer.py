"""Gradient averaging without DDP."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Literal, overload

import torch
import torch.distributed as dist

from gradhook._comm import _cuda
from gradhook._common import _arguments
from gradhook._common._arguments import Options, Path, Rules
from gradhook._common._specs import DTYPES, BucketSpec, ParameterSpec
from gradhook._core._session import Job, Keywords, Model
from gradhook._errors import Error, UsageError, attempt
from gradhook._trainer import _late_start
from gradhook._trainer._flat_watch import FlatWatch
from gradhook._trainer._momentum import Optimizers

# DDP's default of 25 MiB in f32. Scratch memory grows with the bucket, not with the model.
_BUCKET_ELEMENTS = 25 * 2**18
# A stream takes about 1,000 pending operations, and then a launch waits for the GPU. A bucket has
# a few dozen, whatever its size.
_MOST_BUCKETS_AHEAD = 16


class Reducer(Job):
    """Averages a flat tensor over ranks through a hook: for custom loops, local SGD, benchmarks.

    `shapes` gives each tensor's name and shape, in their order in the flat tensor. Every rank of
    `group` makes one. Without `group`, that is the default group if there is one, and otherwise
    this process alone. `device` is where the tensor will be. The hook gets it in buckets of whole
    tensors, which end once they have `bucket_mb` MiB, or by default 25 MiB's worth of float32
    elements. The other arguments are those of `register`.
    """

    _reduces_gradients = True

    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        hook: Path,
        options: Options | None = None,
        group: dist.ProcessGroup | None = None,
        *,
        optimizer: Optimizers | None = None,
        scaler: torch.amp.GradScaler | None = None,
        on_failure: str | None = None,
        exclude: Sequence[str] = (),
        seed: int = 0,
        device: torch.device | str | int = "cpu",
        transport: str = "torch",
        bucket_mb: float | None = None,
        between: str | None = None,
        ranks_per_node: int | None = None,
        rules: Rules | None = None,
        measure_every: int | None = None,
    ) -> None:
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        if not isinstance(group, dist.ProcessGroup | None):
            raise UsageError(f"group must be a process group that this rank is in, not {group!r}")
        keywords = Keywords(
            options,
            optimizer,
            scaler,
            on_failure,
            exclude,
            seed,
            transport,
            between,
            ranks_per_node,
            rules,
            measure_every,
        )
        super().__init__(
            lambda: _describe(shapes, device, bucket_mb), hook, keywords, group, lanes=0
        )
        self._length = sum(math.prod(parameter.shape) for parameter in self._model.parameters)
        self._indices = list(range(len(self._model.parameters)))
        self._has_dtype = False
        self._bucket_elements = 0
        if self._reduces_gradients:
            self._watch = FlatWatch(self._model.parameters, self._momentum.optimizers())

    @overload
    def reduce(self, flat: torch.Tensor, async_op: Literal[False] = False) -> None: ...
    @overload
    def reduce(self, flat: torch.Tensor, async_op: Literal[True]) -> "Handle": ...

    def reduce(self, flat: torch.Tensor, async_op: bool = False) -> "Handle | None":
        """One step, in place. The first one fixes the dtype: float32, float16 or bfloat16.

        With `async_op`, it returns a handle without waiting for the exchange. Leave `flat` alone
        until its `wait()` has returned. Steps run in the order of their calls, and other methods
        wait for them.
        """
        if async_op:
            return self._start(flat)
        with self._clock.running():
            whole = attempt(lambda: self._describe_step(flat))
            self._reduce_now(flat, whole, self._bucket_bytes(whole))
            self._has_dtype = True
            if self._gpu is not None:
                self._gpu.hand_back()
        self._note_result(flat)
        return None

    def _start(self, flat: torch.Tensor, runs_ahead: bool = True) -> "Handle":
        """Unless the caller `runs_ahead` of the GPU, it loses nothing if a launch waits."""
        gpu, lent = self._gpu, [flat]
        whole = attempt(lambda: self._describe_step(flat))
        if isinstance(whole, BucketSpec):
            self._has_dtype = True
            if gpu is not None and whole.loss_scale_address is not None:
                lent.append(gpu.copy_scale(self._scaler))
                whole = whole._replace(loss_scale_address=lent[-1].data_ptr())
        # NCCL needs all ranks to launch in one order, the caller's own collectives included, so
        # only this thread may launch them. The worker then gets only checks that wait for the GPU.
        launches_here = gpu is not None and gpu.route != "gloo"
        cap = self._bucket_bytes(whole, fits_queue=launches_here and runs_ahead)
        start = self._engine.launch if launches_here else self._engine.start
        if runs_ahead:
            self._warn_of_lost_overlap("later work on the GPU waits for a step in the background")
        self._workers.start()
        try:
            with self._workers.using(flat):
                ticket = gpu.run(flat, lambda: start(whole, cap)) if gpu else start(whole, cap)
        except Error as error:
            # On the CPU no step has begun, so this is a refusal of the call itself.
            if gpu is None:
                raise
            return Handle(None, error)
        for tensor in lent if ticket is not None else []:
            self._workers.lend(tensor)
        if gpu is None:
            follow = None
        else:
            follow = gpu.fulfil(gpu.promise(), flat).wait if launches_here else gpu.hand_back
        return Handle(functools.partial(self._wait, ticket, lent, follow))

    def _wait(
        self, ticket: int | None, lent: list[torch.Tensor], follow: Callable[[], object] | None
    ) -> None:
        """`follow` has the current stream follow the step's work on the GPU."""
        with self._clock.running():
            try:
                if ticket is not None:
                    self._workers.wait(ticket, lent)
            finally:
                if follow is not None:
                    follow()
        self._note_result(lent[0])

    def _note_result(self, flat: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(flat)
        if isinstance(self._watch, FlatWatch):
            self._momentum.check_residual(self._engine)
            _late_start.check(self)
            self._watch.note_result(flat, self._scaler)

    def _find_scaler(self) -> torch.amp.GradScaler | None:
        return super()._find_scaler() if self._reduces_gradients else None

    def _bucket_bytes(self, whole: BucketSpec | Exception, fits_queue: bool = False) -> int:
        """The first step decides, since other buckets would lose the state kept for these."""
        if isinstance(whole, Exception):
            return 0
        if not self._bucket_elements:
            least = math.ceil(self._length / _MOST_BUCKETS_AHEAD) if fits_queue else 0
            self._bucket_elements = max(_BUCKET_ELEMENTS, least)
        return self._model.bucket_cap_bytes or self._bucket_elements * DTYPES[whole.dtype].itemsize

    def _describe_step(self, flat: torch.Tensor) -> BucketSpec:
        if not isinstance(flat, torch.Tensor):
            raise UsageError(f"reduce takes a torch.Tensor, not {type(flat).__name__}")
        if flat.numel() != self._length:
            raise UsageError(
                f"the tensor has {flat.numel()} elements, and the shapes add up to {self._length}"
            )
        self._begin_step()
        whole = self._describe_bucket(flat, self._indices)
        if not self._has_dtype:
            self._engine.set_dtype(whole.dtype)
        return whole


class Handle:
    """A step that `Reducer.reduce` has started."""

    def __init__(self, wait: Callable[[], object] | None, error: Error | None = None) -> None:
        self._wait, self._error = wait, error

    def wait(self) -> None:
        """Returns once the result is there, or raises the step's error.

        On a GPU, it makes the current stream wait. Over NCCL the caller itself waits only in a
        step whose results are checked.
        """
        if self._wait is not None:
            try:
                self._wait()
            except Error as error:
                self._error = error
            self._wait = None
        if self._error is not None:
            raise self._error


def _bytes(megabytes: object) -> int:
    """0 stands for the default."""
    if megabytes is None:
        return 0
    if isinstance(megabytes, bool) or not isinstance(megabytes, Real) or not float(megabytes) > 0:
        raise UsageError(f"bucket_mb must be a positive number, and is {megabytes!r}")
    return math.ceil(min(float(megabytes) * 2**20, sys.maxsize))


def _describe(shapes: Mapping[str, Sequence[int]], device: object, bucket_mb: object) -> Model:
    if not isinstance(shapes, Mapping):
        raise UsageError(f"shapes must be a dict of names and shapes, not {type(shapes).__name__}")
    parameters = []
    for name, shape in shapes.items():
        if not isinstance(name, str) or not isinstance(shape, Iterable) or torch.is_tensor(shape):
            raise UsageError(
                f"shapes must map names to tuples of sizes, and maps {name!r} to a "
                f"{type(shape).__name__}"
            )
        sizes = tuple(_arguments.count(f"each size of {name!r}", size) for size in shape)
        parameters.append(ParameterSpec(name, sizes, "f32"))
    return Model(parameters, _cuda.resolve(device), None, _bytes(bucket_mb))
