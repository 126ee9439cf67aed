"""Gradient averaging without DDP."""

import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, overload

import torch
import torch.distributed as dist

from gradhook._comm import _cuda
from gradhook._common import _arguments
from gradhook._common._arguments import Keywords, Options, Path, Rules
from gradhook._common._optimizers import Optimizers, groups_of
from gradhook._common._specs import ParameterSpec
from gradhook._core._catch_up import Rejoined, Stateful
from gradhook._core._front_end import FrontEnd
from gradhook._core._rejoining_session import RejoiningSession
from gradhook._core._session import ModelInfo
from gradhook._errors import Error, UsageError, log
from gradhook._trainer._flat_watch import FlatWatch
from gradhook._trainer._momentum import momentum_of

# A reducer can't see whether it is given gradients or changes of weights. Outer optimizers, which
# take the latter, have rates near 1, and few others come close.
_LOWEST_OUTER_RATE = 0.3
_DIVERGENCE = (
    "the optimizer has momentum and a high rate, as the outer one of local SGD has. "
    "If this reducer averages changes of weights, and not gradients: "
    "the hook keeps a residual, which delays part of each round's change, and outer momentum can "
    "make training diverge on such delays; set the outer momentum to 0, or use a hook without a "
    "residual, such as quantize"
)


class Reducer(FrontEnd[RejoiningSession]):
    """Averages a flat tensor over ranks through a hook: for custom loops, local SGD, benchmarks.

    `shapes` gives each tensor's name and shape, in their order in the flat tensor. Every rank of
    `group` makes one. Without `group`, that is the default group if there is one, and otherwise
    this process alone. `device` is where the tensor will be. The hook gets it in buckets of whole
    tensors, which end once they have `bucket_mb` MiB, or by default 25 MiB's worth of float32
    elements. The other arguments are those of `register`.

    An `elastic` reducer copies the hook's state before each step, so that `rejoin` can undo one
    that fails. Without `group`, it is made alone, and gets its peers from `rejoin`.
    """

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
        elastic: bool = False,
    ) -> None:
        keywords = Keywords.from_arguments(locals())
        group = _arguments.process_group(group, elastic)
        describe = functools.partial(_describe, shapes, device, bucket_mb)
        super().__init__(GradientSession(describe, keywords, group, False))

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
            return Handle(self._session.start(flat))
        self._session.reduce(flat)
        return None

    def rejoin(
        self, group: dist.ProcessGroup | None = None, state: Sequence[Stateful] = ()
    ) -> Rejoined:
        """Goes on among the ranks of `group`, which all call it, also after a `TransportError`.

        Members keep their own state, without any step that has failed. Those that are behind get
        the step, the hook's shared state, and the objects in `state`, such as `[model, optimizer]`.
        A rank with other shapes, hook or options gets a `MismatchError`, and the others go on.
        """
        facts = {"the class": "Reducer"}.copy
        return self._session.rejoin_and_catch_up(_arguments.process_group(group), state, facts)


class GradientSession(RejoiningSession):
    """Its results are gradients, which a trainer scales, clips and applies."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        watch = FlatWatch(self.engine, self.model.parameters, self.momentum.optimizers())
        self.watch = self._flat_watch = watch
        self._may_warn = True

    def _note_result(self, flat: torch.Tensor) -> None:
        super()._note_result(flat)
        # A hook makes its residual only when it needs it.
        groups = groups_of(*self.momentum.optimizers())
        if self._may_warn and any(map(_may_be_outer, groups)) and self.engine.has_large_residual():
            self._may_warn = False
            log.warning(_DIVERGENCE)
        self._warn_of_late_start()
        self._flat_watch.note_result(flat, self._scaler)


class Handle:
    """A step that `Reducer.reduce` has started."""

    def __init__(self, wait: Callable[[], object]) -> None:
        self._wait: Callable[[], object] | None = wait
        self._error: Error | None = None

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


def _may_be_outer(group: Mapping[str, Any]) -> bool:
    if (rate := group.get("lr")) is None:
        return False
    # Reading a rate that is on a GPU would wait.
    is_readable = not torch.is_tensor(rate) or rate.device.type == "cpu"
    return is_readable and bool(rate >= _LOWEST_OUTER_RATE) and momentum_of(group) is not None


def _bytes(megabytes: object) -> int:
    """0 stands for the default."""
    if megabytes is None:
        return 0
    if isinstance(megabytes, bool) or not isinstance(megabytes, Real) or not float(megabytes) > 0:
        raise UsageError(f"bucket_mb must be a positive number, and is {megabytes!r}")
    return math.ceil(min(float(megabytes) * 2**20, sys.maxsize))


def _describe(shapes: Mapping[str, Sequence[int]], device: object, bucket_mb: object) -> ModelInfo:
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
    return ModelInfo(parameters, _cuda.resolve(device), None, _bytes(bucket_mb))
