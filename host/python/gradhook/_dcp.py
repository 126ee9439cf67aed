"""A hook's state in `torch.distributed.checkpoint`, or DCP.

DCP keeps one copy of each key for all ranks, and loads only the keys and shapes that it is given.
Ranks' states differ, and a new hook has no tensors yet. So each rank's state goes under a key of its
own, in a tuple, which DCP stores and loads whole.
"""

import inspect
from collections.abc import Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any, NoReturn

from gradhook._common import _arguments
from gradhook._core import _state
from gradhook._errors import CheckpointError, UsageError, attempt

if TYPE_CHECKING:
    from gradhook._core._session import Job

_RANKS = "gradhook_ranks"
_CALLERS = {f"torch.distributed.checkpoint.state_dict_{role}" for role in ("saver", "loader")}


class DistributedState:
    """Stands for a hook or a reducer in `torch.distributed.checkpoint`.

    The hook itself will do, unless you call `state_dict()` before DCP does. To load another number
    of ranks' checkpoint that way, give that number as `saved_world_size`.
    """

    def __init__(self, hook: "Job", saved_world_size: int | None = None) -> None:
        self._hook, self._saved_world_size = hook, saved_world_size
        if saved_world_size is not None:
            self._saved_world_size = _arguments.count("saved_world_size", saved_world_size)

    def state_dict(self) -> dict[str, Any]:
        place = self._hook._place
        # A model-parallel job may have one key for the hooks of all its groups.
        prefix = f"group_{place.group}_rank_" if place.group else "rank_"
        saved, everyone = _saved_keys(prefix), _keys(prefix, place.world_size)
        if saved is not None and saved != everyone:
            return {_RANKS: _AllSaved({key: _Placeholder() for key in sorted(saved)})}
        if saved is None and self._saved_world_size is not None:
            return {_RANKS: {key: _Placeholder() for key in _keys(prefix, self._saved_world_size)}}
        own = {f"{prefix}{place.rank}": (self._hook._take_state(),)}
        return {_RANKS: own if saved is None else _AllSaved(own)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._hook.load_state_dict(state)
        self._saved_world_size = None


class _Placeholder:
    def __reduce__(self) -> NoReturn:
        raise UsageError("saved_world_size is for loading; leave it out to save")


class _AllSaved(dict[str, Any]):
    """Between them, the ranks have asked for every state that the checkpoint has."""


def is_calling() -> bool:
    """Whether DCP is asking for a state, itself or through an object of the user's."""
    return _caller() is not None


def restore(hook: "Job", given: Any) -> None:
    """Takes what `DistributedState` gives, or else plain states."""
    if isinstance(given, Mapping) and _RANKS in given:
        given = attempt(lambda: _unpack(given[_RANKS], hook._place.world_size))
    _state.restore(hook._engine, given)


def _unpack(by_rank: Any, world_size: int) -> list[Any]:
    try:
        states = [state for (state,) in by_rank.values()]
        saved_size, has_per_rank_state = _state.summary(states[0])
    except (AttributeError, LookupError, TypeError, ValueError):
        raise CheckpointError(
            f"the checkpoint's {_RANKS!r} entry is missing or damaged; load the state as it was saved"
        ) from None
    # States that are in the checkpoint must not pass for lost ones.
    is_partial = not isinstance(by_rank, _AllSaved) and saved_size > max(world_size, len(states))
    if is_partial and has_per_rank_state:
        raise CheckpointError(
            f"{saved_size} ranks saved this checkpoint, and only some of their states were read; "
            f"load it into gradhook.DistributedState(hook, saved_world_size={saved_size})"
        )
    return states


def _caller() -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") not in _CALLERS:
        frame = frame.f_back
    return frame


def _keys(prefix: str, world_size: int) -> set[str]:
    return {f"{prefix}{rank}" for rank in range(world_size)}


def _saved_keys(prefix: str) -> set[str] | None:
    """Those of the ranks' states in the checkpoint that DCP is loading, if it can be told."""
    frame = _caller()
    # DCP gives a `Stateful` no other way to see what it is about to load.
    reader = frame.f_locals.get("storage_reader") if frame else None
    paths = attempt(lambda: reader.read_metadata().state_dict_metadata) if reader else ()
    if isinstance(paths, Exception):
        return None  # DCP reads them again, and says what is wrong.
    by_hook: dict[str, set[str]] = {}
    for path in paths:
        hook, is_ours, rank = path.rpartition(f"{_RANKS}.{prefix}")
        if is_ours:
            by_hook.setdefault(hook, set()).add(prefix + rank)
    # A hook doesn't know its own key, so all in the checkpoint must be of the same ranks.
    first = next(iter(by_hook.values()), None)
    return first if all(keys == first for keys in by_hook.values()) else None
