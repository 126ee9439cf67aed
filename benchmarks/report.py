"""Summaries of samples, and Markdown tables."""

import logging
import statistics
from collections.abc import Iterable, Sequence

# Advice about the optimizer's momentum would land in the middle of tables.
logging.getLogger("gradhook").setLevel(logging.ERROR)


def spread(samples: Iterable[float], digits: int) -> str:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive")
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def milliseconds(seconds: Sequence[float]) -> str:
    return spread((1e3 * each for each in seconds), 1)


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """Round by round, so that a slow spell of the machine cancels out."""
    return [a / b for a, b in zip(above, below, strict=True)]


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    return f"{statistics.median(ratios(above, below)):.2f}"


def table(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)
