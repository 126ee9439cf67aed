"""The job that the hook runs in."""

from typing import Literal, NoReturn

from gradhook_sdk._arguments import text
from gradhook_sdk._host import context
from gradhook_sdk._tensor import Tensor

_LEVELS = {"debug": 0, "info": 1, "warning": 2}


def rank() -> int:
    return int(context.rank())


def world_size() -> int:
    return int(context.world_size())


def step() -> int:
    """How many steps came before this one."""
    return int(context.step())


def epoch() -> int:
    """The epoch that the trainer last set, from 0."""
    return int(context.epoch())


def loss_scale() -> Tensor:
    """A scalar, 1 without a scaler. Gradients are already divided by it."""
    return Tensor(context.loss_scale())


def calls_change() -> None:
    """In `begin_step`, tells the host that a hook that repeats makes other calls in this step."""
    # Any tensor call in `begin_step` means this, and this one does nothing else.
    context.loss_scale()


def trainer_value(name: str) -> float | None:
    """A number that the trainer has set, or one of the host's timings."""
    value: float | None = context.trainer_value(text(name, "a value's name"))
    return value


def log(message: object, level: Literal["debug", "info", "warning"] = "info") -> None:
    """Writes a line to the trainer's log."""
    if level not in _LEVELS:
        raise ValueError(f'level must be "debug", "info" or "warning", and is {level!r}')
    context.log(_LEVELS[level], text(str(message), "a message"))


def set_metric(name: str, value: float) -> None:
    """Sets a number that users see in the job's statistics."""
    context.set_metric(text(name, "a metric's name"), float(value))


def add_metric(name: str, amount: float) -> float:
    """Adds to a metric that starts at 0, and returns the total."""
    return float(context.add_metric(text(name, "a metric's name"), float(amount)))


def fail(message: str) -> NoReturn:
    """Fails the hook on every rank, with `message` as the cause and no traceback."""
    context.fail(text(message, "a message"))
    raise AssertionError("the host's `fail` does not return")
