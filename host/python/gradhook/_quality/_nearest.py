"""Finds the built-in setting that sends about as many bytes as a hook."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from gradhook._quality._methods import Method, reducer_for
from gradhook._quality._models import LanguageModel
from gradhook._quality._runs import BASELINE, Run
from gradhook._quality._sizes import SIZES

# Those that we would recommend. Neighbours differ by less than `NEAR` squared, so a hook has a near
# one unless it is beyond the last.
SETTINGS = [
    BASELINE,
    "bf16",
    *(f"quantize:format={name}" for name in ["int8", "int4", "int3"]),
    *(
        f"powersgd-quantized:matrix_approximation_rank={rank}"
        for rank in [64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1]
    ),
]
NEAR = 1.5
"""The largest ratio of bytes at which two settings are alike."""


def method_of(setting: str) -> Method:
    return Method.parse(setting.replace(":", " "))


def measure_bytes(run: Run) -> dict[str, float]:
    """Each setting's link bytes in a step, which no gradient changes. All ranks call it."""
    network, measured = LanguageModel(SIZES[run.size]), {}
    elements = sum(weight.numel() for weight in network.parameters())
    for setting in SETTINGS:
        reducer = reducer_for(method_of(setting), network)
        reducer.reduce(torch.randn(elements))
        measured[setting] = reducer.stats()["link_bytes"]
    return measured


def choose(measured: Mapping[str, float], link_bytes: float, hook: Mapping[str, Any]) -> str:
    """`hook` is the inspection of the one that sent `link_bytes`. It is not its own nearest."""
    others = [each for each in measured if not (measured[each] == link_bytes and _is(each, hook))]
    return min(others, key=lambda setting: distance(measured[setting], link_bytes))


def distance(some_bytes: float, other_bytes: float) -> float:
    """The ratio of the larger to the smaller."""
    return math.exp(abs(math.log(max(some_bytes, 1) / max(other_bytes, 1))))


def _is(setting: str, hook: Mapping[str, Any]) -> bool:
    method = method_of(setting)
    defaults = {option["name"]: str(option["default"]) for option in hook["options"]}
    own = {name: str(value) for name, value in hook["settings"].items()}
    return hook["source"] == method.name and defaults | own == defaults | method.options
