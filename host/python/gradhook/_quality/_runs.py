"""What a run is, and what comes of it."""

import math
from dataclasses import dataclass
from statistics import fmean

BASELINE = "dense"


@dataclass(frozen=True)
class Run:
    method: str
    seed: int
    size: str
    device: str
    steps: int
    ranks: int
    optimizer: str = "adamw"


@dataclass(frozen=True)
class Result:
    loss: float
    link_bytes: float
    """For each rank and step."""
    dense_link_bytes: float
    seconds: float


@dataclass(frozen=True)
class Summary:
    """A method beside `dense` on the same seeds."""

    method: str
    results: list[Result]
    baselines: list[Result]

    @property
    def loss(self) -> float:
        return fmean(result.loss for result in self.results)

    @property
    def excess(self) -> float:
        return self.loss / fmean(baseline.loss for baseline in self.baselines) - 1

    @property
    def link_bytes(self) -> float:
        return fmean(result.link_bytes for result in self.results)

    @property
    def saving(self) -> float:
        return self.results[0].dense_link_bytes / self.link_bytes if self.link_bytes else math.inf
