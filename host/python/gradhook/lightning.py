"""gradhook for Lightning."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch.distributed as dist
from lightning.pytorch import Callback as LightningCallback

from gradhook._adapters import _clipping, _figures, _frameworks, _lightning_loop
from gradhook._adapters._lightning_local_steps import LocalStepsCallback
from gradhook._adapters._local_steps import LocalSteps
from gradhook._checkpoint import _saved_states
from gradhook._checkpoint._gathered_states import GatheredStates
from gradhook._comm._groups import Timeout
from gradhook._common._arguments import Path
from gradhook._common._optimizers import parameters_of
from gradhook._core._front_end import session_of
from gradhook._core._session import Session
from gradhook._hook import Hook

__all__ = ["Callback"]

_KEY = "gradhook"


class Callback(LightningCallback):
    """Goes in the trainer's `callbacks`, with the keywords of `gradhook.register`.

    The optimizers, the scaler and the epoch are the trainer's, and its checkpoints take in every
    rank's state. Its loggers get the hook's figures every `log_every_n_steps`.

    With `every`, the model takes local steps, and the keywords are those of `gradhook.LocalSGD`.
    """

    hook: Hook | None = None
    """Set when training starts, unless the job has one process or takes local steps."""

    def __init__(
        self,
        hook: Path | None = None,
        *,
        every: int | Literal["auto"] | None = None,
        **keywords: Any,
    ) -> None:
        self._keywords = _frameworks.checked_keywords(hook, every, keywords)
        self._local = None if every is None else LocalStepsCallback(self._keywords)
        """It does all the work, if there is one."""
        self._trainer: weakref.ref[Any] | None = None
        self._module: weakref.ref[Any] | None = None
        self._states: GatheredStates | None = None
        """Set while `hook` is that of this trainer and module."""
        self._is_training = False
        self._has_loaded = False
        self._loaded: dict[str, Any] | None = None
        """Our part of the checkpoint that the weights are from, until there is a hook to take it."""

    @property
    def sync(self) -> LocalSteps | None:
        """With `every`, it is set when training starts, unless the job has one process."""
        return None if self._local is None else self._local.steps

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trainer": None, "_module": None}

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if self._local is not None:
            return self._local.join(trainer, pl_module, stage)
        self._is_training = self._has_loaded = False
        if not _refers_to(self._trainer, trainer):
            plugin = trainer.precision_plugin
            trainer.save_checkpoint = functools.partial(self._save, trainer.save_checkpoint)
            plugin.clip_gradients = functools.partial(self._clip, plugin.clip_gradients)
        if not (_refers_to(self._trainer, trainer) and _refers_to(self._module, pl_module)):
            self._trainer, self._module = weakref.ref(trainer), weakref.ref(pl_module)
            self._states = self._loaded = None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._is_training = False
        if stage != "fit" and trainer.ckpt_path is not None and not self._has_loaded:
            # Callbacks are not shown a checkpoint that has only weights.
            self.on_load_checkpoint(trainer, pl_module, {})

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._local is not None:
            return
        # `DDPStrategy`'s own hook option does nothing except on CUDA.
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        keywords = {"optimizer": trainer.optimizers, "scaler": scaler} | self._keywords
        earlier, goes_on = self.hook, self._states is not None
        if earlier is not None:
            session_of(earlier).leave_model()
        self.hook = _frameworks.register_unless_alone(
            trainer.strategy.model, trainer.world_size, keywords
        )
        loaded, self._loaded = self._loaded, None
        if self.hook is None:
            return
        session, self._is_training = session_of(self.hook), True
        self._states = GatheredStates(Timeout(session.replicas, session.policy.timeout_seconds))
        if loaded is not None:
            _load(session, loaded)
        elif earlier is not None and goes_on:
            _frameworks.carry_over(earlier, self.hook)
        cure = "leave gradient_clip_val out of the Trainer"
        _clipping.note_setting(session, trainer.gradient_clip_val, cure)
        self.on_train_epoch_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self.hook is not None:
            self.hook.set_epoch(trainer.current_epoch)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        if (hook := self.hook) is not None and _lightning_loop.ends_step(trainer):
            _lightning_loop.log_if_due(trainer, lambda: _figures.of(session_of(hook)))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if "optimizer_states" not in checkpoint or self._local is not None:
            return
        if self._loaded is not None:
            # A search for a learning rate saves and restores before training starts.
            checkpoint.update(self._loaded)
        elif self._states is not None and self.hook is not None:
            # Only rank 0's checkpoint is written.
            own = session_of(self.hook).state_dict
            if states := self._states.gather(own, trainer.global_step, trainer.interrupted):
                checkpoint[_KEY] = states
        elif trainer.global_step == 0:
            checkpoint[_KEY] = []

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._has_loaded = True
        ours = {_KEY: checkpoint[_KEY]} if _KEY in checkpoint else {}
        if self._is_training and self.hook is not None:
            _load(session_of(self.hook), ours)
        elif trainer.state.fn == "fit" or self._states is not None or self._loaded is not None:
            # A test of the best checkpoint also takes the weights back, for the next `fit`.
            self._loaded = ours

    def _save(self, save: Callable[..., None], *arguments: Any, **keywords: Any) -> None:
        save(*arguments, **keywords)
        if self._states is not None and self._states.were_ranks_late():
            save(*arguments, **keywords)

    def _clip(
        self,
        clip: Callable[..., None],
        optimizer: Any,
        clip_val: float = 0,
        *rest: Any,
        **named: Any,
    ) -> None:
        if self.hook is not None and self._is_training and clip_val > 0:
            weights = parameters_of(optimizer)
            _clipping.check_call(
                session_of(self.hook), weights, clip_val, "don't call clip_gradients"
            )
        clip(optimizer, clip_val, *rest, **named)


def _load(session: Session, checkpoint: dict[str, Any]) -> None:
    """An empty list is from before the first step."""
    if _KEY not in checkpoint:
        _saved_states.start_without_state(session)
    elif not _saved_states.load(session, _saved_states.Listed(checkpoint[_KEY]), dist.group.WORLD):
        _saved_states.start_over(session)


def _refers_to(reference: weakref.ref[Any] | None, target: object) -> bool:
    return reference is not None and reference() is target
