"""Converts between the host's snapshots and state dicts."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from gradhook import _native
from gradhook._common._specs import DTYPE_NAMES, DTYPES, StateSpec
from gradhook._errors import CheckpointError, attempt, or_raise

State = dict[str, Any]

# Slots' keys all hold a slash, so none can be this.
HEADER = "gradhook"


def take(engine: _native.Engine) -> State:
    text, tensors = engine.snapshot()
    state: State = {HEADER: text}
    for key, (dtype, shape, data) in tensors.items():
        state[key] = (
            torch.frombuffer(data, dtype=DTYPES[dtype]).reshape(shape)
            if data
            else torch.empty(shape, dtype=DTYPES[dtype], device="cpu")
        )
    return state


def restore(engine: _native.Engine, given: object) -> None:
    """Takes a state or a list of them. Anything else, such as an exception, fails all ranks."""
    states = given if isinstance(given, list | tuple) else [given]
    borrowed: list[torch.Tensor] = []
    engine.restore(attempt(lambda: [_describe(or_raise(state), borrowed) for state in states]))


def header(state: object) -> dict[str, Any]:
    text = state.get(HEADER) if isinstance(state, Mapping) else None
    found = attempt(lambda: json.loads(text or ""))
    if not isinstance(found, dict) or not {"step", "rank", "world_size"} <= found.keys():
        raise CheckpointError("the checkpoint's gradhook state is damaged; use an earlier one")
    return found


def _describe(state: object, borrowed: list[torch.Tensor]) -> StateSpec:
    if not isinstance(state, Mapping) or not isinstance(state.get(HEADER), str):
        raise CheckpointError(
            f"the state has no {HEADER!r} entry; load what gradhook's state_dict() returned"
        )
    spec = StateSpec(state[HEADER], {})
    for key, value in state.items():
        if key == HEADER:
            continue
        if not isinstance(value, torch.Tensor) or value.dtype not in DTYPE_NAMES:
            kind = getattr(value, "dtype", type(value).__name__)
            raise CheckpointError(f"the saved {key!r} is {kind}; load the state as it was saved")
        tensor = value.detach().cpu().resolve_neg().contiguous()
        borrowed.append(tensor)
        dtype, shape = DTYPE_NAMES[tensor.dtype], tuple(tensor.shape)
        spec.tensors[key] = (dtype, shape, tensor.data_ptr(), tensor.nbytes)
    return spec
