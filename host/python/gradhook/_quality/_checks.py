"""What is refused before any run. Found later, these faults would cost the runs."""

import importlib
import os
from pathlib import Path

from gradhook._errors import UsageError


def installed(module: str, user: str, fix: str) -> None:
    try:
        importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise UsageError(
            f"{user} needs {module}, which can't be imported ({error}); {fix}"
        ) from None


def writable(path: Path) -> None:
    try:
        if path.is_dir() or not path.parent.is_dir():
            raise UsageError(f"{path} must be a file in a folder that exists")
        exists = path.exists()
        if not exists and path.is_symlink():
            raise unwritable(path, "it is a link to nothing")
        if not exists:
            # Permissions don't tell of every name or file system that refuses a file.
            path.touch(exist_ok=False)
            path.unlink()
    except OSError as error:
        raise unwritable(path, error.strerror) from None
    if exists and not os.access(path, os.W_OK):
        raise unwritable(path, "it is read-only")


def unwritable(path: Path, cause: str | None) -> UsageError:
    return UsageError(f"{path} can't be written: {cause}; give another path")


def plot_path(path: Path) -> None:
    if path.suffix.lower() not in (".svg", ".png"):
        raise UsageError(f"--plot takes a .svg or .png file, and got {path}")
    writable(path)
