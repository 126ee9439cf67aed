"""A hook's state for `torch.distributed.checkpoint`, or DCP, before DCP asks for it."""

from collections.abc import Mapping
from typing import Any

from gradhook._common import _arguments
from gradhook._core import _dcp_layout
from gradhook._core._front_end import FrontEnd, session_of
from gradhook._core._session import Session


class DistributedState:
    """Stands for a hook or a reducer in `torch.distributed.checkpoint`.

    The hook itself will do, unless you call `state_dict()` before DCP does. To load another number
    of ranks' checkpoint that way, give that number as `saved_world_size`.
    """

    def __init__(self, hook: FrontEnd[Session], saved_world_size: int | None = None) -> None:
        self._session, self._saved_world_size = session_of(hook), saved_world_size
        if saved_world_size is not None:
            self._saved_world_size = _arguments.count("saved_world_size", saved_world_size)

    def state_dict(self) -> dict[str, Any]:
        session = self._session
        return _dcp_layout.pack(session.rank_info, session.state_dict, self._saved_world_size)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._session.load_state_dict(state)
        self._saved_world_size = None
