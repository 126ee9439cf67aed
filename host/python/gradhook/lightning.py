"""gradhook for Lightning."""

from typing import Any

from lightning.pytorch import Callback as LightningCallback

from gradhook import _figures, _frameworks
from gradhook._arguments import Path
from gradhook._errors import CheckpointError, Error, attempt
from gradhook._hook import Hook

__all__ = ["Callback"]


class Callback(LightningCallback):
    """Goes in the trainer's `callbacks`, with the keywords of `gradhook.register`.

    The optimizers, the scaler and the epoch are the trainer's, and its checkpoints take in every
    rank's state. Its loggers get the hook's figures every `log_every_n_steps`.
    """

    hook: Hook | None = None
    """Set when training starts, unless the job has one process."""

    def __init__(self, hook: Path, **keywords: Any) -> None:
        self._policy, self._keywords = hook, keywords
        self._loaded: list[dict[str, Any]] | None = None

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        # `DDPStrategy`'s own hook option does nothing except on CUDA.
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        keywords = {"optimizer": trainer.optimizers, "scaler": scaler} | self._keywords
        if (earlier := self.hook) is not None:
            earlier._leave_model()
        self.hook = _frameworks.register_unless_alone(
            trainer.strategy.model, trainer.world_size, self._policy, keywords
        )
        loaded, self._loaded = self._loaded, None
        if self.hook is not None and trainer.ckpt_path is not None:
            if loaded is None:
                _frameworks.warn_of_no_state()
            else:
                self.hook.load_state_dict(loaded)
        elif self.hook is not None and earlier is not None and trainer.global_step > 0:
            _carry_over(earlier, self.hook)
        if self.hook is not None and trainer.gradient_clip_val:
            self.hook._momentum.note_clipping("leave gradient_clip_val out of the Trainer")
        self.on_train_epoch_start(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self.hook is not None:
            self.hook.set_epoch(trainer.current_epoch)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any, **__: Any) -> None:
        loop = trainer.fit_loop
        is_accumulating = pl_module.automatic_optimization and loop._should_accumulate()
        if self.hook is None or is_accumulating or not trainer._logger_connector.should_update_logs:
            return
        # `pl_module.log` would go on repeating the last error of a layer that is no longer worst.
        for logger in trainer.loggers:
            logger.log_metrics(_figures.of(self.hook), step=loop.epoch_loop._batches_that_stepped)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        # All ranks come here, and only rank 0's checkpoint is written.
        if self.hook is not None and "optimizer_states" in checkpoint:
            try:
                checkpoint["gradhook"] = _frameworks.gather_states(self.hook, trainer.interrupted)
            except Error as error:
                # The weights matter more, above all in the checkpoint that follows a failure.
                _frameworks.log.warning("the checkpoint goes without the hook's state: %s", error)

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._loaded = checkpoint.get("gradhook")


def _carry_over(earlier: Hook, hook: Hook) -> None:
    """Each `fit` wraps the model anew, and so needs a new hook, while the trainer's steps go on."""
    state = attempt(earlier.state_dict)
    try:
        hook.load_state_dict([] if isinstance(state, Exception) else state)
    except CheckpointError as error:
        cause = state if isinstance(state, Exception) else error
        _frameworks.log.warning(
            "the hook starts at its step 0, without its state from the last fit: %s", cause
        )
