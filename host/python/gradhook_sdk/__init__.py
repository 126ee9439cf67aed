"""Write a gradhook hook in Python. docs/python-hooks.md is the guide.

A hook runs only in gradhook's sandbox. Outside it, this package serves editors and type checkers.
"""

from gradhook_sdk._bucket import Bucket, Gradient, Parameter, parameters
from gradhook_sdk._collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    broadcast,
    mean_over_ranks,
)
from gradhook_sdk._context import (
    add_metric,
    calls_change,
    epoch,
    fail,
    log,
    loss_scale,
    rank,
    set_metric,
    step,
    trainer_value,
    world_size,
)
from gradhook_sdk._dtype import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    int8,
    int32,
    int64,
    uint8,
)
from gradhook_sdk._hook import Claims, Hook, hook
from gradhook_sdk._options import ensure
from gradhook_sdk._random import Key, dither, rand, randint, randn
from gradhook_sdk._rows import pack, select_above, top_k, unpack
from gradhook_sdk._state import Scope, model_state
from gradhook_sdk._tensor import (
    Expr,
    Tensor,
    maximum,
    minimum,
    read,
    tensor,
    where,
    zeros,
    zeros_like,
)

__all__ = [
    "Bucket",
    "Claims",
    "DType",
    "Expr",
    "Gradient",
    "Hook",
    "Key",
    "Parameter",
    "Scope",
    "Tensor",
    "add_metric",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "bfloat16",
    "broadcast",
    "calls_change",
    "dither",
    "ensure",
    "epoch",
    "fail",
    "float8_e4m3fn",
    "float8_e5m2",
    "float16",
    "float32",
    "hook",
    "int8",
    "int32",
    "int64",
    "log",
    "loss_scale",
    "maximum",
    "mean_over_ranks",
    "minimum",
    "model_state",
    "pack",
    "parameters",
    "rand",
    "randint",
    "randn",
    "rank",
    "read",
    "select_above",
    "set_metric",
    "step",
    "tensor",
    "top_k",
    "trainer_value",
    "uint8",
    "unpack",
    "where",
    "world_size",
    "zeros",
    "zeros_like",
]
