"""What the user asked of `gradhook quality`, as host/src/cli/quality.rs has checked it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Request:
    hook: str
    """As `register` takes it."""
    label: str
    """As the user wrote it, with its options, and safe to print."""
    options: dict[str, str]
    inspection: dict[str, Any]
    """As `gradhook inspect --json` gives it."""
    notes: list[str]
    optimizer: str
    lr: float | None
    size: str
    ranks: int
    steps: int
    seeds: list[int]
    plot: Path | None
    json: bool

    @staticmethod
    def parse(fields: str, hook: str, plot: str | None = None) -> "Request":
        given = json.loads(fields)
        # A seed that ran twice would pass for a run without noise.
        given["seeds"] = list(dict.fromkeys(given["seeds"]))
        return Request(hook=hook, plot=None if plot is None else Path(plot), **given)
