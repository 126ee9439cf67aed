"""What a run is, and a file that keeps their results, with one line of JSON for each."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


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


def load(path: Path | None) -> dict[Run, Result]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {Run(**entry["run"]): Result(**entry["result"]) for entry in map(json.loads, lines)}


def append(path: Path, run: Run, result: Result) -> None:
    with path.open("a") as file:
        print(json.dumps({"run": asdict(run), "result": asdict(result)}), file=file)
