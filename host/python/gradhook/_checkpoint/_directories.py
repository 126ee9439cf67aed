"""`Hook.save` and `Hook.load`, whose directory may be all tensor-parallel ranks', or a framework's."""

import os

from gradhook._checkpoint import _saved_states
from gradhook._checkpoint._rank_files import Folder
from gradhook._common import _arguments
from gradhook._common._arguments import Path
from gradhook._core._model_session import ModelSession
from gradhook._errors import attempt


def save(session: ModelSession, directory: Path) -> None:
    session.save(_own_folder(session, directory) or directory)


def load(session: ModelSession, directory: Path) -> None:
    holds_anywhere = session.engine.holds_anywhere
    if session.tensor_parallel_place:
        own = _own_folder(session, directory)
        # The caller, or an adapter, may have given each group a directory of its own.
        if holds_anywhere("a look for a checkpoint", own is not None and os.path.isdir(own)):
            directory = own or directory
    is_adapters = attempt(
        lambda: bool(Folder(directory).ranks()) and not Folder(directory).has_index()
    )
    if not (
        holds_anywhere("a load", is_adapters is True)
        and _saved_states.load(session, Folder(directory), session.group)
    ):
        session.load(directory)


def _own_folder(session: ModelSession, directory: Path) -> str | None:
    """None also for what is no path, which all ranks then refuse."""
    path = attempt(lambda: _arguments.path("the directory", directory))
    if isinstance(path, Exception) or not session.tensor_parallel_place:
        return None
    return os.path.join(path, "-".join(["tensor", *map(str, session.tensor_parallel_place)]))
