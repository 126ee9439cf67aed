"""Gradient compression for data-parallel training, with policies as WebAssembly files.

``gradhook.register(ddp_model, "gradhook.toml")`` is all that a DDP script needs.
"""

import importlib
from typing import TYPE_CHECKING

from gradhook import _native
from gradhook._errors import (
    CheckpointError,
    ConfigError,
    DeviceError,
    Error,
    HookError,
    HookFileError,
    MismatchError,
    OutOfMemoryError,
    TransportError,
    UsageError,
)

__version__ = _native.VERSION

__all__ = [
    "DGCSGD",
    "CheckpointError",
    "ConfigError",
    "DeviceError",
    "DistributedState",
    "Error",
    "Hook",
    "HookError",
    "HookFileError",
    "LocalSGD",
    "MismatchError",
    "OutOfMemoryError",
    "Reducer",
    "Rejoined",
    "SimulatedStep",
    "TransportError",
    "UsageError",
    "register",
    "simulate",
]

if TYPE_CHECKING:
    from gradhook._core._catch_up import Rejoined
    from gradhook._dcp import DistributedState
    from gradhook._hook import Hook
    from gradhook._local_sgd import LocalSGD
    from gradhook._optimizer import DGCSGD
    from gradhook._reducer import Reducer
    from gradhook._register import register
    from gradhook._simulate import SimulatedStep, simulate
else:
    # Importing PyTorch takes seconds, which the `gradhook` command should not pay.
    _HOMES = {
        "DGCSGD": "_optimizer",
        "DistributedState": "_dcp",
        "Hook": "_hook",
        "LocalSGD": "_local_sgd",
        "Reducer": "_reducer",
        "Rejoined": "_core._catch_up",
        "SimulatedStep": "_simulate",
        "register": "_register",
        "simulate": "_simulate",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'gradhook' has no attribute {name!r}")
        return getattr(importlib.import_module(f"gradhook.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
