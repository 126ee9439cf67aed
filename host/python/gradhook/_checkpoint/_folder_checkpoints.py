"""A hook in the checkpoints of Accelerate and the `Trainer`, where any process may save or load."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradhook._checkpoint import _directories, _saved_states
from gradhook._checkpoint._rank_files import Folder
from gradhook._comm import _store_barrier
from gradhook._comm._peers import Peers
from gradhook._core._model_session import ModelSession
from gradhook._core._state import header
from gradhook._errors import MismatchError, TransportError, UsageError


class Request(NamedTuple):
    folder: Folder
    older: Folder | None = None
    """Where an earlier release may have put the state instead."""
    expects_state: bool = True


class _Postponed(NamedTuple):
    request: Request
    values: dict[str, float]
    """Those that the trainer had set by then."""
    loads: int
    """How often the hook had loaded by then."""
    trigger: torch.utils.hooks.RemovableHandle | None
    """There is none once DDP's wrapper has been freed, since no step can follow."""


class FolderCheckpoints:
    def __init__(self, session: ModelSession, everyone: Any) -> None:
        """Called on all ranks of `everyone`, each of which has a hook on this model."""
        self._session, self._everyone, self._barrier = (
            session,
            everyone,
            _store_barrier.StoreBarrier(everyone),
        )
        self._postponed: _Postponed | None = None

    def save(self, path: str) -> None:
        """No other rank takes part."""
        if self._postponed is None:
            return Folder(path).write(self._session.state_dict())
        # The weights are those of the load, so its state goes with them.
        loaded = self._postponed.request.folder
        Folder(path).write(loaded.read(dist.get_rank()) if loaded.own() else None)

    def load_if_all_do(self, request: Request) -> None:
        """Otherwise the hook loads before its next step, since this process may only evaluate."""
        if self._barrier.wait(_store_barrier.PATIENCE_SECONDS):
            return self.load(request)
        self._cancel()
        session = self._session
        # The files are opened now, since the folder may be gone by the next step.
        states = request.folder.own()
        if not any(_saved_states.is_own(state, session) for state in states.values()):
            states = request.folder.all()
        if saved := header(states[min(states)]) if states else request.folder.indexed_header(0):
            session.engine.set_epoch(saved["epoch"])

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def before_forward(*_: object) -> None:
            if torch.is_grad_enabled():
                self._load_before_step()

        trigger = None
        with contextlib.suppress(UsageError):
            trigger = session.root_module().register_forward_pre_hook(before_forward, prepend=True)
        loads = header(session.state_dict())["saver"]["loads"]
        self._postponed = _Postponed(request, dict(session.values), loads, trigger)

    def load(self, request: Request) -> None:
        """Called on all ranks."""
        self._cancel()
        self._barrier.reset()
        if _saved_states.load(self._session, request.folder, self._everyone):
            return
        if any(map(self._load_indexed, filter(None, [request.folder, request.older]))):
            return
        if request.expects_state:
            return _saved_states.start_without_state(self._session)
        _saved_states.start_over(self._session)

    def catch_up(self) -> None:
        """Called on all ranks. Makes the load that any of them has postponed."""
        own = self._postponed.request if self._postponed else None
        if path := next(filter(None, self._gather(lambda: own and str(own.folder.path))), None):
            self.load(own or Request(Folder(path), expects_state=False))

    def _load_before_step(self) -> None:
        session, postponed = self._session, self._postponed
        if postponed is None:
            return
        self._cancel()
        live = header(session.state_dict())
        if live["saver"]["loads"] != postponed.loads:
            # The trainer has since given the hook a state itself.
            return self._barrier.reset()
        try:
            session.agree("a load", lambda: None)
        except (MismatchError, TransportError) as error:
            raise type(error)(
                f"{error}\nThis process has loaded a checkpoint. To go on training from one, load "
                "it on all processes."
            ) from None
        self.load(postponed.request)
        # What the trainer has set since the load still holds.
        session.engine.set_epoch(live["epoch"])
        for name, value in session.values.items() - postponed.values.items():
            session.set_value(name, value)

    def _load_indexed(self, folder: Folder) -> bool:
        """In these, the groups of a job wrote over each other's files."""
        session = self._session
        saved = folder.indexed_header(session.rank_info.rank) or {}
        reports = self._gather(
            lambda: (folder.has_index(), session.rank_info.group, saved.get("step"))
        )
        has_index, groups, steps = zip(*reports, strict=True)
        if not any(has_index):
            return False

        def load() -> None:
            is_foreign = not saved or _saved_states.group_of(saved) != session.rank_info.group
            if len(set(groups)) > 1 and session.engine.holds_anywhere("a load", is_foreign):
                return _saved_states.start_without_group(session, max(step or 0 for step in steps))
            _directories.load(session, folder.path)

        self._gather(load)
        return True

    def _gather(self, work: Callable[[], object]) -> list[Any]:
        with Peers(self._everyone) as peers:
            return peers.gather(work)

    def _cancel(self) -> None:
        if self._postponed is not None and self._postponed.trigger is not None:
            self._postponed.trigger.remove()
        self._postponed = None
