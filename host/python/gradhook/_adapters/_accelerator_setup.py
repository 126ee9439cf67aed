"""What local steps need of an `Accelerator`, which the Transformers `Trainer` also has."""

from typing import Any

from accelerate.data_loader import DataLoaderDispatcher  # type: ignore[import-untyped]
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]

from gradhook._errors import UsageError, log


def check(accelerator: Any) -> None:
    kind, layout = (
        accelerator.distributed_type.value,
        getattr(accelerator, "parallelism_config", None),
    )
    if kind in ("FSDP", "DEEPSPEED", "MEGATRON_LM") or (layout and layout.tp_enabled):
        raise UsageError(
            "Accelerate can't shard a model within each site only, so gradients would still cross "
            "the link at every step; for local steps, turn off FSDP, DeepSpeed and tensor "
            "parallelism, or call fully_shard on a mesh of one site's ranks and use "
            "gradhook.LocalSGD in a loop of your own"
        )
    if any(isinstance(each, DataLoaderDispatcher) for each in accelerator._dataloaders):
        log.warning(
            "the main process reads every batch and sends it to the others, also between rounds; "
            "set dispatch_batches=False to keep the data off the link"
        )


def is_prepared(optimizer: object) -> bool:
    return isinstance(optimizer, AcceleratedOptimizer)


def unprepared(optimizer: Any) -> Any:
    """Accelerate's wrapper also takes the calls that only accumulate."""
    return unprepared(optimizer.optimizer) if is_prepared(optimizer) else optimizer
