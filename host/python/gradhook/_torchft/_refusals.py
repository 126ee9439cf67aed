"""What a reducer can't do under torchft, since all members would have to call it together."""

from collections.abc import Callable
from typing import NoReturn

from gradhook._errors import UsageError

_ADVICE = {
    "swap": "start the job again from a checkpoint=, with the new hook",
    "set_options": "start the job again from a checkpoint=, with the new options",
    "save": "save what state_dict() returns",
    "load": "pass what state_dict() has returned as checkpoint=",
    "record": "record a job whose members are fixed",
    "discard_step": "leave it out, since a step that is not finite needs no call",
}


def refuse_collective_calls(front_end: object) -> None:
    for name, advice in _ADVICE.items():
        setattr(front_end, name, _refusal(name, advice))


def _refusal(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UsageError(
            f"{name} needs all members at once, and under torchft one may leave or come at any "
            f"time; {advice}"
        )

    return refuse
