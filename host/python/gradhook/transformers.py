"""gradhook for the Transformers `Trainer`."""

import os
import weakref
from typing import Any

from transformers import TrainerCallback

from gradhook import _figures, _frameworks
from gradhook._arguments import Path
from gradhook._hook import Hook

__all__ = ["Callback", "register"]


def register(trainer: Any, hook: Path, **keywords: Any) -> "Callback":
    """Call it before `trainer.train`, with the keywords of `gradhook.register`.

    The optimizer, the scaler and the epoch are the trainer's, and its checkpoints take in the
    hook's state. The hook's figures are logged with the training loss.
    """
    callback = Callback(trainer, hook, keywords)
    trainer.add_callback(callback)
    return callback


class Callback(TrainerCallback):
    """What `register` returns."""

    hook: Hook | None = None
    """Set when training begins, unless the job has one process."""

    def __init__(self, trainer: Any, hook: Path, keywords: dict[str, Any]) -> None:
        self._trainer, self._policy, self._keywords = trainer, hook, keywords
        self._resumes_from: str | None = None
        self._wrapped: weakref.ref[Any] | None = None
        self._jit: Any = None
        # Callbacks are told neither where a checkpoint is being written, nor which one is read.
        save, load = trainer._save_optimizer_and_scheduler, trainer._load_optimizer_and_scheduler

        def save_with_hook(folder: str) -> None:
            save(folder)
            if self.hook is not None:
                _frameworks.save(self.hook, os.path.join(folder, "gradhook"))

        def load_with_hook(folder: str | None) -> None:
            load(folder)
            self._resumes_from = folder

        trainer._save_optimizer_and_scheduler = save_with_hook
        trainer._load_optimizer_and_scheduler = load_with_hook
        # `on_log` would come after the callbacks that write the logs.
        log = trainer.log

        def log_with_hook(logs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
            if self.hook is not None and "loss" in logs:
                logs.update(_figures.of(self.hook))
            return log(logs, *arguments, **keywords)

        trainer.log = log_with_hook

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        trainer, model = self._trainer, self._trainer.model_wrapped
        if self._wrapped is None or self._wrapped() is not model:
            defaults = {"optimizer": trainer.optimizer, "scaler": trainer.accelerator.scaler}
            self.hook = _frameworks.register_unless_alone(
                model, args.world_size, self._policy, defaults | self._keywords
            )
            self._wrapped = weakref.ref(model)
        if self.hook is not None:
            self._take_over_jit_checkpoints()
            if (args.max_grad_norm or 0) > 0:
                self.hook._momentum.note_clipping("set max_grad_norm=0 in the TrainingArguments")
        folder, self._resumes_from = self._resumes_from, None
        if self.hook is not None and folder is not None:
            _frameworks.load_if_saved(self.hook, os.path.join(folder, "gradhook"))

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self.hook is not None:
            self.hook.set_epoch(int(state.epoch or 0))

    def on_step_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._is_jit_checkpoint_due():
            self._jit.on_step_end(args, state, control, **others)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._is_jit_checkpoint_due():
            self._jit.on_epoch_end(args, state, control, **others)

    def on_train_end(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if self._jit is not None:
            self._jit.on_train_end(args, state, control, **others)

    def _take_over_jit_checkpoints(self) -> None:
        """The Trainer's callback saves on each rank's own timer, even before the optimizer's step."""
        handler = self._trainer.callback_handler
        for callback in handler.callbacks:
            if getattr(callback, "jit_manager", None) is not None:
                self._jit = callback
        # A new list, since the handler is going through the old one.
        handler.callbacks = [each for each in handler.callbacks if each is not self._jit]

    def _is_jit_checkpoint_due(self) -> bool:
        """On all ranks, once any has been told to stop."""
        if self._jit is None or self.hook is None:
            return False
        manager = self._jit.jit_manager
        is_due = self.hook._engine.holds_anywhere(
            "a look for a signal to stop", manager.is_checkpoint_requested
        )
        if is_due:
            manager.is_checkpoint_requested = True
        return is_due
