"""A hook's folder in a framework's checkpoint, where each process writes a file on its own."""

import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from gradhook._common import _arguments
from gradhook._common._tensors import bytes_at
from gradhook._core._state import State, header
from gradhook._errors import CheckpointError, attempt

_FILE = re.compile(r"rank-(\d+)\.pt")
# What `Hook.save` writes, as the adapters of earlier releases did.
_INDEX = "gradhook-checkpoint.json"
_INDEXED_FILE = re.compile(r"gradhook-\d+-rank-\d+\.safetensors")


class Folder:
    def __init__(self, path: _arguments.Path) -> None:
        self.path = Path(path).absolute()
        self._opened: dict[int, tuple[State, int]] = {}
        """With their checksums. They stay readable if the folder is deleted or saved to."""

    def write(self, state: State | None) -> None:
        """Replaces this process's file at once, or with `None` removes it."""
        file = self._file(dist.get_rank())
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file.unlink(missing_ok=True) if state is None else _write_whole(state, file)
            self._clear_up()
        except (OSError, RuntimeError) as error:
            raise CheckpointError(
                f"a checkpoint can't be written to {self.path}: {error}; choose a writable folder "
                "with enough space"
            ) from error

    def ranks(self) -> set[int]:
        """Those whose files this process can see."""
        listed = {int(found[1]) for found in map(_FILE.fullmatch, self._names()) if found}
        return listed | self._opened.keys()

    def own(self) -> dict[int, State]:
        return {rank: self._open(rank) for rank in self.ranks() & {dist.get_rank()}}

    def all(self) -> dict[int, State]:
        return {rank: self._open(rank) for rank in sorted(self.ranks())}

    def read(self, key: int) -> State:
        """One that `own` or `all` has listed, checked for damage."""
        state, checksum = self._opened[key]
        if _checksum(state) != checksum:
            raise _damaged(self._file(key), "its checksum differs")
        return state

    def has_index(self) -> bool:
        return (self.path / _INDEX).exists()

    def indexed_header(self, rank: int) -> dict[str, Any] | None:
        """That of a rank's file from `Hook.save`, if it can be read."""

        def read() -> dict[str, Any]:
            generation = json.loads((self.path / _INDEX).read_text())["generation"]
            with open(self.path / f"gradhook-{generation}-rank-{rank}.safetensors", "rb") as file:
                index = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            return header(index["__metadata__"])

        found = attempt(read)
        return None if isinstance(found, Exception) else found

    def _open(self, rank: int) -> State:
        if rank not in self._opened:
            file = self._file(rank)
            try:
                saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
                self._opened[rank] = saved["state"], saved["crc32"]
            except Exception as error:
                raise _damaged(file, error) from error
        return self._opened[rank][0]

    def _clear_up(self) -> None:
        """Removes what no process of this job will replace."""
        for name in self._names():
            found = _FILE.fullmatch(name)
            is_of_larger_job = found is not None and int(found[1]) >= dist.get_world_size()
            if is_of_larger_job or name == _INDEX or _INDEXED_FILE.fullmatch(name):
                (self.path / name).unlink(missing_ok=True)

    def _file(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.pt"

    def _names(self) -> list[str]:
        return os.listdir(self.path) if self.path.is_dir() else []


def _write_whole(state: State, path: Path) -> None:
    partial = path.with_suffix(".partial")
    try:
        with open(partial, "wb") as file:
            torch.save({"state": state, "crc32": _checksum(state)}, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(state: State) -> int:
    """`torch.load` checks none."""
    total = 0
    for key, value in sorted(state.items()):
        total = zlib.crc32(key.encode(), total)
        if isinstance(value, str):
            total = zlib.crc32(value.encode(), total)
        elif value.nbytes:
            dense = value.contiguous()
            total = zlib.crc32(bytes_at(dense.data_ptr(), dense.nbytes), total)
    return total


def _damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{path} is truncated or damaged ({cause}); copy it again, use an earlier checkpoint, or "
        "delete the file to go on without that rank's state"
    )
