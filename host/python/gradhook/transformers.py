"""gradhook for the Transformers `Trainer`."""

import abc
import os
import weakref
from typing import Any, Literal

import torch.distributed as dist
from transformers import TrainerCallback

from gradhook._adapters import _accelerator_setup, _clipping, _figures, _frameworks, _local_steps
from gradhook._adapters._jit_checkpoints import JitCheckpoints
from gradhook._adapters._local_steps import LocalSteps
from gradhook._checkpoint import _local_states
from gradhook._checkpoint._folder_checkpoints import FolderCheckpoints, Request
from gradhook._checkpoint._rank_files import Folder
from gradhook._common._arguments import Path
from gradhook._core._front_end import session_of
from gradhook._errors import UsageError
from gradhook._hook import Hook

__all__ = ["Callback", "register"]

_FOLDER = "gradhook"


def register(
    trainer: Any,
    hook: Path | None = None,
    *,
    every: int | Literal["auto"] | None = None,
    **keywords: Any,
) -> "Callback":
    """Call it before `trainer.train`, with the keywords of `gradhook.register`.

    The optimizer, the scaler and the epoch are the trainer's, and its checkpoints take in the
    hook's state. The hook's figures are logged with the training loss.

    With `every`, the model takes local steps, and the keywords are those of `gradhook.LocalSGD`.
    """
    keywords = _frameworks.checked_keywords(hook, every, keywords)
    if any(isinstance(each, _LocalStepsCallback) for each in trainer.callback_handler.callbacks):
        raise UsageError("this trainer already takes local steps; register once for each trainer")
    callback = (_HookCallback if every is None else _LocalStepsCallback)(trainer, keywords)
    trainer.add_callback(callback)
    return callback


class Callback(TrainerCallback, abc.ABC):
    """What `register` returns."""

    hook: Hook | None = None
    """Set when training begins, unless the job has one process."""
    sync: LocalSteps | None = None
    """With `every`, it is set in place of `hook`."""

    def __init__(self, trainer: Any, keywords: dict[str, Any]) -> None:
        self._trainer, self._keywords = trainer, keywords
        self._resumes_from: str | None = None
        self._jit = JitCheckpoints()
        # Callbacks are told neither where a checkpoint is being written, nor which one is read.
        save, load = trainer._save_optimizer_and_scheduler, trainer._load_optimizer_and_scheduler

        def save_with_hook(folder: str) -> None:
            save(folder)
            self._save(folder)

        def load_with_hook(folder: str | None) -> None:
            load(folder)
            self._resumes_from = folder

        trainer._save_optimizer_and_scheduler = save_with_hook
        trainer._load_optimizer_and_scheduler = load_with_hook
        # `on_log` would come after the callbacks that write the logs.
        log = trainer.log

        def log_with_hook(logs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
            if "loss" in logs:
                logs.update(self._figures())
            return log(logs, *arguments, **keywords)

        trainer.log = log_with_hook

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        folder, self._resumes_from = self._resumes_from, None
        self._begin(args, folder)
        if self.hook is not None or self.sync is not None:
            self._jit.take_over(self._trainer.callback_handler)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if (front_end := self.hook if self.sync is None else self.sync.reducer) is not None:
            front_end.set_epoch(int(state.epoch or 0))

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._is_jit_checkpoint_due():
            self._jit.save("on_step_end", args, state, control, **others)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._is_jit_checkpoint_due():
            self._jit.save("on_epoch_end", args, state, control, **others)

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._jit.callback is not None:
            self._jit.callback.on_train_end(args, state, control, **others)

    def _is_jit_checkpoint_due(self) -> bool:
        return self._jit.is_due(None if self.hook is None else session_of(self.hook))

    @abc.abstractmethod
    def _begin(self, args: Any, resumes_from: str | None) -> None: ...

    @abc.abstractmethod
    def _save(self, checkpoint: str) -> None: ...

    @abc.abstractmethod
    def _figures(self) -> dict[str, float]: ...


class _HookCallback(Callback):
    def __init__(self, trainer: Any, keywords: dict[str, Any]) -> None:
        super().__init__(trainer, keywords)
        self._wrapped: weakref.ref[Any] | None = None
        self._model: weakref.ref[Any] | None = None
        self._checkpoints: FolderCheckpoints | None = None
        load_best = trainer._load_best_model

        def load_best_with_hook() -> None:
            load_best()
            if self._checkpoints is not None:
                best = Folder(os.path.join(trainer.state.best_model_checkpoint, _FOLDER))
                # A process that can't see that checkpoint doesn't come here.
                self._checkpoints.load_if_all_do(Request(best, expects_state=False))

        trainer._load_best_model = load_best_with_hook

    def _begin(self, args: Any, resumes_from: str | None) -> None:
        # With `model_init`, as in a search, each call to `train` has a new model.
        is_same_model = self._model is not None and self._model() is self._trainer.model
        if is_same_model and self._checkpoints is not None and args.load_best_model_at_end:
            self._checkpoints.catch_up()
        if self._wrapped is None or self._wrapped() is not self._trainer.model_wrapped:
            self._register(goes_on=is_same_model and resumes_from is None)
        elif self.hook is not None and "optimizer" not in self._keywords:
            # The script may have replaced it since the last call.
            session_of(self.hook).momentum.follow(self._trainer.optimizer)
        if self.hook is None or self._checkpoints is None:
            return
        cure = "set max_grad_norm=0 in the TrainingArguments"
        _clipping.note_setting(session_of(self.hook), args.max_grad_norm, cure)
        if resumes_from is not None:
            self._checkpoints.load(Request(Folder(os.path.join(resumes_from, _FOLDER))))

    def _save(self, checkpoint: str) -> None:
        if self._checkpoints is not None:
            self._checkpoints.save(os.path.join(checkpoint, _FOLDER))

    def _figures(self) -> dict[str, float]:
        return {} if self.hook is None else _figures.of(session_of(self.hook))

    def _register(self, goes_on: bool) -> None:
        """`auto_find_batch_size` wraps the model anew for each try, and keeps its weights."""
        trainer, earlier = self._trainer, self.hook
        if earlier is not None:
            session_of(earlier).leave_model()
        defaults = {"optimizer": trainer.optimizer, "scaler": trainer.accelerator.scaler}
        self.hook = _frameworks.register_unless_alone(
            trainer.model_wrapped, trainer.args.world_size, defaults | self._keywords
        )
        self._wrapped, self._model = weakref.ref(trainer.model_wrapped), weakref.ref(trainer.model)
        if self.hook is not None:
            self._checkpoints = FolderCheckpoints(session_of(self.hook), dist.group.WORLD)
            if goes_on and earlier is not None:
                _frameworks.carry_over(earlier, self.hook)


class _LocalStepsCallback(Callback):
    def __init__(self, trainer: Any, keywords: dict[str, Any]) -> None:
        super().__init__(trainer, keywords)
        for method in ("evaluate", "predict", "_save_checkpoint"):
            _frameworks.call_before(trainer, method, self._synchronize)
        _frameworks.call_before(trainer, "save_model", self._synchronize_if_all_do)
        # Callbacks that export come before this one.
        _frameworks.call_before(trainer.callback_handler, "on_train_end", self._end)

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self.sync is not None:
            self.sync.end_step()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        super().on_epoch_end(args, state, control, **others)
        # `_end` comes after the load of the best model.
        if control.should_training_stop:
            self._synchronize()

    def _end(self) -> None:
        if self.sync is not None:
            # This also gives the best weights to a process that can't see their checkpoint.
            self.sync.synchronize()

    def _begin(self, args: Any, resumes_from: str | None) -> None:
        trainer = self._trainer
        if args.world_size > 1:
            _accelerator_setup.check(trainer.accelerator)
        earlier, self.sync = self.sync if resumes_from is None else None, None
        optimizer = _accelerator_setup.unprepared(trainer.optimizer)
        self.sync = _local_steps.start(
            trainer.model_wrapped, args.world_size, optimizer, self._keywords, earlier
        )
        if self.sync is None:
            return
        # A rank's gradient is of its own tokens, and counting the others' takes a round trip a step.
        args.average_tokens_across_devices = False
        if resumes_from is not None:
            self.sync.load(self._parts(), lambda: _local_states.read_own(resumes_from, _FOLDER))

    def _save(self, checkpoint: str) -> None:
        if self.sync is not None:
            self.sync.save(checkpoint, _FOLDER, self._parts())

    def _figures(self) -> dict[str, float]:
        return {} if self.sync is None else _figures.of_rounds(self.sync.stats())

    def _parts(self) -> list[Any]:
        return [
            self._trainer.accelerator.scaler,
            self._trainer.optimizer,
            self._trainer.lr_scheduler,
        ]

    def _synchronize(self) -> None:
        if self.sync is not None:
            self.sync.synchronize_if_trained()

    def _synchronize_if_all_do(self) -> None:
        if self.sync is not None:
            self.sync.synchronize_if_all_do("call trainer.save_model on all processes")
