"""Tensors as the native module takes them: by address, with the host's names for dtypes."""

from typing import NamedTuple

import torch

GRADIENT_DTYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
DTYPE_NAMES = GRADIENT_DTYPES | {
    torch.int32: "i32",
    torch.int64: "i64",
    torch.int8: "i8",
    torch.uint8: "u8",
}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


class LocationSpec(NamedTuple):
    """At most one of these."""

    node: int | None = None
    counted: tuple[int, int] | None = None
    """The ranks in each node, and this one's global rank."""
    mesh: tuple[list[int], list[int]] | None = None
    """The ranks that have this replica, and those that have this shard."""


class SettingsSpec(NamedTuple):
    threads: int
    group: int
    lanes: int
    seed: int = 0
    location: LocationSpec = LocationSpec()
    bucket_bytes: int = 0
    prefers_nodes: bool = False
    """What ranks have agreed on, for a job that doesn't say where to compress."""
    is_elastic: bool = False
    commits: bool = False
    """The caller says when a step counts. Until then, leaving the group undoes it."""


class ParameterSpec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    strides: tuple[int, ...] | None = None
    cuts: tuple[tuple[int, int, int], ...] = ()
    """Each axis that a shard is cut along, its start there, and the whole parameter's size."""
    tensor_part: str | None = None
    """Which part of a tensor-parallel layer that whole is."""
    aliases: tuple[str, ...] = ()


class BucketSpec(NamedTuple):
    parameters: list[int]
    address: int
    dtype: str
    length: int
    loss_scale: float | None
    loss_scale_address: int | None
    used: list[bool] | None = None
    is_joined_rank: bool = False
    discards_unused: bool = False
    may_be_skipped: bool = False


Strided = tuple[int, tuple[int, ...]]
"""An address, and strides in elements."""
PieceSpec = tuple[
    tuple[int, ...],
    int,
    tuple[str, Strided] | None,
    Strided,
    Strided | None,
    Strided | None,
    Strided | None,
]
"""The fields of the host's `Piece`, in their order."""


class StateSpec(NamedTuple):
    header: str
    tensors: dict[str, tuple[str, tuple[int, ...], int, int]]


class RuleSpec(NamedTuple):
    patterns: list[str]
    hook: str | None
    options: list[tuple[str, object]]


class PolicySpec(NamedTuple):
    """What a caller may set beside the hook and its options. `None` leaves the config's."""

    on_failure: str | None
    exclude: list[str]
    between: str | None
    rules: list[RuleSpec] | None
    measure_every: int | None
