"""A `LocalSGD` that a framework's loop drives, in place of the framework's DDP."""

import contextlib
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradhook._adapters import _frameworks
from gradhook._checkpoint import _local_states
from gradhook._comm import _store_barrier
from gradhook._comm._peers import Peers
from gradhook._common import _wrappers
from gradhook._core._state import State
from gradhook._errors import UsageError, attempt, log
from gradhook._local_sgd import LocalSGD, _ddp_guard
from gradhook._reducer import Reducer

# So many rounds in a row that were ended after one step are a habit of the loop.
_MOST_CUT_SHORT = 10
# While one rank waits in vain, the others wait in a round, and must not reach its timeout.
_MOST_LEAD_SECONDS = 120.0


def start(
    model: torch.nn.Module,
    world_size: int,
    optimizers: object,
    keywords: dict[str, Any],
    earlier: "LocalSteps | None",
) -> "LocalSteps | None":
    """Called on all ranks, whenever a trainer starts to train."""
    if _frameworks.is_alone(model, world_size):
        return None
    if earlier is not None and earlier.go_on_with(model):
        return earlier
    return LocalSteps(model, optimizers, keywords)


class LocalSteps:
    """`synchronize`, `stats`, `every` and `reducer` are those of `LocalSGD`. The rest is for the adapters.

    As under DDP, all ranks take the same number of steps.
    """

    def __init__(self, model: torch.nn.Module, optimizers: Any, keywords: dict[str, Any]) -> None:
        """Called on all ranks. An `optimizer` among the keywords replaces the framework's."""
        keywords = dict(keywords)
        optimizers = keywords.pop("optimizer", optimizers)
        self.module = _bare(model)
        with _ddp_guard.stopping(_wrappers.unwrap(model)):
            self._sync = LocalSGD(self.module, optimizers, **keywords)
        self._trained = _trained(self.module)
        self._barrier = _store_barrier.StoreBarrier(dist.group.WORLD)
        with Peers(dist.group.WORLD) as peers:
            self._run: str = peers.gather(lambda: uuid.uuid4().hex)[0]
        self._synchronizations = self._steps = self._cut_short = 0
        self._stepped: set[int] = set()
        """The places of the optimizers that have done their part of this step."""
        self._missed_at: int | None = None
        """The latest of `_steps` at which other ranks didn't come to synchronize."""
        self._round_began = time.monotonic()
        self._is_busy = False
        """Also after a failure. A signal's handler or an emergency save may find it so."""

    @property
    def reducer(self) -> Reducer:
        return self._sync.reducer

    @property
    def every(self) -> int:
        return self._sync.every

    def stats(self) -> dict[str, Any]:
        return self._sync.stats()

    def synchronize(self) -> None:
        """Ends the round now, so that all ranks have the same weights. Called on all ranks."""
        self._cut_short = self._cut_short + 1 if self._steps == 1 else 0
        if self._cut_short == _MOST_CUT_SHORT and self.every > 1:
            log.warning(
                "the ranks have exchanged their weights after each of the last %d steps, though a "
                "round has %d; evaluate, save, call state_dict() and wait for everyone less often",
                _MOST_CUT_SHORT,
                self.every,
            )
        with self._busy():
            self._sync.synchronize()
        self._count_from(0)

    def end_step(self) -> None:
        """Also one that a scaler has skipped, which it does on each rank separately."""
        self._steps += 1
        with self._busy():
            self._sync.step()
        if self._steps % self.every == 0:
            self._round_began = time.monotonic()

    def end_step_of(self, place: int, optimizers: int) -> None:
        """A step ends once all optimizers have had their turn, or one of them has its next."""
        is_next_turn = place in self._stepped
        self._stepped.add(place)
        if is_next_turn or len(self._stepped) == optimizers:
            self._stepped = {place} if is_next_turn else set()
            self.end_step()

    def synchronize_if_trained(self) -> None:
        """Called on all ranks."""
        if self._has_trained():
            self.synchronize()

    def synchronize_if_all_do(self, cure: str | None = None) -> bool:
        """For a call that one rank may make alone. With a `cure`, it warns if it gives up."""
        if not self._has_trained():
            return True
        if self._missed_at == self._steps:
            return False
        # A rank that comes alone at every step must not wait each time.
        is_habit = self._missed_at == self._steps - 1
        if not self._is_busy and self._do_all_come(0 if is_habit else self._patience_seconds()):
            self.synchronize()
            return True
        self._missed_at = self._steps
        if cure is not None and not is_habit:
            warn_of_own_weights(cure)
        return False

    def have_all_come_since(self) -> bool:
        """To where `synchronize_if_all_do` has just given up. Ask after a barrier."""
        return not self._is_busy and self._barrier.have_all_come()

    def go_on_with(self, model: torch.nn.Module) -> bool:
        """Whether it can, with the same weights in what may be a new DDP. Called on all ranks."""
        if (
            _bare(model) is not self.module
            or _trained(self.module) != self._trained
            or self._is_busy
        ):
            return False
        with _ddp_guard.stopping(_wrappers.unwrap(model)):
            # The script may have loaded weights in the meantime.
            self.synchronize()
        return True

    def own_state(self, parts: Sequence[Any]) -> State:
        """With that of the framework's scaler, optimizers and schedulers. No other rank takes part."""
        if self._is_busy:
            raise UsageError("this rank is in the middle of a round, or its last one has failed")
        save = f"{self._run} {self._moment()}"
        return _local_states.pack(self.module, [self._sync, *parts], save, self._steps)

    def save(self, checkpoint: str, name: str, parts: Sequence[Any]) -> None:
        """Into a framework's folder. The weights matter more, above all after a failure."""
        state = attempt(lambda: self.own_state(parts))
        if isinstance(state, Exception):
            log.warning("the checkpoint goes without this rank's state of local steps: %s", state)
        _local_states.write_own(checkpoint, name, state)

    def load(self, parts: Sequence[Any], read: Callable[[], State | None]) -> None:
        """Called on all ranks, once the framework has loaded the weights and rank 0's parts."""
        steps = _local_states.load(self.module, [self._sync, *parts], read)
        self.synchronize() if steps is None else self._count_from(steps)

    def _has_trained(self) -> bool:
        return self._steps > 0 or bool(self._stepped)

    def _moment(self) -> str:
        return f"{self._synchronizations} {self._steps}"

    def _count_from(self, steps: int) -> None:
        self._synchronizations += 1
        self._steps, self._stepped, self._missed_at = steps, set(), None
        self._round_began = time.monotonic()

    def _patience_seconds(self) -> float:
        """Nothing keeps the ranks in step within a round, so this allows for one of half the speed."""
        lead = min(time.monotonic() - self._round_began, _MOST_LEAD_SECONDS)
        return _store_barrier.PATIENCE_SECONDS + lead

    def _do_all_come(self, patience_seconds: float) -> bool:
        try:
            return dist.is_initialized() and self._barrier.wait(patience_seconds, self._moment())
        except RuntimeError:
            # The process that had the store has ended.
            return False

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_busy = True
        yield
        self._is_busy = False


def warn_of_own_weights(cure: str) -> None:
    log.warning(
        "the other ranks didn't come to synchronize, so this one saves or evaluates its own "
        "weights, which lack their latest steps; %s",
        cure,
    )


def _bare(model: torch.nn.Module) -> torch.nn.Module:
    inner: torch.nn.Module = _wrappers.unwrap(model)
    return _bare(inner.module) if isinstance(inner, DistributedDataParallel) else inner


def _trained(module: torch.nn.Module) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in module.named_parameters() if each.requires_grad}
