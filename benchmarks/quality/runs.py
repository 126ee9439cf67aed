"""What a run is, and a file that keeps their results, with one line of JSON for each."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass(frozen=True)
class Run:
    method: str
    """A hook, and then its options as KEY=VALUE, with spaces between."""
    seed: int
    size: str
    device: str
    steps: int
    ranks: int

    @property
    def hook(self) -> str:
        return self.method.split()[0]

    @property
    def options(self) -> dict[str, str]:
        return dict(word.partition("=")[::2] for word in self.method.split()[1:])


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
