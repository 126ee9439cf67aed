"""A hook's state in `torch.distributed.checkpoint`, or DCP.

DCP keeps one copy of each key for all ranks, and loads only the keys and shapes that it is given.
Ranks' states differ, and a new hook has no tensors yet. So each rank's state goes under a key of its
own, in a tuple, which DCP stores and loads whole.
"""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from gradhook._comm._groups import RankInfo
from gradhook._core import _state
from gradhook._errors import CheckpointError, UsageError, attempt
from gradhook._torch_compat import dcp_reader

_RANKS = "gradhook_ranks"


class _Placeholder:
    def __reduce__(self) -> NoReturn:
        raise UsageError("saved_world_size is for loading; leave it out to save")


class _AllSaved(dict[str, Any]):
    """Between them, the ranks have asked for every state that the checkpoint has."""


def pack(
    rank_info: RankInfo, take_state: Callable[[], object], saved_world_size: int | None = None
) -> dict[str, Any]:
    # A model-parallel job may have one key for the hooks of all its groups.
    prefix = f"group_{rank_info.group}_rank_" if rank_info.group else "rank_"
    saved, everyone = _saved_keys(prefix), _keys(prefix, rank_info.world_size)
    if saved is not None and saved != everyone:
        return {_RANKS: _AllSaved({key: _Placeholder() for key in sorted(saved)})}
    if saved is None and saved_world_size is not None:
        return {_RANKS: {key: _Placeholder() for key in _keys(prefix, saved_world_size)}}
    own = {f"{prefix}{rank_info.rank}": (take_state(),)}
    return {_RANKS: own if saved is None else _AllSaved(own)}


def unpack(given: Any, world_size: int) -> object:
    """The states in what `pack` gives. Anything else stays as it is."""
    if not isinstance(given, Mapping) or _RANKS not in given:
        return given
    by_rank = given[_RANKS]
    try:
        states = [state for (state,) in by_rank.values()]
        saved = _state.header(states[0])
        saved_size, roles = (
            int(saved["world_size"]),
            {slot["role"] for slot in saved["slots"].values()},
        )
    except (AttributeError, CheckpointError, LookupError, TypeError, ValueError):
        raise CheckpointError(
            f"the checkpoint's {_RANKS!r} entry is missing or damaged; load the state as it was saved"
        ) from None
    # States that are in the checkpoint must not pass for lost ones.
    is_partial = not isinstance(by_rank, _AllSaved) and saved_size > max(world_size, len(states))
    if is_partial and roles - {"shared"}:
        raise CheckpointError(
            f"{saved_size} ranks saved this checkpoint, and only some of their states were read; "
            f"load it into gradhook.DistributedState(hook, saved_world_size={saved_size})"
        )
    return states


def _keys(prefix: str, world_size: int) -> set[str]:
    return {f"{prefix}{rank}" for rank in range(world_size)}


def _saved_keys(prefix: str) -> set[str] | None:
    """Those of the ranks' states in the checkpoint that DCP is loading, if it can be told."""
    reader = dcp_reader()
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
