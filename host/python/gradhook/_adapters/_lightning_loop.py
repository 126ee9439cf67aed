"""Where Lightning's training loop is, at the end of a batch."""

from collections.abc import Callable
from typing import Any


def ends_step(trainer: Any) -> bool:
    """Under manual optimization every batch does, since ranks may skip different steps."""
    is_automatic = trainer.lightning_module.automatic_optimization
    return not (is_automatic and trainer.fit_loop._should_accumulate())


def log_if_due(trainer: Any, figures: Callable[[], dict[str, float]]) -> None:
    """The module's `log` would go on repeating the last error of a layer that is no longer worst."""
    if trainer._logger_connector.should_update_logs:
        for logger in trainer.loggers:
            logger.log_metrics(figures(), step=trainer.fit_loop.epoch_loop._batches_that_stepped)
