"""Gives each rank its own state from a framework's checkpoint.

That may hold several groups' states, lack some ranks', and have others left from earlier saves.
"""

import contextlib
import io
import json
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
import torch.distributed as dist

from gradhook import _late_start, _link
from gradhook._errors import CheckpointError, attempt
from gradhook._peers import Peers

if TYPE_CHECKING:
    from gradhook._hook import Hook

State = dict[str, Any]

log = logging.getLogger("gradhook")


class Source(Protocol):
    """What this rank can see of a checkpoint. States are keyed in the order of the job's ranks."""

    def own(self, hook: "Hook") -> dict[int, State]:
        """At least the one that a rank in this place saved, if it is there."""

    def all(self) -> dict[int, State]: ...


class Listed(NamedTuple):
    """States that are in memory."""

    states: Sequence[State]

    def own(self, hook: "Hook") -> dict[int, State]:
        return self.all()

    def all(self) -> dict[int, State]:
        return dict(enumerate(self.states))


class _Save(NamedTuple):
    """What the states of one group have in common, if they are from one save."""

    group: int
    run: int
    loads: int
    step: int


class _View(NamedTuple):
    """What a rank tells the others."""

    group: int
    saves: list[tuple[int, _Save]]
    """Those that it has states of, each with the first key."""

    def has(self, save: _Save | None) -> bool:
        return any(own == save for _, own in self.saves)


def header(state: object) -> dict[str, Any]:
    text = state.get("gradhook") if isinstance(state, dict) else None
    found = attempt(lambda: json.loads(text or ""))
    if not isinstance(found, dict) or not {"step", "rank", "world_size"} <= found.keys():
        raise CheckpointError("the checkpoint's gradhook state is damaged; use an earlier one")
    return found


def group_of(saved: dict[str, Any]) -> int:
    return int(saved.get("saver", {}).get("group", 0))


def load(hook: "Hook", source: Source, job: Any) -> bool:
    """Called on all ranks of `job`, which all get any error. Returns whether there was any state."""
    states: dict[int, State] = {}
    live = attempt(lambda: header(hook.state_dict()))

    def look(read: Callable[[], dict[int, State]]) -> list[_View]:
        def describe() -> _View:
            states.clear()
            states.update(read())
            first = {_save_of(states[key]): key for key in sorted(states, reverse=True)}
            return _View(hook._place.group, [(key, save) for save, key in first.items()])

        return [
            _View(group, [(key, _Save(*save)) for key, save in saves])
            for group, saves in peers.gather(describe)
        ]

    def fitting(among: dict[int, State]) -> dict[int, State]:
        return {key: state for key, state in among.items() if _fits(state, live)}

    with contextlib.closing(Peers(job)) as peers:
        views = look(lambda: fitting(source.own(hook)))
        chosen = _choose(views, job is dist.group.WORLD)
        # Most resumes need no other rank's state, and opening all would be slow in a large job.
        if not all(view.has(chosen.get(view.group)) for view in views):
            views = look(source.all)
            chosen = _choose(views, job is dist.group.WORLD)
        if not any(view.saves for view in views):
            return False
        peers.gather(lambda: _load_group(hook, states, views, chosen.get(hook._place.group), live))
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


def as_bytes(state: State | None) -> torch.Tensor:
    torch.save(state, file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def from_bytes(part: torch.Tensor) -> Any:
    torch.frombuffer(data := bytearray(len(part)), dtype=torch.uint8).copy_(part)
    return torch.load(io.BytesIO(data), weights_only=True)


def _save_of(state: State) -> _Save:
    saved = header(state)
    saver = saved.get("saver", {})
    return _Save(group_of(saved), saver.get("run", 0), saver.get("loads", 0), saved["step"])


def _fits(state: State, live: dict[str, Any] | Exception) -> bool:
    """Whether a rank in this one's place saved it, so that no other state is needed."""
    saved = header(state)
    return (
        not isinstance(live, Exception)
        and group_of(saved) == group_of(live)
        and all(saved.get(key) == live.get(key) for key in ("rank", "world_size", "part"))
    )


def _saves_in_order(views: list[_View]) -> list[_Save]:
    """The first is the main process's, which also wrote the weights."""
    return [save for _, save in sorted({pair for view in views for pair in view.saves})]


def _choose(views: list[_View], are_all_groups_here: bool) -> dict[int, _Save]:
    """The save that each of today's groups goes on from."""
    saves = _saves_in_order(views)
    saved = {save.group: save for save in reversed(saves) if save.step == saves[0].step}
    groups = sorted({view.group for view in views})
    # A group goes by its first rank, which can change with the number of replicas.
    if are_all_groups_here and len(groups) == len(saved):
        return dict(zip(groups, sorted(saved.values()), strict=True))
    return saved


def _load_group(
    hook: "Hook",
    states: dict[int, State],
    views: list[_View],
    save: _Save | None,
    live: dict[str, Any] | Exception,
) -> None:
    members = [view for view in views if view.group == hook._place.group]
    has_it = [view.has(save) for view in members]
    if not any(has_it):
        return start_without_group(hook, _saves_in_order(views)[0].step)
    usable = [state for state in states.values() if _save_of(state) == save]
    if not all(has_it):
        lent = _broadcast(hook, usable[0] if usable else None, has_it.index(True))
        usable = usable or [lent]
    hook.load_state_dict([state for state in usable if _fits(state, live)] or usable)


def _broadcast(hook: "Hook", state: State | None, root: int) -> Any:
    """A rank that sees no state still needs the step, and what all ranks' states share."""
    link = _link.connect(hook._group, _link.Timeout(hook._peers, None))
    try:
        data = as_bytes(state if link.rank == root else None)
        size = torch.tensor([len(data)], device="cpu")
        link.broadcast((size.data_ptr(), size.nbytes), root)
        if link.rank != root:
            data = torch.empty(int(size), dtype=torch.uint8, device="cpu")
        try:
            link.broadcast((data.data_ptr(), data.nbytes), root)
        finally:
            _link.keep_for_abandoned([link], data)
    finally:
        link.disconnect()
    return from_bytes(data)
