"""Local steps in Lightning's loop."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

from gradhook._adapters import _figures, _lightning_loop, _local_steps
from gradhook._adapters._local_steps import LocalSteps
from gradhook._checkpoint import _local_states
from gradhook._checkpoint._gathered_states import GatheredStates
from gradhook._comm._groups import Timeout
from gradhook._core._state import State
from gradhook._errors import UsageError


class LocalStepsCallback(Callback):
    def __init__(self, keywords: dict[str, Any]) -> None:
        self._keywords = keywords
        self.steps: LocalSteps | None = None
        self._trainer: weakref.ref[Any] | None = None
        self._states: GatheredStates | None = None
        self._loaded: list[State] | None = None
        """From the checkpoint that training resumes from, until the optimizers have loaded too."""

    def __reduce__(self) -> tuple[Any, ...]:
        return LocalStepsCallback, (self._keywords,)

    def join(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """It goes first, so that the other callbacks find a step ended and the weights synchronized."""
        others = [each for each in trainer.callbacks if not isinstance(each, LocalStepsCallback)]
        # A new list, since the trainer is going through the old one.
        trainer.callbacks, self._loaded = [self, *others], None
        if stage == "fit" and isinstance(trainer.strategy, DeepSpeedStrategy | FSDPStrategy):
            raise UsageError(
                f"{type(trainer.strategy).__name__} sends gradients between all ranks at every "
                'step; for local steps, use strategy="ddp", or ModelParallelStrategy with '
                "fully_shard on a mesh of one site's ranks"
            )
        if self._trainer is None or self._trainer() is not trainer:
            self._trainer, self.steps = weakref.ref(trainer), None
            trainer.save_checkpoint = functools.partial(
                self._save, trainer, trainer.save_checkpoint
            )
            strategy = trainer.strategy
            strategy.on_train_end = functools.partial(self._end, strategy.on_train_end)
        elif self.steps is not None and self.steps.module is not pl_module:
            self.steps = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        earlier, self.steps = self.steps if self._loaded is None else None, None
        self.steps = _local_steps.start(
            trainer.strategy.model, trainer.world_size, trainer.optimizers, self._keywords, earlier
        )
        if self.steps is not None:
            self._states = GatheredStates(Timeout(dist.group.WORLD))
            self._finish_load(trainer)
            self.on_train_epoch_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self.steps is not None:
            self.steps.reducer.set_epoch(trainer.current_epoch)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        # A search for a learning rate may restore a checkpoint in the middle of training.
        self._finish_load(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if (steps := self.steps) is not None and _lightning_loop.ends_step(trainer):
            steps.end_step()
            _lightning_loop.log_if_due(trainer, lambda: _figures.of_rounds(steps.stats()))

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if self.steps is not None and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self.steps.synchronize_if_trained()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if self.steps is not None:
            self.steps.synchronize_if_trained()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if "optimizer_states" not in checkpoint:
            return
        if self._loaded is not None:
            checkpoint[_local_states.KEY] = self._loaded
        elif self.steps is not None and self._states is not None:
            own = functools.partial(self.steps.own_state, _parts(trainer))
            states = self._states.gather(own, trainer.global_step, trainer.interrupted)
            checkpoint[_local_states.KEY] = states

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # Other stages load only weights, which `LocalSGD` notices.
        if trainer.state.fn == "fit" and checkpoint.get("global_step") != 0:
            self._loaded = checkpoint.get(_local_states.KEY, [])

    def _finish_load(self, trainer: Any) -> None:
        states, self._loaded = self._loaded, None
        if self.steps is not None and states is not None:
            self.steps.load(_parts(trainer), lambda: _local_states.find_own(states))

    def _end(self, on_train_end: Callable[[], None]) -> None:
        """After all callbacks, since `WeightAveraging` gives each rank the average of its own."""
        if self.steps is not None:
            self.steps.synchronize()
        on_train_end()

    def _save(
        self, trainer: Any, save: Callable[..., None], *arguments: Any, **keywords: Any
    ) -> None:
        """Lightning's own save ends with a barrier, which tells late ranks from absent ones."""
        steps, states = self.steps, self._states
        # After an exception, nothing may endanger the weights.
        if steps is None or states is None or trainer.interrupted:
            return save(*arguments, **keywords)
        is_synchronized = steps.synchronize_if_all_do()
        save(*arguments, **keywords)
        if states.were_ranks_late() or (not is_synchronized and steps.have_all_come_since()):
            steps.synchronize_if_trained()
            save(*arguments, **keywords)
        elif not is_synchronized:
            _local_steps.warn_of_own_weights("call save_checkpoint on all ranks")


def _parts(trainer: Any) -> list[Any]:
    schedulers = [each.scheduler for each in trainer.lr_scheduler_configs]
    return [getattr(trainer.precision_plugin, "scaler", None), *trainer.optimizers, *schedulers]
