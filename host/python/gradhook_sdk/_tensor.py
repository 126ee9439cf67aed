"""Formulas and tensors. Each makes the other, so they share a file."""

from __future__ import annotations

import builtins
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any, Union, cast, overload

from gradhook_sdk import _arguments, _dtype, _slicing
from gradhook_sdk import _opcodes as op
from gradhook_sdk._arguments import Shape, Sizes
from gradhook_sdk._dtype import DType
from gradhook_sdk._host import ops, tensors, types
from gradhook_sdk._slicing import Index

Operand = Union["Expr", float]
Subscript = Union[Index, "Tensor", tuple[Index, ...]]

_MOST_TERMS = 128
"""The host refuses more."""


class Expr:
    """A formula over tensors and numbers, which broadcast as in NumPy.

    Nothing is computed until it is assigned, and it reads its tensors at that point, in one pass.
    A view, such as `reshape` gives, needs memory. So it computes the formula, which is then a `Tensor`.
    """

    __slots__ = ("_arguments", "_dtype", "_op", "_operand", "_origin", "_shape", "handle")

    def __init__(self, kind: op.Op, *arguments: Operand, operand: int = 0) -> None:
        self._op, self._operand = kind, operand
        self._arguments = [expression(argument) for argument in arguments]
        self._shape: Shape | None = None

    @property
    def shape(self) -> Shape:
        if self._shape is None:
            self._shape = self._op.shape([each.shape for each in self._arguments], self._operand)
        return self._shape

    @property
    def dtype(self) -> DType:
        """What `eval` gives."""
        return DType.float32

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @overload
    def size(self) -> Shape: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Shape | int:
        return self.shape if dim is None else self.shape[_arguments.axis(dim, self.ndim)]

    def numel(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={list(self.shape)}, dtype={self.dtype})"

    def __bool__(self) -> bool:
        raise TypeError(
            f"{self!r} has no value yet; choose with gradhook_sdk.where, or wait for it with item()"
        )

    def __float__(self) -> float:
        raise TypeError(f"{self!r} has no value yet; wait for it with item()")

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else repr(self)

    def eval(self) -> Tensor:
        """Computes it into new float32 memory."""
        return Tensor(ops.evaluate(terms(self)), self._shape, DType.float32)

    def to(self, dtype: DType) -> Tensor:
        """Computes it into new memory, always. Casts to integers truncate and saturate."""
        return zeros(self.shape, dtype=dtype).copy_(self)

    def clone(self) -> Tensor:
        return self.to(self.dtype)

    def item(self) -> float:
        """Its only element. This is a `read`."""
        if self.numel() != 1:
            raise ValueError(f"item() needs one element, and this is {self!r}")
        value: float = read(self)[0][0]
        return value

    def tolist(self) -> Any:
        """Its elements in nested lists. This is a `read`."""
        nested: list[Any] = read(self)[0]
        for axis in range(self.ndim - 1, 0, -1):
            size, count = self.shape[axis], math.prod(self.shape[:axis])
            nested = [nested[row * size : (row + 1) * size] for row in range(count)]
        return nested if self.shape else nested[0]

    # Elementwise

    def __add__(self, other: Operand) -> Expr:
        return Expr(op.ADD, self, other)

    def __radd__(self, other: float) -> Expr:
        return Expr(op.ADD, other, self)

    def __sub__(self, other: Operand) -> Expr:
        return Expr(op.SUBTRACT, self, other)

    def __rsub__(self, other: float) -> Expr:
        return Expr(op.SUBTRACT, other, self)

    def __mul__(self, other: Operand) -> Expr:
        return Expr(op.MULTIPLY, self, other)

    def __rmul__(self, other: float) -> Expr:
        return Expr(op.MULTIPLY, other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return Expr(op.DIVIDE, self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return Expr(op.DIVIDE, other, self)

    def __matmul__(self, other: Expr) -> Expr:
        return Expr(op.MATMUL, self, other)

    def __pow__(self, exponent: float) -> Expr:
        if not isinstance(exponent, int | float) or exponent not in (2, 0.5):
            raise ValueError("only the powers 2 and 0.5 exist; write (x.log2() * power).exp2()")
        return self * self if exponent == 2 else self.sqrt()

    def __neg__(self) -> Expr:
        return Expr(op.NEGATE, self)

    def __lt__(self, other: Operand) -> Expr:
        return Expr(op.LESS, self, other)

    def __le__(self, other: Operand) -> Expr:
        return Expr(op.LESS_OR_EQUAL, self, other)

    def __gt__(self, other: Operand) -> Expr:
        return Expr(op.LESS, other, self)

    def __ge__(self, other: Operand) -> Expr:
        return Expr(op.LESS_OR_EQUAL, other, self)

    def __eq__(self, other: Operand) -> Expr:  # type: ignore[override]
        return Expr(op.EQUAL, self, other)

    def __ne__(self, other: Operand) -> Expr:  # type: ignore[override]
        return Expr(op.NOT_EQUAL, self, other)

    __hash__ = object.__hash__

    def abs(self) -> Expr:
        return Expr(op.ABS, self)

    __abs__ = abs

    def sign(self) -> Expr:
        return Expr(op.SIGN, self)

    def sqrt(self) -> Expr:
        return Expr(op.SQRT, self)

    def round(self) -> Expr:
        """Ties go to the even number."""
        return Expr(op.ROUND, self)

    def floor(self) -> Expr:
        return Expr(op.FLOOR, self)

    def isfinite(self) -> Expr:
        return Expr(op.IS_FINITE, self)

    def log2(self) -> Expr:
        return Expr(op.LOG2, self)

    def exp2(self) -> Expr:
        return Expr(op.EXP2, self)

    def clamp(self, min: Operand | None = None, max: Operand | None = None) -> Expr:
        raised = self if min is None else maximum(self, min)
        return raised if max is None else minimum(raised, max)

    def hadamard(self) -> Expr:
        """The Walsh-Hadamard transform along the last dim, a power of two up to 4,096.

        It keeps a row's norm, and is its own inverse. With `signs`, it rotates at random.
        """
        return Expr(op.HADAMARD, self)

    # Reductions. Dropping a dim takes a view, so that computes the result.

    def sum(self, dim: int | None = None, keepdim: bool = False) -> Expr:
        return self._reduce(op.SUM, dim, keepdim)

    def mean(self, dim: int | None = None, keepdim: bool = False) -> Expr:
        total = self.sum(dim, keepdim)
        return total / (self.numel() if dim is None else self.shape[dim])

    def amin(self, dim: int | None = None, keepdim: bool = False) -> Expr:
        return self._reduce(op.MIN, dim, keepdim)

    def amax(self, dim: int | None = None, keepdim: bool = False) -> Expr:
        return self._reduce(op.MAX, dim, keepdim)

    def min(self, dim: None = None) -> Expr:
        if dim is not None:
            raise TypeError("min takes no dim, as it gives no indices; use amin or minimum")
        return self.amin()

    def max(self, dim: None = None) -> Expr:
        if dim is not None:
            raise TypeError("max takes no dim, as it gives no indices; use amax or maximum")
        return self.amax()

    def norm(self, *, dim: int | None = None, keepdim: bool = False) -> Expr:
        """The Euclidean norm. It overflows only if the result does."""
        return self._reduce(op.NORM, dim, keepdim)

    def _reduce(self, kind: op.Op, dim: int | None, keepdim: bool) -> Expr:
        if dim is None:
            return Expr(kind, self).reshape([1] * self.ndim) if keepdim else Expr(kind, self)
        axis = _arguments.axis(dim, self.ndim)
        kept = Expr(kind, self, operand=axis + 1)
        return kept if keepdim else kept.squeeze(axis)

    # Views, which share a tensor's memory

    def _viewed(self) -> Tensor:
        """Or a write through the view would go to a copy, and be lost."""
        tensor = stored(self)
        if tensor is not self:
            self.__class__ = Tensor
            Tensor.__init__(cast(Tensor, self), tensor.handle, tensor._shape, tensor._dtype)
        return tensor

    def reshape(self, *shape: Sizes) -> Tensor:
        """One size may be -1. It never copies a tensor, so after `permute`, `clone` first."""
        sizes = _arguments.spread(shape)
        if sizes.count(-1) == 1:
            known = -math.prod(sizes)
            if known <= 0 or self.numel() % known:
                raise ValueError(f"{self!r} can't have the shape {sizes}")
            sizes[sizes.index(-1)] = self.numel() // known
        sizes = _arguments.shape(sizes)
        return Tensor(tensors.reshape(self._viewed().handle, sizes), tuple(sizes))

    view = reshape

    def flatten(self) -> Tensor:
        return self.reshape(self.numel())

    def squeeze(self, dim: int) -> Tensor:
        axis = _arguments.axis(dim, self.ndim)
        if self.shape[axis] != 1:
            return self._viewed()
        return self.reshape(self.shape[:axis] + self.shape[axis + 1 :])

    def unsqueeze(self, dim: int) -> Tensor:
        axis = _arguments.axis(dim, self.ndim + 1)
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def permute(self, *dims: Sizes) -> Tensor:
        axes = [_arguments.axis(dim, self.ndim) for dim in _arguments.spread(dims)]
        shape = tuple(self.shape[axis] for axis in axes)
        return Tensor(tensors.permute(self._viewed().handle, axes), shape)

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        axes = list(range(self.ndim))
        first, second = _arguments.axis(dim0, self.ndim), _arguments.axis(dim1, self.ndim)
        axes[first], axes[second] = second, first
        return self.permute(axes)

    @property
    def T(self) -> Tensor:
        """All dims reversed."""
        return self.permute(range(self.ndim)[::-1])

    def t(self) -> Tensor:
        return self.mT if self.ndim > 1 else self._viewed()

    @property
    def mT(self) -> Tensor:
        """The last two dims swapped."""
        return self.transpose(-2, -1)

    def expand(self, *shape: Sizes) -> Tensor:
        """Repeats dims of size 1, and adds dims in front. The result is read-only."""
        sizes = _arguments.spread(shape)
        for back in range(1, builtins.min(len(sizes), self.ndim) + 1):
            sizes[-back] = self.shape[-back] if sizes[-back] == -1 else sizes[-back]
        sizes = _arguments.shape(sizes)
        return Tensor(tensors.broadcast(self._viewed().handle, sizes), tuple(sizes))

    def __getitem__(self, key: Subscript) -> Tensor:
        if isinstance(key, Tensor):
            return self._vector(key).gather(0, key)
        parts = key if isinstance(key, tuple) else (key,)
        view = Tensor(*_slicing.view(self._viewed().handle, self.shape, parts))
        view._origin = (self, key)
        return view

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self!r} has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        whole = self._viewed()
        return (whole[row] for row in range(len(self)))

    def gather(self, dim: int, index: Tensor) -> Tensor:
        """Each row's elements at `index`, with 0 for -1. `dim` must be the last."""
        self._require_last(dim)
        index = written(index, "an index")
        target = zeros(index.shape, dtype=self.dtype)
        ops.gather(target.handle, stored(self).handle, index.handle)
        return target

    def _vector(self, index: Tensor) -> Tensor:
        if self.ndim != 1:
            raise IndexError(f"{index!r} can index only a vector, not {self!r}; flatten it first")
        return stored(self)

    def _require_last(self, dim: int) -> None:
        if _arguments.axis(dim, self.ndim) != self.ndim - 1:
            raise ValueError(f"indices work along the last dim, not dim {dim}; transpose first")


class Tensor(Expr):
    """A view of the host's memory. It is valid until the hook's function returns.

    Arithmetic on it gives an `Expr`. `x[...] = y`, `+=` and methods that end in `_` write to it.
    """

    __slots__ = ()

    def __init__(self, handle: int, shape: Shape | None = None, dtype: DType | None = None) -> None:
        self.handle = self._operand = handle
        self._op, self._arguments, self._shape, self._dtype = op.TENSOR, [], shape, dtype
        self._origin: tuple[Expr, Subscript] | None = None

    @property
    def shape(self) -> Shape:
        if self._shape is None:
            axes = range(tensors.axis_count(self.handle))
            self._shape = tuple(tensors.axis_size(self.handle, axis) for axis in axes)
        return self._shape

    @property
    def dtype(self) -> DType:
        if self._dtype is None:
            self._dtype = DType(tensors.dtype_of(self.handle))
        return self._dtype

    def copy_(self, source: Operand) -> Tensor:
        """Overwrites it with `source`, broadcast to its shape and cast to its dtype."""
        ops.assign(self.handle, terms(source))
        return self

    fill_ = copy_

    def zero_(self) -> Tensor:
        return self.copy_(0)

    def __setitem__(self, key: Subscript, source: Operand) -> None:
        origin = source._origin if isinstance(source, Tensor) else None
        if isinstance(key, Tensor):
            self._vector(key).scatter_(0, key, source)
        # `x[a:b] += y` has written through its view already.
        elif not (origin and origin[0] is self and origin[1] is key):
            (self if key is ... else self[key]).copy_(source)

    def __iadd__(self, other: Operand) -> Tensor:
        return self.copy_(self + other)

    def __isub__(self, other: Operand) -> Tensor:
        return self.copy_(self - other)

    def __imul__(self, other: Operand) -> Tensor:
        return self.copy_(self * other)

    def __itruediv__(self, other: Operand) -> Tensor:
        return self.copy_(self / other)

    def __ipow__(self, exponent: float) -> Tensor:
        return self.copy_(self**exponent)

    def add_(self, other: Operand, *, alpha: float = 1) -> Tensor:
        return self.copy_(self + (other if alpha == 1 else other * alpha))

    def sub_(self, other: Operand, *, alpha: float = 1) -> Tensor:
        return self.copy_(self - (other if alpha == 1 else other * alpha))

    mul_, div_ = __imul__, __itruediv__

    def scatter_(self, dim: int, index: Tensor, source: Operand) -> Tensor:
        """Sets each row's elements at `index`. The last of equals wins, and -1 is skipped."""
        self._require_last(dim)
        ops.scatter(self.handle, written(index, "an index").handle, terms(source), 0)
        return self

    def scatter_add_(self, dim: int, index: Tensor, source: Operand) -> Tensor:
        """Adds to each row's elements at `index`, in order. An index of -1 is skipped."""
        self._require_last(dim)
        ops.scatter(self.handle, written(index, "an index").handle, terms(source), 1)
        return self

    def orthonormalize_(self, epsilon: float = 0.0) -> Tensor:
        """Makes each matrix's columns orthonormal, dividing each by its norm plus `epsilon`."""
        ops.orthonormalize(self.handle, float(epsilon))
        return self


def expression(value: Operand) -> Expr:
    if isinstance(value, Expr):
        return value
    if not isinstance(value, int | float):
        advice = "; make one with gradhook_sdk.tensor" * isinstance(value, list | tuple)
        raise TypeError(f"expected a tensor or a number, and got {type(value).__name__}{advice}")
    return Expr(op.CONSTANT, operand=int.from_bytes(struct.pack("<d", value), "little"))


def terms(value: Operand) -> list[Any]:
    """In postfix order, as the host takes them."""
    backwards, pending = list[Any](), [expression(value)]
    # A part that is used twice is written out twice, so a short loop can make billions of terms.
    while pending and len(backwards) <= _MOST_TERMS:
        term = pending.pop()
        backwards.append(types.Term(term._op.code, term._operand))
        pending += term._arguments
    return backwards[::-1]


def stored(value: Operand) -> Tensor:
    return value if isinstance(value, Tensor) else expression(value).eval()


def written(value: object, what: str) -> Tensor:
    """For an argument that a formula's float32 copy could not stand in for."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{what} must be a Tensor, and is {value!r}; use eval() or to(dtype)")
    return value


def zeros(*shape: Sizes, dtype: DType = DType.float32) -> Tensor:
    """Memory that lasts until the bucket is done."""
    sizes = _arguments.shape(shape)
    return Tensor(tensors.scratch(_dtype.code(dtype), sizes), tuple(sizes), dtype)


def zeros_like(other: Expr, *, dtype: DType | None = None) -> Tensor:
    return zeros(other.shape, dtype=dtype or other.dtype)


def tensor(values: float | Sequence[Any], *, dtype: DType = DType.float32) -> Tensor:
    """A small tensor from a number or from nested lists."""
    shape, flat = [], list[Any]([values])
    while flat and isinstance(flat[0], list | tuple | range):
        shape.append(len(flat[0]))
        if any(not isinstance(row, Sequence) or len(row) != shape[-1] for row in flat):
            raise ValueError(f"every list along dim {len(shape) - 1} needs {shape[-1]} items")
        flat = [item for row in flat for item in row]
    target = zeros(shape, dtype=dtype)
    ops.upload(target.handle, [float(value) for value in flat])
    return target


def read(*sources: Expr) -> list[list[Any]]:
    """Each small tensor's elements, in a flat list.

    The host must stop and compute, and can't replay the bucket, so read all that you need at once.
    """
    wanted = [stored(source) for source in sources]
    values = iter(ops.read([each.handle for each in wanted]) if wanted else ())
    kinds = [float if each.dtype.is_floating_point else int for each in wanted]
    return [
        [kind(next(values)) for _ in range(each.numel())]
        for each, kind in zip(wanted, kinds, strict=True)
    ]


def where(condition: Operand, yes: Operand, no: Operand) -> Expr:
    """`yes` where `condition` is non-zero, else `no`. Comparisons give 1 or 0."""
    return Expr(op.SELECT, condition, yes, no)


def minimum(a: Operand, b: Operand) -> Expr:
    return Expr(op.MINIMUM, a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    return Expr(op.MAXIMUM, a, b)


def bucketize(input: Expr, boundaries: Expr) -> Expr:
    """How many of `boundaries`, a sorted vector of 1 to 256, are below each element."""
    return Expr(op.SEARCH, input, boundaries)


def look_up(table: Expr, codes: Expr) -> Expr:
    """The entry of `table`, a vector of 1 to 256, for each code. Codes truncate and saturate."""
    return Expr(op.LOOK_UP, codes, table)
