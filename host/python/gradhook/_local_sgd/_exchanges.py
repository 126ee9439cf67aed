"""The exchange of `LocalSGD` that is under way. It is applied whole, or given up and made again."""

import enum
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from gradhook._comm._peers import Peers
from gradhook._core._members import Members
from gradhook._errors import T, TransportError, attempt, or_raise
from gradhook._local_sgd._pacer import Pacer
from gradhook._local_sgd._round_reducer import RoundSession
from gradhook._local_sgd._shared_weights import SharedWeights
from gradhook._local_sgd._step_count import Begun, StepCount
from gradhook._reducer import Handle


class Status(enum.IntFlag):
    """What ranks tell each other beside a round's last exchange. Each learns what holds on any of them."""

    GOES_ON = 1
    """It has progress that this round leaves out, so those in `synchronize()` must stay for more."""
    HAS_PROGRESS = 2
    HAS_EDITS = 4
    HAS_RESIDUAL_UNDER_MOMENTUM = 8


class Exchanges:
    """A lost peer raises only in `conclude`, where the other ranks of this one's site hear of it too."""

    def __init__(
        self,
        count: StepCount,
        pacer: Pacer | None,
        session: RoundSession,
        weights: SharedWeights,
        peers: Peers,
        members: Members,
    ) -> None:
        self._count, self._pacer, self._session, self._weights = count, pacer, session, weights
        self.peers, self.members = peers, members
        self.status = Status(0)
        self.begun: Begun | None = None
        """Of the exchange whose result is still to be taken."""
        self.handle: Handle | None = None
        """Until that has been waited for."""
        self._wait_for_status: Callable[[], list[list[float]]] | None = None
        self._steps_by_status = 0
        self._failure: TransportError | None = None
        """Why this rank has left its group."""

    def start_status(self, own: int, steps: int) -> None:
        """Beside an exchange that stands for so many of the job's steps."""
        self.members.propose()
        self._wait_for_status = self.peers.start_gather([own, self._count.before + steps])

    def start(self, own_change: Callable[[], torch.Tensor], slices: range, steps: int) -> None:
        self.members.propose()
        begun, session = self._count.begin_exchange(steps), self._session
        change = attempt(own_change)
        try:
            if isinstance(change, Exception):
                # The step that other ranks are about to take then fails with this error.
                session.in_stream_order(lambda: session.engine.reduce(change, 0))
            elif self._pacer and self._pacer.weight != 1:
                change.mul_(self._pacer.weight)
            self.handle = session.start_exchange(or_raise(change), slices)
        except TransportError as error:
            self.give_up(error)
        if self._pacer:
            self._pacer.begin_exchange()
        self.begun = begun

    def wait(self, checks_members: bool = False) -> bool:
        """For all that is on its way, and says whether it has come."""
        try:
            if checks_members:
                self.members.check()
            self._collect()
        except TransportError as error:
            self.give_up(error)
        return self._failure is None

    def conclude(self, fetch: Callable[[], T]) -> T:
        """`fetch` gets all else that is needed from the peers. Nothing lasting may change before."""

        def collect() -> T:
            self._collect()
            return fetch()

        try:
            fetched = self.members.conclude(collect, self.give_up)
        except TransportError:
            self._go_back()
            raise
        self._session.engine.commit()
        # Ranks in `synchronize()` have taken fewer.
        self._count.before = max(self._count.before, self._steps_by_status)
        self._count.end_exchange()
        self.begun, self._steps_by_status = None, 0
        return fetched

    def give_up(self, error: TransportError) -> None:
        self._failure = self._failure or TransportError(*error.args)
        self.peers.abort()
        if self._pacer:
            self._pacer.abort()
        self._session.leave(self.handle)
        self.handle, self._wait_for_status, self._steps_by_status = None, None, 0
        self._weights.cancel_exchange()

    def leave(self) -> None:
        self.give_up(TransportError("this rank has left its group; call rejoin"))
        self._go_back()

    def go_on_with(self, peers: Peers) -> None:
        self.peers, self._failure = peers, None

    def state_dict(self) -> dict[str, Any]:
        return {
            "steps_in_round": int(max(self._count.since, 0)),
            "steps_before": max(self._count.before, self._steps_by_status),
            "steps_before_begun": self.begun.steps_before if self.begun else 0,
            "status": int(self.status),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """After the weights'. Older states count no steps before their round, or have no status."""
        count, is_pending = self._count, self._weights.change is not None
        count.since = count.own_steps = state["steps_in_round"]
        count.before, self._steps_by_status = state.get("steps_before", 0), 0
        begun = Begun(self._weights.slices.start, state.get("steps_before_begun", 0))
        self.begun = begun if is_pending else None
        self.status = Status(state.get("status", Status.HAS_EDITS))
        self._session.engine.note_loaded_position(2 * count.before + (not is_pending))

    def _collect(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self.handle is not None:
            self._session.confirm(self.handle)
            self.handle = None
        if self._wait_for_status is not None:
            flags, steps = zip(*self._wait_for_status(), strict=True)
            self.status = Status(functools.reduce(operator.or_, map(int, flags)))
            self._wait_for_status, self._steps_by_status = None, int(max(steps))
        if self._pacer:
            self._pacer.wait()

    def _go_back(self) -> None:
        if self.begun is not None:
            self._count.go_back(self.begun)
            self.begun = None
