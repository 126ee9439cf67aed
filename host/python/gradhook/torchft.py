"""Keeps training while replicas leave and join, under a `torchft.Manager`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gradhook import _local_sgd
from gradhook._comm._site import Site
from gradhook._common._arguments import Options, Path
from gradhook._common._optimizers import Optimizers
from gradhook._core import _catch_up
from gradhook._core._catch_up import Rejoined, Stateful
from gradhook._core._members import Members
from gradhook._errors import UsageError
from gradhook._torchft._data_parallel import DataParallel
from gradhook._torchft._quorums import Quorums
from gradhook._torchft._refusals import refuse_collective_calls

__all__ = ["DataParallel", "LocalSGD"]


class LocalSGD(_local_sgd.LocalSGD):
    """`gradhook.LocalSGD` among the replicas of each quorum. A failed exchange is made again.

    Making it waits for a quorum. A replica that is behind then gets the weights, `steps`, and the
    objects in `state`. `checkpoint` is what `state_dict()` has returned on any replica.
    """

    def __init__(
        self,
        manager: Any,
        model: torch.nn.Module,
        optimizer: Optimizers,
        hook: Path | None = None,
        options: Options | None = None,
        *,
        state: Sequence[Stateful] = (),
        checkpoint: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        if given := keywords.keys() & {"group", "elastic", "between", "ranks_per_node"}:
            raise UsageError(f"the Manager says who the replicas are; leave out {min(given)}=")
        self._quorums, self._state = Quorums(manager), state
        _catch_up.describe(state)
        super().__init__(model, optimizer, hook, options, elastic=True, **keywords)
        refuse_collective_calls(self.reducer)
        if checkpoint is not None:
            self.load_state_dict(checkpoint)
        self._quorums.join(self._follow_quorum)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._quorums.refuse_once_joined()
        super().load_state_dict(state)

    def _make_members(self, site: Site) -> Members:
        return self._quorums

    def _follow_quorum(self, group: Any) -> Rejoined:
        return self.rejoin(group, self._state)
