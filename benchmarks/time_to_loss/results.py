"""A file that keeps every measurement, with one line of JSON for each."""

import json
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from gradhook._quality._runs import Run

from ..links import Link
from .measuring import Measurement, measure


class Key(NamedTuple):
    kind: str
    run: Run
    link: Link


class Missing(Exception):
    """A measurement is not in the file, and may not be taken now."""


class Results:
    def __init__(self, path: Path | None, measure: Callable[..., Measurement] = measure) -> None:
        self.path, self.measure = path, measure
        self.allowed: Collection[str] = ()
        """The kinds of measurement that may be taken now."""
        self.known: dict[Key, Measurement] = {}
        lines = path.read_text().splitlines() if path and path.exists() else []
        for entry in map(json.loads, lines):
            key = Key(entry["kind"], Run(**entry["run"]), Link(**entry["link"]))
            self.known[key] = Measurement(**entry["result"])

    def get(self, key: Key) -> Measurement:
        if key not in self.known:
            kind, run, link = key
            what = f"{kind} run of '{run.method}' under {run.optimizer} ({link}, seed {run.seed})"
            if kind not in self.allowed:
                raise Missing(what)
            started = time.monotonic()
            self.known[key] = self.measure(*key)
            print(f"{time.monotonic() - started:5.1f} s for a {what}", file=sys.stderr)
            self.append(key)
        return self.known[key]

    def append(self, key: Key) -> None:
        if self.path:
            parts = {"run": key.run, "link": key.link, "result": self.known[key]}
            entry = {"kind": key.kind} | {name: asdict(part) for name, part in parts.items()}
            with self.path.open("a") as file:
                print(json.dumps(entry), file=file)
