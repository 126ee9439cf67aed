"""Gives each rank its own state from a framework's checkpoint.

That may hold several groups' states, lack some ranks', and have others left from earlier saves.
"""

import json
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from gradhook._checkpoint._rank_files import Folder
from gradhook._comm._peers import Peers
from gradhook._core._session import Session
from gradhook._core._state import HEADER, State, header
from gradhook._errors import log


class Listed(NamedTuple):
    """States that are in memory, with the methods of a `Folder`."""

    states: Sequence[State]

    def own(self) -> dict[int, State]:
        return self.all()

    def all(self) -> dict[int, State]:
        return dict(enumerate(self.states))

    def read(self, key: int) -> State:
        return self.states[key]


Source = Folder | Listed
"""What this rank can see of a checkpoint. States are keyed in the order of the job's ranks."""


class _Save(NamedTuple):
    """What the states of one group have in common, if they are from one save."""

    group: int
    step: int
    origin: int
    """A digest of the run, its count of loads, and the hook, which a swap may have changed."""


class _View(NamedTuple):
    """What a rank tells the others."""

    group: int
    saves: dict[_Save, dict[int, int]]
    """The keys of the states that it sees, by their ranks in the group that saved."""


def group_of(saved: dict[str, Any]) -> int:
    return int(saved.get("saver", {}).get("group", 0))


def is_own(state: State, session: Session) -> bool:
    saved = header(state)
    return session.rank_info == (saved["rank"], saved["world_size"], group_of(saved))


def load(session: Session, source: Source, everyone: Any) -> bool:
    """Called on all ranks of `everyone`, which all get any error. Returns whether there was any state."""

    def own_states() -> dict[int, State]:
        return {key: state for key, state in source.own().items() if is_own(state, session)}

    with Peers(everyone) as peers:
        # Most resumes need no other rank's state, and opening all would be slow in a large job.
        views = _share(peers, session, own_states)
        chosen = _choose(views, everyone)
        if not all(chosen.get(view.group) in view.saves for view in views):
            views = _share(peers, session, source.all)
            chosen = _choose(views, everyone)
        if not chosen:
            return False
        peers.gather(lambda: _load_group(session, source, views, chosen))
    return True


def start_over(session: Session, step: int = 0) -> None:
    """Called on all of the hook's ranks. It drops all that earlier steps have left in the state."""
    session.may_warn_of_late_start = False
    live = session.agree("a load", lambda: header(session.state_dict()))
    empty = {"step": step, "slots": {}, "layouts": {}, "metrics": {}, "is_suspect": False}
    kept = {key: value for key, value in live.items() if key not in ("pace", "upkeep")}
    session.load_state_dict({HEADER: json.dumps(kept | empty)})


def start_without_state(session: Session) -> None:
    log.warning("the checkpoint has no gradhook state, so the hook starts at its step 0")
    start_over(session)


def start_without_group(session: Session, step: int) -> None:
    log.warning(
        "the checkpoint has no gradhook state of this group of ranks, so its hook goes on from "
        "step %d without a residual",
        step,
    )
    start_over(session, step)


def _share(peers: Peers, session: Session, read: Callable[[], dict[int, State]]) -> list[_View]:
    def describe() -> object:
        saves: dict[_Save, list[tuple[int, int]]] = {}
        for key, state in read().items():
            saved = header(state)
            origin = json.dumps([saved.get(name) for name in ("saver", "hook", "pace")])
            save = _Save(group_of(saved), saved["step"], zlib.crc32(origin.encode()))
            saves.setdefault(save, []).append((saved["rank"], key))
        return session.rank_info.group, list(saves.items())

    return [
        _View(group, {_Save(*save): dict(keys) for save, keys in saves})
        for group, saves in peers.gather(describe)
    ]


def _choose(views: list[_View], everyone: Any) -> dict[int, _Save]:
    """The save that each of today's groups goes on from."""
    firsts = {(min(keys.values()), save) for view in views for save, keys in view.saves.items()}
    # The first is the main process's, which also wrote the weights.
    saves = [save for _, save in sorted(firsts)]
    saved = {save.group: save for save in reversed(saves) if save.step == saves[0].step}
    groups = sorted({view.group for view in views})
    # A group goes by its first rank, which can change with the number of replicas.
    if everyone is dist.group.WORLD and len(groups) == len(saved):
        return dict(zip(groups, sorted(saved.values()), strict=True))
    return saved


def _load_group(
    session: Session, source: Source, views: list[_View], chosen: dict[int, _Save]
) -> None:
    """The hook passes states between ranks, so each is read by only one."""
    rank, size, group = session.rank_info
    save = chosen.get(group)
    members = [view for view in views if view.group == group]
    seen = [view.saves.get(save, {}) if save else {} for view in members]
    if not any(seen):
        return start_without_group(session, next(iter(chosen.values())).step)

    def reader_of(saved: int) -> int:
        in_turn = ((saved + offset) % size for offset in range(size))
        return next(member for member in in_turn if saved in seen[member])

    keys = [key for saved, key in seen[rank].items() if reader_of(saved) == rank]
    session.load_state_dict(session.agree("a load", lambda: [*map(source.read, keys)]))
