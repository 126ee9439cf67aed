"""A file that keeps the results of runs, with one line of JSON for each."""

import json
from dataclasses import asdict
from pathlib import Path

from gradhook._quality._runs import Result, Run


def load(path: Path | None) -> dict[Run, Result]:
    lines = path.read_text().splitlines() if path and path.exists() else []
    return {Run(**entry["run"]): Result(**entry["result"]) for entry in map(json.loads, lines)}


def append(path: Path, run: Run, result: Result) -> None:
    with path.open("a") as file:
        print(json.dumps({"run": asdict(run), "result": asdict(result)}), file=file)
