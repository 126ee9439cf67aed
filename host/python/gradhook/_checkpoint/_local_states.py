"""What a rank adds to a framework's checkpoint under local steps.

Its `LocalSGD`, optimizers, scaler and schedulers differ from those of rank 0, which are all that a
framework saves. Here they are called its parts.
"""

import json
import os
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradhook._checkpoint import _serialized
from gradhook._checkpoint._rank_files import Folder
from gradhook._comm._peers import Peers
from gradhook._common._tensors import digest
from gradhook._core._state import State
from gradhook._errors import CheckpointError, log
from gradhook._torch_compat import local

KEY = "gradhook_local_steps"
"""Not that of a hook's state, so that either kind of job can go on from the other's weights."""


class _Header(NamedTuple):
    rank: int
    world_size: int
    save: str
    """The same on all ranks, if their states belong together."""
    steps: int
    """Since the ranks had the same weights."""
    weights: int | None
    """On rank 0, a digest of those that the framework saves."""


def pack(module: torch.nn.Module, parts: Iterable[Any], save: str, steps: int) -> State:
    saved = _serialized.as_bytes({key: part.state_dict() for key, part in _keyed(parts).items()})
    header = _Header(dist.get_rank(), dist.get_world_size(), save, steps, _weights_digest(module))
    return {"header": json.dumps(header._asdict()), "parts": saved}


def load(
    module: torch.nn.Module, parts: Sequence[Any], read: Callable[[], State | None]
) -> int | None:
    """Called on all ranks. Returns the `steps` that were packed, or warns and loads nothing."""
    with Peers(dist.group.WORLD) as peers:
        state = peers.agree(read)
        reports = peers.gather(lambda: (state and _header(state), _weights_digest(module)))
        headers = [header and _Header(*header) for header, _ in reports]
        obstacle = _obstacle(headers, weights=reports[0][1])
        if state is not None and obstacle is None:
            obstacle = _load_parts(parts, peers.agree(lambda: _unpack(state)))
            if obstacle is None:
                return _header(state).steps
    log.warning(
        "%s, so all ranks go on from the checkpoint's weights and its one optimizer state, and not "
        "exactly where each of them stopped",
        obstacle,
    )
    return None


def write_own(checkpoint: str, name: str, state: State | Exception | None) -> None:
    """`name` is that of the folder which a hook would have in this checkpoint."""
    _folder(checkpoint, name).write(None if isinstance(state, Exception) else state)


def read_own(checkpoint: str, name: str) -> State | None:
    folder = _folder(checkpoint, name)
    return folder.read(dist.get_rank()) if folder.own() else None


def find_own(states: Iterable[State]) -> State | None:
    return next((state for state in states if _header(state).rank == dist.get_rank()), None)


def _obstacle(headers: list[_Header | None], weights: int) -> str | None:
    """Why the ranks can't load these states, into a model with this digest on rank 0."""
    found = [header for header in headers if header is not None]
    if not found:
        return "the checkpoint has no state of local steps"
    if found[0].world_size != len(headers):
        return (
            f"the checkpoint is from {found[0].world_size} ranks, and this job has {len(headers)}"
        )
    for rank, header in enumerate(headers):
        if header is None or header.save != found[0].save:
            return f"the checkpoint lacks rank {rank}'s state of local steps"
    if found[0].weights != weights:
        return "the checkpoint's state of local steps was saved with other weights"
    return None


def _load_parts(parts: Iterable[Any], saved: dict[str, Any]) -> str | None:
    """`LocalSGD` comes first, and refuses on all ranks what was saved under other settings."""
    try:
        for key, part in _keyed(parts).items():
            if key in saved:
                part.load_state_dict(saved[key])
    except CheckpointError as error:
        # What follows the cause is a fix for a loop of the user's own.
        return str(error).partition(";")[0]
    return None


def _unpack(state: State) -> Any:
    try:
        return _serialized.from_bytes(state["parts"])
    except Exception as error:
        raise CheckpointError(
            f"this rank's state of local steps can't be read ({error}); if that names a class of "
            "yours, allow it with torch.serialization.add_safe_globals"
        ) from error


def _keyed(parts: Iterable[Any]) -> dict[str, Any]:
    """A job may go on with or without a scaler, so None keeps a place."""
    numbered = ((place, part) for place, part in enumerate(parts) if part is not None)
    return {f"{place} {type(part).__name__}": part for place, part in numbered}


def _weights_digest(module: torch.nn.Module) -> int | None:
    if dist.get_rank() > 0:
        return None
    trained = (local(each.detach()) for each in module.parameters() if each.requires_grad)
    return zlib.crc32(" ".join(map(digest, trained)).encode())


def _header(state: State) -> _Header:
    return _Header(**json.loads(state["header"]))


def _folder(checkpoint: str, name: str) -> Folder:
    return Folder(os.path.join(checkpoint, f"{name}_local_steps"))
