"""What a run is, and a file that keeps their results, with one line of JSON for each."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

LOCAL_SETTINGS = {"every": int, "overlap": int, "lr": float, "momentum": float}


@dataclass(frozen=True)
class Run:
    method: str
    seed: int
    size: str
    device: str
    steps: int
    ranks: int


@dataclass(frozen=True)
class Result:
    loss: float
    link_bytes: float
    """For each rank and step."""
    dense_link_bytes: float
    seconds: float


def split(method: str) -> tuple[str, dict[str, str], dict[str, float]]:
    """A method's hook, its options and, if `every` is among those, the settings of `LocalSGD`."""
    hook, *pairs = method.split() or [""]
    if not hook or not all("=" in pair for pair in pairs):
        raise ValueError("expected a hook's name or file, and then options as KEY=VALUE")
    options = dict(pair.split("=", 1) for pair in pairs)
    keys = options.keys() & LOCAL_SETTINGS if "every" in options else []
    return hook, options, {key: LOCAL_SETTINGS[key](options.pop(key)) for key in keys}


def load(path: Path | None) -> dict[Run, Result]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {Run(**entry["run"]): Result(**entry["result"]) for entry in map(json.loads, lines)}


def append(path: Path, run: Run, result: Result) -> None:
    with path.open("a") as file:
        print(json.dumps({"run": asdict(run), "result": asdict(result)}), file=file)
