"""Lets the hooks of all tensor-parallel ranks save to one directory."""

import os

from gradhook._common import _arguments
from gradhook._common._arguments import Path
from gradhook._errors import attempt
from gradhook._hook import Hook
from gradhook._tensor_parallel._copies import Copies


class GroupFolders(Hook):
    _copies: Copies

    def save(self, directory: Path) -> None:
        super().save(self._own_folder(directory) or directory)

    def load(self, directory: Path) -> None:
        if self._copies.place:
            own = self._own_folder(directory)
            is_here = own is not None and os.path.isdir(own)
            # The caller, or an adapter, may have given each group a directory of its own.
            if self._engine.holds_anywhere("a look for a checkpoint", is_here):
                directory = own or directory
        super().load(directory)

    def _own_folder(self, directory: Path) -> str | None:
        """None also for what is no path, which all ranks then refuse."""
        path = attempt(lambda: _arguments.path("the directory", directory))
        if isinstance(path, Exception) or not self._copies.place:
            return None
        return os.path.join(path, "-".join(["tensor", *map(str, self._copies.place)]))
