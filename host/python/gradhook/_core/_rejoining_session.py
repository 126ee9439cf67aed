"""A session that can leave its group, and go on in another."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

from gradhook._comm import _groups, _link
from gradhook._comm._peers import Peers
from gradhook._common._arguments import Keywords
from gradhook._core import _catch_up
from gradhook._core._catch_up import Rejoined, Stateful
from gradhook._core._flat_session import FlatSession
from gradhook._core._session import ModelInfo
from gradhook._errors import Error, UsageError, attempt


class RejoiningSession(FlatSession):
    def __init__(
        self, describe: Callable[[], ModelInfo], keywords: Keywords, group: Any, commits: bool
    ) -> None:
        super().__init__(describe, keywords, group, commits)
        self._has_group = group is not None or not keywords.elastic
        self.peers = Peers(None)
        """The members of the last `rejoin`."""

    def check_has_group(self) -> None:
        if not self._has_group:
            raise UsageError(
                "with elastic=True and no group=, this rank has no peers yet; call rejoin(group) "
                "on all members first"
            )

    def confirm(self, step: Any) -> None:
        """Waits for a step's handle, and for a GPU, which may be the first to learn of a failure."""
        step.wait()
        if self.gpu is not None and self.gpu.route != "gloo":
            self.engine.confirm()

    def leave(self, step: Any = None) -> None:
        """Undoes all since the last commit. `step` is the handle of one that may be under way."""
        self.workers.abort_links()
        if step is not None:
            with contextlib.suppress(Error):
                step.wait()
        self.workers.replace_links([])
        self.engine.leave()
        self.watch.forget()

    def connect(self, group: Any) -> _link.Link | None:
        """Returns once all of the group's ranks have come, and so have ended their last step."""
        if _groups.rank_info(group).world_size == 1:
            return None
        return _link.connect(group, _groups.Timeout(group, self.policy.timeout_seconds))

    def rejoin(
        self, group: Any, link: _link.Link | None, facts: Callable[[], dict[str, str]]
    ) -> Rejoined:
        """`link` is from `connect`. A rank whose `facts` fail or differ from the others' is refused."""
        self.watch.settle()
        self.workers.replace_links(link.family if link else [])
        gpu, route = self.gpu, "the CPU"
        if gpu is not None:
            gpu.rejoin(group)
            self.engine.set_nccl_timeout(gpu.timeout_seconds)
            route = f"a GPU, over {gpu.route}{', in turns with PyTorch' * gpu.must_order}"
        applicant = attempt(
            lambda: (
                _groups.locate(group, self.keywords.ranks_per_node),
                facts() | {"the device": route},
            )
        )
        join = functools.partial(
            self.engine.rejoin, applicant, link, bool(gpu and gpu.route == "nccl")
        )
        rejoined = Rejoined(*(gpu.run(None, join) if gpu else join()))
        if gpu is not None and len(rejoined.members) == _groups.rank_info(group).world_size:
            gpu.note_whole_group()
        self.group = self.replicas = group
        self.rank_info = self.rank_info._replace(
            rank=rejoined.rank, world_size=len(rejoined.members)
        )
        self._has_group, self.may_warn_of_late_start = True, False
        self.peers = Peers(link and link.split(rejoined.members))
        return rejoined

    def rejoin_and_catch_up(
        self, group: Any, objects: Sequence[Stateful], facts: Callable[[], dict[str, str]]
    ) -> Rejoined:
        def all_facts() -> dict[str, str]:
            return facts() | {"state=": _catch_up.describe(objects)}

        rejoined = self.rejoin(group, self.connect(group), all_facts)
        if objects:
            states = _catch_up.fetch(self.peers, rejoined, lambda: _catch_up.states_of(objects))
            if states is not None:
                _catch_up.load(objects, states)
            self.engine.note_caught_up()
        return rejoined

    def _begin_step(self) -> None:
        self.check_has_group()
        super()._begin_step()
