"""Gives each rank its own state from a framework's checkpoint.

That may hold several groups' states, lack some ranks', and have others left from earlier saves.
"""

import contextlib
import json
import logging
import zlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch.distributed as dist

from gradhook._comm._peers import Peers
from gradhook._errors import CheckpointError, attempt
from gradhook._trainer import _late_start

if TYPE_CHECKING:
    from gradhook._hook import Hook

State = dict[str, Any]

log = logging.getLogger("gradhook")


class Source(Protocol):
    """What this rank can see of a checkpoint. States are keyed in the order of the job's ranks."""

    def own(self) -> dict[int, State]:
        """At least the one that a rank in this one's place saved, if it is there."""

    def all(self) -> dict[int, State]: ...

    def read(self, key: int) -> State:
        """One that has been listed, checked for damage."""


class Listed(NamedTuple):
    """States that are in memory."""

    states: Sequence[State]

    def own(self) -> dict[int, State]:
        return self.all()

    def all(self) -> dict[int, State]:
        return dict(enumerate(self.states))

    def read(self, key: int) -> State:
        return self.states[key]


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


def header(state: object) -> dict[str, Any]:
    text = state.get("gradhook") if isinstance(state, dict) else None
    found = attempt(lambda: json.loads(text or ""))
    if not isinstance(found, dict) or not {"step", "rank", "world_size"} <= found.keys():
        raise CheckpointError("the checkpoint's gradhook state is damaged; use an earlier one")
    return found


def group_of(saved: dict[str, Any]) -> int:
    return int(saved.get("saver", {}).get("group", 0))


def is_own(state: State, hook: "Hook") -> bool:
    saved, place = header(state), hook._place
    saver = saved["rank"], saved["world_size"], group_of(saved)
    return saver == (place.rank, place.world_size, place.group)


def load(hook: "Hook", source: Source, job: Any) -> bool:
    """Called on all ranks of `job`, which all get any error. Returns whether there was any state."""
    with contextlib.closing(Peers(job)) as peers:
        # Most resumes need no other rank's state, and opening all would be slow in a large job.
        views = _share(
            peers, hook, lambda: {key: s for key, s in source.own().items() if is_own(s, hook)}
        )
        chosen = _choose(views, job)
        if not all(chosen.get(view.group) in view.saves for view in views):
            views = _share(peers, hook, source.all)
            chosen = _choose(views, job)
        if not chosen:
            return False
        peers.gather(lambda: _load_group(hook, source, views, chosen))
    return True


def start_over(hook: "Hook", step: int = 0) -> None:
    """Called on all of the hook's ranks. It drops all that earlier steps have left in the state."""
    _late_start.dismiss(hook)
    live: dict[str, Any] = {}
    hook._all_check("a load", lambda: live.update(header(hook.state_dict())))
    empty = {"step": step, "slots": {}, "layouts": {}, "metrics": {}, "is_suspect": False}
    kept = {key: value for key, value in live.items() if key not in ("pace", "upkeep")}
    hook.load_state_dict({"gradhook": json.dumps(kept | empty)})


def start_without_state(hook: "Hook") -> None:
    log.warning("the checkpoint has no gradhook state, so the hook starts at its step 0")
    start_over(hook)


def start_without_group(hook: "Hook", step: int) -> None:
    log.warning(
        "the checkpoint has no gradhook state of this group of ranks, so its hook goes on from "
        "step %d without a residual",
        step,
    )
    start_over(hook, step)


def _share(peers: Peers, hook: "Hook", read: Callable[[], dict[int, State]]) -> list[_View]:
    def describe() -> object:
        saves: dict[_Save, list[tuple[int, int]]] = {}
        for key, state in read().items():
            saved = header(state)
            origin = json.dumps([saved.get(name) for name in ("saver", "hook", "pace")])
            save = _Save(group_of(saved), saved["step"], zlib.crc32(origin.encode()))
            saves.setdefault(save, []).append((saved["rank"], key))
        return hook._place.group, list(saves.items())

    return [
        _View(group, {_Save(*save): dict(keys) for save, keys in saves})
        for group, saves in peers.gather(describe)
    ]


def _choose(views: list[_View], job: Any) -> dict[int, _Save]:
    """The save that each of today's groups goes on from."""
    firsts = {(min(keys.values()), save) for view in views for save, keys in view.saves.items()}
    # The first is the main process's, which also wrote the weights.
    saves = [save for _, save in sorted(firsts)]
    saved = {save.group: save for save in reversed(saves) if save.step == saves[0].step}
    groups = sorted({view.group for view in views})
    # A group goes by its first rank, which can change with the number of replicas.
    if job is dist.group.WORLD and len(groups) == len(saved):
        return dict(zip(groups, sorted(saved.values()), strict=True))
    return saved


def _load_group(hook: "Hook", source: Source, views: list[_View], chosen: dict[int, _Save]) -> None:
    """The hook passes states between ranks, so each is read by only one."""
    rank, size, save = hook._place.rank, hook._place.world_size, chosen.get(hook._place.group)
    members = [view for view in views if view.group == hook._place.group]
    seen = [view.saves.get(save, {}) if save else {} for view in members]
    if not any(seen):
        return start_without_group(hook, next(iter(chosen.values())).step)

    def reader_of(saved: int) -> int:
        in_turn = ((saved + offset) % size for offset in range(size))
        return next(member for member in in_turn if saved in seen[member])

    states: list[State] = []
    keys = [key for saved, key in seen[rank].items() if reader_of(saved) == rank]
    hook._all_check("a load", lambda: states.extend(map(source.read, keys)))
    hook.load_state_dict(states)
