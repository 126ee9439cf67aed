"""Runs commands within a time budget, and writes their report as their output comes."""

import contextlib
import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

# How long a killed command gets to let go of its output.
KILL_SECONDS = 1.0
PROGRESS = ("planned: ", "finished: ")


@dataclass
class Step:
    name: str
    command: list[str]
    proof: str
    """A step that ends well without printing this has checked nothing."""
    share: float
    """Its part of the run's time, relative to the other steps' shares."""
    environment: dict[str, str] | None = None


@dataclass
class Outcome:
    name: str
    lines: list[str] = field(default_factory=list)
    verdict: str = "UNFINISHED"
    seconds: float = 0

    def matches(self, pattern: str) -> list[str]:
        return re.findall(pattern, "\n".join(self.lines), re.MULTILINE)

    def unfinished(self) -> list[str]:
        finished = self.matches("^finished: (.*)")
        return [name for name in self.matches("^planned: (.*)") if name not in finished]

    def heading(self) -> str:
        return f"## {self.name}: {self.verdict} ({self.seconds:.0f} s)"

    def paragraphs(self) -> list[list[str]]:
        notes = [f"- {line}" for line in self.matches("(?:test result: |skipped ).*")]
        notes += self.matches("^- .*")
        notes += [f"- did not finish: {name}" for name in self.unfinished()]
        tail = []
        if self.verdict != "passed":
            for total in self.matches(r"^running (\d+) tests?$")[:1]:
                passed = len(self.matches(r"(?:^|\.\.\. )ok$"))
                notes.append(f"- {passed} of {total} tests passed")
            tail = [f"    {line}" for line in self.lines if not line.startswith(PROGRESS)][-40:]
        end = ["The end of its output:"] if tail else []
        return [[self.heading()], self.matches(r"^\| .*"), notes, end, tail]


def run(step: Step, limit: float, outcome: Outcome, on_line: Callable[[str], None]) -> str:
    """Returns "passed", or what went wrong."""
    if limit <= 0:
        return "NOT RUN: no time was left"
    try:
        process = subprocess.Popen(
            step.command,
            env=step.environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )
    except FileNotFoundError:
        return f"NOT RUN: {step.command[0]} is not installed"

    def read() -> None:
        for line in process.stdout or []:
            outcome.lines.append(line.rstrip("\n"))
            on_line(outcome.lines[-1])

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    try:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(limit)
        status = process.poll()
    finally:
        # Its ranks too, which would keep the GPUs.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    reader.join(KILL_SECONDS)
    if status is None:
        has_failed = outcome.matches(r"^- FAILED|\.\.\. FAILED$|^FAILED$")
        return f"{'FAILED, and ' if has_failed else ''}CUT: stopped after {limit:.0f} s"
    if status != 0:
        return f"FAILED with status {status}"
    if outcome.unfinished():
        return "FAILED: it ended early"
    return "passed" if outcome.matches(step.proof) else f"FAILED: it never printed {step.proof}"


def run_all(steps: Sequence[Step], seconds: float, folder: Path, preface: list[list[str]]) -> int:
    """Returns how many did not pass. Each step gets its share, and what earlier ones have left."""
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = [Outcome(step.name) for step in steps]
    writing = threading.Lock()

    def write_report(*ending: str) -> None:
        own = [paragraph for outcome in outcomes for paragraph in outcome.paragraphs()]
        with writing:
            (folder / "report.md").write_text(text([*preface, *own, list(ending)]))

    with open(folder / "output.log", "w", buffering=1) as log:

        def show(line: str) -> None:
            print(line, file=log)
            if not line.startswith(PROGRESS):
                print(line, flush=True)
            if line.startswith(("| ", "- ", "## ", "$ ")):
                write_report()

        show(text(preface))
        deadline, total = time.monotonic(), sum(step.share for step in steps)
        for step, outcome in zip(steps, outcomes, strict=True):
            show(f"$ {' '.join(step.command)}")
            started, deadline = time.monotonic(), deadline + seconds * step.share / total
            outcome.verdict = run(step, deadline - started, outcome, show)
            outcome.seconds = time.monotonic() - started
            for name in outcome.unfinished():
                show(f"did not finish: {name}")
            show(f"{outcome.heading()}\n")

    failures = [outcome.name for outcome in outcomes if outcome.verdict != "passed"]
    ending = f"Steps that did not pass: {'; '.join(failures) or 'none'}."
    print(ending, flush=True)
    write_report(ending)
    return len(failures)


def text(paragraphs: Iterable[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"
