"""What the adapters log of a hook. It is this rank's own view, and takes no collective."""

import math
import re
from typing import Any

from gradhook._core._session import Session

_WORST_LAYERS = 3
# MLflow refuses a key of over 250 characters.
_LONGEST_NAME = 200


def of(session: Session, prefix: str = "gradhook") -> dict[str, float]:
    figures = _recent(session.stats(), "step")
    errors = {
        name: each["error"] for name, each in session.layers().items() if _is_finite(each["error"])
    }
    if errors:
        figures["worst_error"] = max(errors.values())
    for name in sorted(errors, key=errors.__getitem__, reverse=True)[:_WORST_LAYERS]:
        figures[f"error/{_as_key(name)}"] = errors[name]
    return _for_loggers(figures, prefix)


def of_rounds(stats: dict[str, Any], prefix: str = "gradhook") -> dict[str, float]:
    """Under local steps. Asking for the layers would wait for an exchange in the background."""
    return _for_loggers(_recent(stats, "round"), prefix)


def _recent(stats: dict[str, Any], unit: str) -> dict[str, float]:
    recent = stats["recent"]
    if not recent["steps"]:
        return {}
    wait = recent["wait_seconds"] / recent["steps"]
    return {"compression": recent["compression"], f"wait_seconds_per_{unit}": wait}


def _for_loggers(figures: dict[str, float], prefix: str) -> dict[str, float]:
    """Only finite numbers, since some loggers take a string for Markdown, and others refuse NaN."""
    return {f"{prefix}/{key}": value for key, value in figures.items() if _is_finite(value)}


def _is_finite(value: float | None) -> bool:
    return value is not None and math.isfinite(value)


def _as_key(name: str) -> str:
    """Loggers give a meaning to other characters, or refuse them. Their codes keep names apart."""
    return re.sub(r"[^\w.-]", lambda found: f"_{ord(found[0]):x}_", name)[-_LONGEST_NAME:]
