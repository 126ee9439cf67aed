"""The session of a caller that hands over all tensors at once, end to end."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradhook._comm import _groups, _link
from gradhook._comm._peers import Peers
from gradhook._common._arguments import Keywords
from gradhook._common._specs import DTYPES, BucketSpec
from gradhook._core import _catch_up
from gradhook._core._catch_up import Rejoined, Stateful
from gradhook._core._session import ModelInfo, Session
from gradhook._errors import Error, UsageError, attempt, or_raise

# DDP's default of 25 MiB in f32. Scratch memory grows with the bucket, not with the model.
_BUCKET_ELEMENTS = 25 * 2**18
# A stream takes about 1,000 pending operations, and then a launch waits for the GPU. A bucket has
# a few dozen, whatever its size.
_MOST_BUCKETS_AHEAD = 16


class FlatSession(Session):
    def __init__(
        self, describe: Callable[[], ModelInfo], keywords: Keywords, group: Any, commits: bool
    ) -> None:
        super().__init__(describe, keywords, group, commits=commits)
        self._has_group = group is not None or not keywords.elastic
        self.peers = Peers(None)
        """The members of the last `rejoin`."""
        self._length = sum(math.prod(parameter.shape) for parameter in self.model.parameters)
        self._indices = list(range(len(self.model.parameters)))
        self._has_dtype = False
        self._bucket_elements = 0

    def reduce(self, flat: torch.Tensor) -> None:
        with self._clock.running():
            whole = attempt(lambda: self._describe_step(flat))
            self._reduce_now(flat, whole, self._bucket_bytes(whole))
            self._has_dtype = True
            if self.gpu is not None:
                self.gpu.hand_back()
        self._note_result(flat)

    def start(
        self, flat: torch.Tensor, runs_ahead: bool = True, only: list[int] | None = None
    ) -> Callable[[], object]:
        """Returns what waits. Unless the caller `runs_ahead` of the GPU, a launch may wait too.

        With `only`, the tensor holds just those parameters.
        """
        gpu, lent = self.gpu, [flat]
        whole = attempt(lambda: self._describe_step(flat, only))
        if isinstance(whole, BucketSpec):
            self._has_dtype = True
            if gpu is not None and whole.loss_scale_address is not None:
                lent.append(gpu.copy_scale(self._scaler))
                whole = whole._replace(loss_scale_address=lent[-1].data_ptr())
        # NCCL needs all ranks to launch in one order, the caller's own collectives included, so
        # only this thread may launch them. The worker then gets only checks that wait for the GPU.
        launches_here = gpu is not None and gpu.route != "gloo"
        cap = self._bucket_bytes(whole, fits_queue=launches_here and runs_ahead)
        start = self.engine.launch if launches_here else self.engine.start
        if runs_ahead:
            self._warn_of_lost_overlap("later work on the GPU waits for a step in the background")
        self.workers.start()
        try:
            with self.workers.using(flat):
                ticket = gpu.run(flat, lambda: start(whole, cap)) if gpu else start(whole, cap)
        except Error as error:
            # On the CPU no step has begun, so this is a refusal of the call itself.
            if gpu is None:
                raise
            return functools.partial(or_raise, error)
        for tensor in lent if ticket is not None else []:
            self.workers.lend(tensor)
        if gpu is None:
            follow = None
        else:
            follow = (
                gpu.complete_future(gpu.new_future(), flat).wait if launches_here else gpu.hand_back
            )
        return functools.partial(self._wait, ticket, lent, follow)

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

    def _wait(
        self, ticket: int | None, lent: list[torch.Tensor], follow: Callable[[], object] | None
    ) -> None:
        """`follow` has the current stream follow the step's work on the GPU."""
        with self._clock.running():
            try:
                if ticket is not None:
                    self.workers.wait(ticket, lent)
            finally:
                if follow is not None:
                    follow()
        self._note_result(lent[0])

    def _note_result(self, flat: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(flat)

    def _bucket_bytes(self, whole: BucketSpec | Exception, fits_queue: bool = False) -> int:
        """The first step decides, since other buckets would lose the state kept for these."""
        if isinstance(whole, Exception):
            return 0
        if not self._bucket_elements:
            least = math.ceil(self._length / _MOST_BUCKETS_AHEAD) if fits_queue else 0
            self._bucket_elements = max(_BUCKET_ELEMENTS, least)
        return self.model.bucket_cap_bytes or self._bucket_elements * DTYPES[whole.dtype].itemsize

    def _describe_step(self, flat: torch.Tensor, only: list[int] | None = None) -> BucketSpec:
        self.check_has_group()
        if not isinstance(flat, torch.Tensor):
            raise UsageError(f"reduce takes a torch.Tensor, not {type(flat).__name__}")
        if only is None and flat.numel() != self._length:
            raise UsageError(
                f"the tensor has {flat.numel()} elements, and the shapes add up to {self._length}"
            )
        self._begin_step()
        whole = self._describe_bucket(flat, only or self._indices)
        if not self._has_dtype:
            self.engine.set_dtype(whole.dtype)
        return whole
