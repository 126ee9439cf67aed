"""Parameters, and their gradients."""

from __future__ import annotations

import functools
import math
from typing import Any

from gradhook_sdk import _state
from gradhook_sdk._arguments import Shape, Sizes
from gradhook_sdk._collectives import mean_over_ranks
from gradhook_sdk._dtype import DType
from gradhook_sdk._host import context
from gradhook_sdk._state import Scope
from gradhook_sdk._tensor import Tensor


class Parameter:
    """A parameter of the model. `shape` is in memory order, also for channels-last weights."""

    def __init__(self, index: int, name: str, shape: Shape, dtype: DType) -> None:
        self.index, self.name, self.shape, self.dtype = index, name, shape, dtype
        self.state = Scope(_state.PARAMETER, index)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def matrix_shape(self) -> tuple[int, int]:
        """Its first dim by all the others. A scalar is 1 x 1."""
        return math.prod(self.shape[:1]), math.prod(self.shape[1:])

    def residual(self) -> Tensor:
        """The slot for gradient that this rank has not sent yet, in float32 and in `shape`."""
        return self.state._claim("residual", _state.RESIDUAL, self.shape, DType.float32, None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r}, shape={list(self.shape)}, dtype={self.dtype})"


@functools.cache
def parameters() -> tuple[Parameter, ...]:
    """Every parameter that the hook is given."""
    return tuple(
        Parameter(index, each.name, tuple(each.shape), DType(each.dtype))
        for index, each in enumerate(context.parameters())
    )


class Gradient(Parameter):
    """A parameter with its gradient.

    `input` is this rank's gradient, read-only. `output` starts as zeros, and must be written.
    """

    def __init__(self, parameter: Parameter, input: Tensor, output: Tensor) -> None:
        super().__init__(parameter.index, parameter.name, parameter.shape, parameter.dtype)
        self._input, self._output = input, output

    @property
    def input(self) -> Tensor:
        return self._input

    @property
    def output(self) -> Tensor:
        return self._output

    @output.setter
    def output(self, value: Tensor) -> None:
        # `g.output += x` sets it to itself.
        if value is not self._output:
            raise AttributeError("the output is the host's memory; write `g.output[...] = value`")

    def average(self) -> None:
        """Writes the exact mean over ranks to the output."""
        mean_over_ranks(self.input, out=self.output)

    def reshape(self, *shape: Sizes) -> Gradient:
        """The same gradient, with its input and output reshaped. `shape` stays the parameter's."""
        return Gradient(self, self.input.reshape(*shape), self.output.reshape(*shape))

    def flatten(self) -> Gradient:
        return self.reshape(self.numel())

    def as_matrix(self) -> Gradient:
        return self.reshape(self.matrix_shape)

    def add_to_residual(self) -> Tensor:
        """Error feedback: adds the input to the residual, and returns that in the input's shape.

        Compress it in the input's place, and subtract what you send.
        """
        return self.residual().reshape(self.input.shape).add_(self.input)


class Bucket(tuple[Gradient, ...]):
    """Gradients that became ready together. The trainer may regroup them between steps."""

    state = Scope(_state.LAYOUT)
    """The slots that belong to this grouping of parameters, and end with it."""


def bucket_of(handles: list[Any]) -> Bucket:
    def gradient(lent: Any) -> Gradient:
        parameter = parameters()[lent.parameter]
        shape = parameter.shape
        return Gradient(parameter, Tensor(lent.input, shape), Tensor(lent.output, shape))

    return Bucket(map(gradient, handles))
