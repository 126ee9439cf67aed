"""A hook's state in `torch.distributed.checkpoint`, or DCP.

DCP keeps one copy of each key for all ranks, and loads only the keys and shapes that it is given.
Ranks' states differ, and a new hook has no tensors yet. So each rank's state goes under a key of its
own, in a tuple, which DCP stores and loads whole.
"""

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from gradhook import _arguments, _state
from gradhook._errors import CheckpointError, UsageError, attempt

if TYPE_CHECKING:
    from gradhook._job import Job

_RANKS = "gradhook_ranks"
_CALLERS = {f"torch.distributed.checkpoint.state_dict_{role}" for role in ("saver", "loader")}


class DistributedState:
    """Stands for a hook or a reducer in `torch.distributed.checkpoint`.

    The hook itself will do, unless you call `state_dict()` before DCP does, or load a checkpoint of
    other ranks or shards. Then give the number of ranks that saved as `saved_world_size`.
    """

    def __init__(self, hook: "Job", saved_world_size: int | None = None) -> None:
        self._hook, self._saved_world_size = hook, saved_world_size
        if saved_world_size is not None:
            self._saved_world_size = _arguments.count("saved_world_size", saved_world_size)

    def state_dict(self) -> dict[str, Any]:
        place = self._hook._place
        # A model-parallel job may have one key for the hooks of all its groups.
        prefix = f"group_{place.group}_rank_" if place.group else "rank_"
        if self._saved_world_size is None:
            return {_RANKS: {f"{prefix}{place.rank}": (_state.take(self._hook._engine),)}}
        ranks = range(self._saved_world_size)
        return {_RANKS: {f"{prefix}{rank}": _Placeholder() for rank in ranks}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._hook.load_state_dict(state)
        self._saved_world_size = None


class _Placeholder:
    def __reduce__(self) -> NoReturn:
        raise UsageError("saved_world_size is for loading; leave it out to save")


def is_calling() -> bool:
    """Whether DCP is asking for a state, itself or through an object of the user's."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") not in _CALLERS:
        frame = frame.f_back
    return frame is not None


def restore(hook: "Job", given: Any) -> None:
    """Takes what `DistributedState` gives, or else plain states."""
    if not isinstance(given, Mapping) or _RANKS not in given:
        return _state.restore(hook._engine, given)
    states = attempt(lambda: [state for (state,) in given[_RANKS].values()])
    try:
        _state.restore(hook._engine, None if isinstance(states, Exception) else states)
    except CheckpointError as error:
        raise CheckpointError(
            f"{error}\nIf other ranks or shards saved this checkpoint, load it into "
            "gradhook.DistributedState(hook, saved_world_size=...)."
        ) from None
