"""A method is a line such as `quantize format=int2 every=10`, which says how ranks exchange."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from gradhook._core._front_end import session_of
from gradhook._local_sgd import LocalSGD
from gradhook._reducer import Reducer
from gradhook._register import register


def steps_or_auto(text: str) -> int | str:
    return text if text == "auto" else int(text)


def true_or_false(text: str) -> bool:
    if text not in ("true", "false"):
        raise ValueError(f"expected true or false, and got {text}")
    return text == "true"


DEFAULT = "default"
LOCAL_SETTINGS: dict[str, Callable[[str], object]] = {
    "every": steps_or_auto,
    "stream": true_or_false,
    "overlap": int,
    "lr": float,
    "momentum": float,
}


@dataclass(frozen=True)
class Method:
    name: str
    """A hook's name or file, or `DEFAULT` to name none."""
    options: dict[str, str]
    local: dict[str, Any] = field(default_factory=dict)
    """The settings of `LocalSGD`, if `every` is among them."""
    rate: float | None = None
    """In place of the size's learning rate."""
    keywords: dict[str, Any] = field(default_factory=dict)
    """Others that `register`, `Reducer` and `LocalSGD` all take."""

    @property
    def is_automatic(self) -> bool:
        return self.name == "auto" or self.local.get("every") == "auto"

    @staticmethod
    def parse(line: str) -> "Method":
        name, *pairs = line.split() or [""]
        if not name or not all("=" in pair for pair in pairs):
            raise ValueError("expected a hook's name or file, and then options as KEY=VALUE")
        options = dict(pair.split("=", 1) for pair in pairs)
        keys = options.keys() & LOCAL_SETTINGS if "every" in options else []
        local = {key: LOCAL_SETTINGS[key](options.pop(key)) for key in keys}
        return Method(
            name, options, local, float(options.pop("rate")) if "rate" in options else None
        )


@dataclass(frozen=True)
class Exchange:
    """What the training loop does to keep ranks together."""

    model: torch.nn.Module
    """The network or its wrapper, for the forward pass."""
    after_step: Callable[[], object] = lambda: None
    finish: Callable[[], object] = lambda: None
    """Leaves all ranks with the same weights."""
    job: Any = None
    """gradhook's `Hook` or `LocalSGD`."""

    def choice(self) -> str:
        """What an automatic method uses now. Empty until it has said."""
        if isinstance(self.job, LocalSGD):
            return f"every {self.job.every}"
        rung = self.job.stats()["metrics"].get("rung")
        return f"rung {rung:g}" if rung else ""


def data_parallel(network: torch.nn.Module, **settings: Any) -> DistributedDataParallel:
    # Ranks draw the same weights, so none need cross the link.
    return DistributedDataParallel(
        network, init_sync=False, gradient_as_bucket_view=True, **settings
    )


def connect(
    method: Method, network: torch.nn.Module, optimizers: list[torch.optim.Optimizer], seed: int
) -> Exchange:
    named = {} if method.name == DEFAULT else {"hook": method.name}
    chosen: dict[str, Any] = {"options": method.options or None, "seed": seed}
    chosen |= method.keywords | named
    if method.local:
        sync = LocalSGD(network, optimizers, **chosen, **method.local)
        return Exchange(network, sync.step, sync.synchronize, sync)
    model = data_parallel(network)
    return Exchange(model, job=register(model, optimizer=optimizers, **chosen))


def reducer_for(method: Method, network: torch.nn.Module) -> Reducer:
    """The method's hook on the network's shapes, for what needs no training. All ranks call it."""
    shapes = {name: weight.shape for name, weight in network.named_parameters()}
    hook = "auto" if method.name == DEFAULT else method.name
    # No hook refuses this optimizer, and without one, a hook that applies momentum warns.
    optimizer = torch.optim.SGD(network.parameters())
    return Reducer(shapes, hook, method.options, optimizer=optimizer, **method.keywords)


def claims(method: Method, network: torch.nn.Module) -> dict[str, Any]:
    return dict(session_of(reducer_for(method, network)).claims())
