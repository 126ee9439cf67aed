"""Finds the `GradScaler` that gradients are scaled by.

Neither a gradient nor an optimizer shows its scale, and a scaler has no hooks. So this wraps the
class's methods, which go on as before.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.amp import GradScaler

from gradhook._common._optimizers import innermost
from gradhook._torch_compat import after_backward, unscaled_optimizers


class _Events:
    def __init__(self) -> None:
        self.clock = 0
        self.offers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """When a scaler was last given each optimizer, to unscale its gradients or to step it."""
        self.scaler: Callable[[], GradScaler | None] = lambda: None
        """That of the last scaled backward pass, which began at the time `began`."""
        self.began = 0
        self.is_under_way = False


_events = _Events()
_wrappers: set[object] = set()


def follow(kind: type[GradScaler] = GradScaler) -> None:
    """It may be called again, for classes that have been imported since."""
    for name, wrap in [("scale", _marking), ("unscale_", _offering), ("step", _offering)]:
        if name in vars(kind) and vars(kind)[name] not in _wrappers:
            _wrappers.add(wrapper := wrap(vars(kind)[name]))
            setattr(kind, name, wrapper)
    for subclass in kind.__subclasses__():
        follow(subclass)


def now() -> int:
    return _events.clock


def offered_since(time: int) -> list[Any]:
    """The optimizers whose step a scaler has since taken, or skipped."""
    return [optimizer for optimizer, offered in _events.offers.items() if offered > time]


def of_this_backward() -> GradScaler | None:
    return _events.scaler() if _events.is_under_way else None


def of_last_backward(optimizers: Sequence[Any]) -> GradScaler | None:
    """Unless it has unscaled the gradients of `optimizers` since, or with none, of any."""
    scaler, offered = _events.scaler(), offered_since(_events.began)
    if scaler is None or not offered:
        return scaler
    # A scaler's `update` forgets its optimizers.
    has_updated = not unscaled_optimizers(scaler)
    are_others = bool(optimizers) and not any(innermost(each) in offered for each in optimizers)
    return scaler if are_others and not has_updated else None


def _marking(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def wrapper(scaler: GradScaler, *arguments: Any, **keywords: Any) -> Any:
        scaled = scale(scaler, *arguments, **keywords)
        return _marked(scaled, weakref.ref(scaler)) if scaler.is_enabled() else scaled

    return wrapper


def _marked(scaled: Any, scaler: Callable[[], GradScaler | None]) -> Any:
    if isinstance(scaled, Iterator):
        return (_marked(each, scaler) for each in scaled)
    if not isinstance(scaled, torch.Tensor):
        for each in scaled if isinstance(scaled, Iterable) else ():
            _marked(each, scaler)
    elif scaled.requires_grad:
        scaled.register_hook(lambda _: _begin_backward(scaler))
    return scaled


def _begin_backward(scaler: Callable[[], GradScaler | None]) -> None:
    _events.scaler, _events.began, _events.is_under_way = scaler, now(), True
    # Queued from a callback, it follows those in which DDP and FSDP2 reduce gradients.
    after_backward(lambda: after_backward(lambda: setattr(_events, "is_under_way", False)))


def _offering(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(scaler: GradScaler, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
        if scaler.is_enabled():
            _events.clock += 1
            _events.offers[innermost(optimizer)] = now()
        return method(scaler, optimizer, *arguments, **keywords)

    return wrapper
