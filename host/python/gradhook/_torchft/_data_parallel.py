"""Compression at every step, under torchft."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradhook._comm._site import Site
from gradhook._common import _names
from gradhook._common._arguments import Keywords, Options, Path, Rules
from gradhook._common._optimizers import Optimizers, listed
from gradhook._common._specs import GRADIENT_DTYPES, ParameterSpec
from gradhook._core import _catch_up
from gradhook._core._catch_up import Rejoined, Stateful
from gradhook._core._front_end import FrontEnd
from gradhook._core._session import ModelInfo
from gradhook._errors import CheckpointError, TransportError, UsageError
from gradhook._local_sgd._replica import Replica
from gradhook._reducer import GradientSession, Handle
from gradhook._torch_compat import foreach_copy_, local
from gradhook._torchft._quorums import Quorums
from gradhook._torchft._refusals import refuse_collective_calls


class _StepCount:
    """It travels with the weights."""

    steps = 0

    def state_dict(self) -> dict[str, int]:
        return {"steps": self.steps}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        self.steps = state["steps"]


class DataParallel(FrontEnd[GradientSession]):
    """Averages the gradients of a plain or `fully_shard` model among the replicas of each quorum.

    Making it waits for a quorum. A replica that is behind then gets the model, the `optimizer`, the
    `scaler` and the objects in `state`. `checkpoint` is what `state_dict()` has returned on any
    replica. The other arguments are those of `gradhook.register`.
    """

    def __init__(
        self,
        manager: Any,
        model: torch.nn.Module,
        optimizer: Optimizers,
        hook: Path = "auto",
        options: Options | None = None,
        *,
        state: Sequence[Stateful] = (),
        checkpoint: Mapping[str, Any] | None = None,
        scaler: torch.amp.GradScaler | None = None,
        on_failure: str | None = None,
        exclude: Sequence[str] = (),
        seed: int = 0,
        rules: Rules | None = None,
        measure_every: int | None = None,
    ) -> None:
        keywords = Keywords.from_arguments(locals() | {"between": None, "ranks_per_node": None})
        self._quorums = Quorums(manager)
        _check(model, optimizer)
        _catch_up.describe(state)
        self._count, self._replica = _StepCount(), Replica(model)
        self._state = [model, *listed(optimizer), *([scaler] if scaler else []), *state]
        self._site = Site(self._replica.site_groups())
        trained = [each for each in _names.parameters(model) if each.tensor.requires_grad]
        self._parameters = [each.tensor for each in trained]
        shards = [local(each) for each in self._parameters]
        specs = [
            ParameterSpec(each.name, tuple(shard.shape), "f32", aliases=each.aliases)
            for each, shard in zip(trained, shards, strict=True)
        ]
        describe = functools.partial(ModelInfo, specs, shards[0].device)
        super().__init__(GradientSession(describe, keywords._replace(elastic=True), None, True))
        dtype = functools.reduce(torch.promote_types, (each.dtype for each in shards))
        sizes = [each.numel() for each in shards]
        self._flat = torch.empty(sum(sizes), dtype=dtype, device=shards[0].device)
        parts = zip(self._flat.split(sizes), shards, strict=True)
        self._parts = [part.view(shard.shape) for part, shard in parts]
        self._was_behind = False
        refuse_collective_calls(self)
        if checkpoint is not None:
            self.load_state_dict(checkpoint)
        self._quorums.join(self._rejoin)

    @property
    def steps(self) -> int:
        """Those that the job has committed, before this replica came too."""
        return self._count.steps

    def state_dict(self) -> dict[str, Any]:
        """After the optimizer's step, a copy of all that a replica gets when it is behind."""
        states = copy.deepcopy(_catch_up.states_of([*self._state, self._count]))
        return {"objects": states, "hook": self._session.state_dict()}

    def load_state_dict(self, state: Any) -> None:
        self._quorums.refuse_once_joined()
        objects = [*self._state, self._count]
        if not isinstance(state, Mapping) or len(state.get("objects", ())) != len(objects):
            raise CheckpointError(
                "checkpoint must be what DataParallel's state_dict() returned, with as many "
                "optimizers and objects in state="
            )
        super().load_state_dict(state.get("hook", {}))
        _catch_up.load(objects, state["objects"])
        self._session.engine.note_loaded_weights(self.steps)

    @torch.no_grad()
    def reduce(self) -> bool:
        """After backward, replaces the gradients by their mean, once torchft has committed that.

        An exchange that fails is made again among the next quorum. If this replica turns out to have
        missed a step, it has new weights and no gradients, and the result is False.
        """
        self._was_behind = False
        while not self._was_behind:
            try:
                self._exchange()
            except TransportError as error:
                self._quorums.recover(error)
            else:
                return True
        for parameter in self._parameters:
            parameter.grad = None
        return False

    def _exchange(self) -> None:
        """On a copy, so that the gradients outlast a failure."""
        session = self._session
        self._quorums.propose()
        foreach_copy_(self._parts, self._gradients())
        exchange = Handle(session.start(self._flat, runs_ahead=False))
        self._quorums.conclude(lambda: session.confirm(exchange), lambda _: session.leave(exchange))
        self._count.steps += 1
        session.engine.commit(self.steps)
        foreach_copy_(self._gradients(), self._parts)

    def _gradients(self) -> list[torch.Tensor]:
        """Another replica may have used a parameter that this one hasn't."""
        for parameter in self._parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            elif parameter.grad.is_sparse:
                raise UsageError("a gradient is sparse; make its embedding with sparse=False")
        return [local(each.grad) for each in self._parameters if each.grad is not None]

    def _rejoin(self, group: Any) -> Rejoined:
        def facts() -> dict[str, str]:
            return {"the class": "DataParallel", **self._replica.facts()}

        def join() -> Rejoined:
            rejoined = self._session.rejoin_and_catch_up(group, [*self._state, self._count], facts)
            self._was_behind |= rejoined.rank in rejoined.behind
            return rejoined

        return self._site.join_together(join, lambda: self.steps)


def _check(model: object, optimizer: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"DataParallel needs a torch.nn.Module, and got {type(model).__name__}")
    if isinstance(model, DistributedDataParallel):
        raise UsageError(
            "DataParallel takes the place of torchft's DistributedDataParallel; give it the bare "
            "model. If DDP is only within a site, give it that one's module"
        )
    if optimizer is None:
        raise UsageError("optimizer must be an optimizer or a list of them, not NoneType")
    dtypes = {each.dtype for each in model.parameters() if each.requires_grad}
    if not dtypes or not dtypes <= GRADIENT_DTYPES.keys():
        raise UsageError(
            "the model must have trainable parameters, all of float32, float16 or bfloat16"
        )
