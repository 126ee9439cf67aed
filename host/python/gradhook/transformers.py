"""gradhook for the Transformers `Trainer`."""

import os
import weakref
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback

from gradhook._adapters import _clipping, _figures, _frameworks
from gradhook._checkpoint._folder_checkpoints import FolderCheckpoints, Request
from gradhook._checkpoint._rank_files import Folder
from gradhook._comm._peers import Peers
from gradhook._common._arguments import Path
from gradhook._core._front_end import session_of
from gradhook._hook import Hook

__all__ = ["Callback", "register"]

_FOLDER = "gradhook"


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
        self._model: weakref.ref[Any] | None = None
        self._checkpoints: FolderCheckpoints | None = None
        self._jit: Any = None
        self._all_ranks: Peers | None = None
        # Callbacks are told neither where a checkpoint is being written, nor which one is read.
        save, load = trainer._save_optimizer_and_scheduler, trainer._load_optimizer_and_scheduler
        load_best = trainer._load_best_model

        def save_with_hook(folder: str) -> None:
            save(folder)
            if self._checkpoints is not None:
                self._checkpoints.save(os.path.join(folder, _FOLDER))

        def load_with_hook(folder: str | None) -> None:
            load(folder)
            self._resumes_from = folder

        def load_best_with_hook() -> None:
            load_best()
            if self._checkpoints is not None:
                best = Folder(os.path.join(trainer.state.best_model_checkpoint, _FOLDER))
                # A process that can't see that checkpoint doesn't come here.
                self._checkpoints.load_if_all_do(Request(best, expects_state=False))

        trainer._load_best_model = load_best_with_hook
        trainer._save_optimizer_and_scheduler = save_with_hook
        trainer._load_optimizer_and_scheduler = load_with_hook
        # `on_log` would come after the callbacks that write the logs.
        log = trainer.log

        def log_with_hook(logs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
            if self.hook is not None and "loss" in logs:
                logs.update(_figures.of(session_of(self.hook)))
            return log(logs, *arguments, **keywords)

        trainer.log = log_with_hook

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        folder, self._resumes_from = self._resumes_from, None
        # With `model_init`, as in a search, each call to `train` has a new model.
        is_same_model = self._model is not None and self._model() is self._trainer.model
        if is_same_model and self._checkpoints is not None and args.load_best_model_at_end:
            self._checkpoints.catch_up()
        if self._wrapped is None or self._wrapped() is not self._trainer.model_wrapped:
            self._register(goes_on=is_same_model and folder is None)
        elif self.hook is not None and "optimizer" not in self._keywords:
            # The script may have replaced it since the last call.
            session_of(self.hook).momentum.follow(self._trainer.optimizer)
        if self.hook is None or self._checkpoints is None:
            return
        cure = "set max_grad_norm=0 in the TrainingArguments"
        _clipping.note_setting(session_of(self.hook), args.max_grad_norm, cure)
        self._take_over_jit_checkpoints()
        if folder is not None:
            self._checkpoints.load(Request(Folder(os.path.join(folder, _FOLDER))))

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

    def _register(self, goes_on: bool) -> None:
        """`auto_find_batch_size` wraps the model anew for each try, and keeps its weights."""
        trainer, earlier = self._trainer, self.hook
        if earlier is not None:
            session_of(earlier).leave_model()
        defaults = {"optimizer": trainer.optimizer, "scaler": trainer.accelerator.scaler}
        self.hook = _frameworks.register_unless_alone(
            trainer.model_wrapped, trainer.args.world_size, self._policy, defaults | self._keywords
        )
        self._wrapped, self._model = weakref.ref(trainer.model_wrapped), weakref.ref(trainer.model)
        if self.hook is not None:
            self._checkpoints = FolderCheckpoints(session_of(self.hook), dist.group.WORLD)
            if goes_on and earlier is not None:
                _frameworks.carry_over(earlier, self.hook)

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
        manager, session = self._jit.jit_manager, session_of(self.hook)
        is_due: bool = manager.is_checkpoint_requested
        if session.rank_info.world_size == dist.get_world_size():
            is_due = session.engine.holds_anywhere("a look for a signal to stop", is_due)
        else:
            # The other groups of a tensor-parallel job must stop at the same step.
            self._all_ranks = self._all_ranks or Peers(dist.group.WORLD)
            is_due = any(self._all_ranks.gather(lambda: manager.is_checkpoint_requested))
        if is_due:
            manager.is_checkpoint_requested = True
        return is_due
