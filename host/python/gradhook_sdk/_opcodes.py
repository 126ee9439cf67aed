"""The terms of an expression: each one's code in hook.wit, and the shape of its result.

A new term takes a line here, and a method of `Expr`.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradhook_sdk._arguments import Shape


class Op(NamedTuple):
    code: int
    shape: Callable[[Sequence[Shape], int], Shape]
    """From the arguments' shapes and the operand. The host reports arguments that don't fit."""


def _broadcast(shapes: Sequence[Shape], operand: int = 0) -> Shape:
    axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in axes)[::-1]


def _reduced(shapes: Sequence[Shape], operand: int) -> Shape:
    return (*shapes[0][: operand - 1], 1, *shapes[0][operand:]) if operand else ()


def _product(shapes: Sequence[Shape], operand: int) -> Shape:
    left, right = shapes
    return (*_broadcast([left[:-2], right[:-2]]), *left[-2:-1], *right[-1:])


def _first(shapes: Sequence[Shape], operand: int) -> Shape:
    return shapes[0]


TENSOR = Op(0, _broadcast)
CONSTANT = Op(1, _broadcast)
NEGATE = Op(16, _broadcast)
ABS = Op(17, _broadcast)
SIGN = Op(18, _broadcast)
SQRT = Op(19, _broadcast)
ROUND = Op(20, _broadcast)
FLOOR = Op(21, _broadcast)
IS_FINITE = Op(22, _broadcast)
LOG2 = Op(23, _broadcast)
EXP2 = Op(24, _broadcast)
ADD = Op(32, _broadcast)
SUBTRACT = Op(33, _broadcast)
MULTIPLY = Op(34, _broadcast)
DIVIDE = Op(35, _broadcast)
MINIMUM = Op(36, _broadcast)
MAXIMUM = Op(37, _broadcast)
LESS = Op(38, _broadcast)
LESS_OR_EQUAL = Op(39, _broadcast)
EQUAL = Op(40, _broadcast)
NOT_EQUAL = Op(41, _broadcast)
SELECT = Op(48, _broadcast)
SUM = Op(64, _reduced)
MIN = Op(65, _reduced)
MAX = Op(66, _reduced)
NORM = Op(67, _reduced)
MATMUL = Op(80, _product)
HADAMARD = Op(96, _first)
SEARCH = Op(112, _first)
LOOK_UP = Op(113, _first)
