"""What can go wrong. A collective call raises the same error on every rank."""

import logging
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger("gradhook")


class Error(RuntimeError):
    """The base of gradhook's errors."""


class ConfigError(Error):
    """A config file or a hook's option is wrong, or the optimizer doesn't suit the hook."""


class HookFileError(Error):
    """A hook's file is missing, damaged, not a hook, or not the one that was pinned."""


class UsageError(Error):
    """An argument is wrong, or the model is set up in a way that can't work."""


class CheckpointError(Error):
    """A checkpoint is missing, damaged or of another model, or can't be written."""


class MismatchError(Error):
    """Ranks differ in their parameters, hook, options, step or buckets."""


class HookError(Error):
    """The hook trapped, passed a limit, or did not do the same on all ranks."""


class OutOfMemoryError(Error):
    """Memory for a hook's tensors could not be had."""


class DeviceError(Error):
    """The GPU or its driver has failed."""


class TransportError(Error):
    """A peer is dead or absent, or the link failed."""


def attempt(work: Callable[[], T]) -> T | Exception:
    """Returns the error in place of raising it, since the other ranks wait to hear of it."""
    try:
        return work()
    except Exception as error:
        return error


def or_raise(outcome: T | Exception) -> T:
    """The reverse of `attempt`."""
    if isinstance(outcome, Exception):
        try:
            raise outcome
        finally:
            # Or the error and this frame keep each other, and all that the failed call held.
            del outcome
    return outcome
