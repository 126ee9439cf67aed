"""Converts between the host's snapshots and state dicts."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from gradhook import _native
from gradhook._common._specs import DTYPE_NAMES, DTYPES, StateSpec
from gradhook._errors import CheckpointError, attempt

StateDict = Mapping[str, Any]

# Slots' keys all hold a slash, so none can be this.
_HEADER = "gradhook"


def take(engine: _native.Engine) -> dict[str, Any]:
    header, tensors = engine.snapshot()
    state: dict[str, Any] = {_HEADER: header}
    for key, (dtype, shape, data) in tensors.items():
        state[key] = (
            torch.frombuffer(data, dtype=DTYPES[dtype]).reshape(shape)
            if data
            else torch.empty(shape, dtype=DTYPES[dtype], device="cpu")
        )
    return state


def restore(engine: _native.Engine, given: object) -> None:
    """Takes a state or a list of them. Anything else, such as an exception, fails all ranks."""
    if isinstance(given, Exception):
        return engine.restore(given)
    states = given if isinstance(given, list | tuple) else [given]
    borrowed: list[torch.Tensor] = []
    engine.restore(attempt(lambda: [_describe(state, borrowed) for state in states]))


def summary(state: StateDict) -> tuple[int, bool]:
    """How many ranks saved, and whether this one had state of its own."""
    header = json.loads(state[_HEADER])
    roles = {slot["role"] for slot in header["slots"].values()}
    return int(header["world_size"]), bool(roles - {"shared"})


def _describe(state: object, borrowed: list[torch.Tensor]) -> StateSpec:
    if not isinstance(state, Mapping) or not isinstance(state.get(_HEADER), str):
        raise CheckpointError(
            f"the state has no {_HEADER!r} entry; load what gradhook's state_dict() returned"
        )
    spec = StateSpec(state[_HEADER], {})
    for key, value in state.items():
        if key == _HEADER:
            continue
        if not isinstance(value, torch.Tensor) or value.dtype not in DTYPE_NAMES:
            kind = getattr(value, "dtype", type(value).__name__)
            raise CheckpointError(f"the saved {key!r} is {kind}; load the state as it was saved")
        tensor = value.detach().cpu().resolve_neg().contiguous()
        borrowed.append(tensor)
        dtype, shape = DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)
        spec.tensors[key] = (dtype, shape, tensor.data_ptr(), tensor.nbytes)
    return spec
