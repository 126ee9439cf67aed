"""The findings of `gradhook quality`, as text and as JSON."""

import math
import re
from typing import Any

import torch

from gradhook._quality._nearest import NEAR
from gradhook._quality._optimizers import TITLES
from gradhook._quality._request import Request
from gradhook._quality._study import Findings, Row

COLUMNS = ["hook", "bytes a step", "times fewer", "held-out loss", "over dense"]


def title(request: Request) -> str:
    seeds = f"seed{'s' * (len(request.seeds) > 1)} {', '.join(map(str, request.seeds))}"
    steps = f"{request.steps:,} step{'s' * (request.steps > 1)}"
    return (
        f"The {request.size} transformer: {steps} of {TITLES[request.optimizer]} "
        f"on {request.ranks} ranks, {seeds}"
    )


def short_label(row: Row) -> str:
    """Without most of a pin's digits."""
    return re.sub(r"(#sha256=\w{8})\w{56}", r"\1...", row.method)


def notes(request: Request, findings: Findings) -> list[str]:
    own = []
    if findings.hook.optimizer != request.optimizer:
        own.append(
            "it applies momentum, so it trained with SGD and no clipping, and the others with "
            f"{TITLES[request.optimizer]}; part of the gap is the optimizer's, so tune --lr before "
            "you judge it"
        )
    elif request.lr:
        own.append(f"it trained at a rate of {request.lr:g}, and the others at the model's own")
    return [*request.notes, *own, *findings.warnings]


def as_text(request: Request, findings: Findings) -> str:
    lines = [COLUMNS, *map(_cells, findings.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    return "\n".join([title(request), "", *table, "", _nearness(findings), _noise(findings)])


def _cells(row: Row) -> list[str]:
    figures = f"{row.link_bytes:,.0f}", f"{row.saving:.1f}", f"{row.loss:.3f}", f"{row.excess:+.1%}"
    return [short_label(row), *figures]


def _nearness(findings: Findings) -> str:
    nearest, hook = findings.nearest, findings.hook
    if not hook.link_bytes:
        return "No built-in setting is near in bytes, since the hook sends none."
    amount = f"{nearest.link_bytes / hook.link_bytes:,.2f} times the hook's bytes"
    if findings.is_near:
        return f"The nearest built-in setting is {nearest.method}, which sends {amount}."
    return (
        f"No other recommended setting is near in bytes (within {NEAR} times). "
        f"The nearest, {nearest.method}, sends {amount}."
    )


def _noise(findings: Findings) -> str:
    gaps, losses = findings.hook.excess_by_seed, [each.loss for each in findings.dense.results]
    if len(gaps) == 1:
        return "One seed was used, so a small gap may be noise. --seeds 0,1,2 measures that."
    return (
        f"Between the {len(gaps)} seeds, the hook's loss over dense goes from {min(gaps):+.1%} to "
        f"{max(gaps):+.1%}, and dense's own loss from {min(losses):.3f} to {max(losses):.3f}."
    )


def as_json(request: Request, findings: Findings) -> dict[str, Any]:
    settings = ["size", "optimizer", "lr", "ranks", "steps", "seeds"]
    hook = {"sha256": request.inspection["sha256"], "options": request.inspection["settings"]}
    return {name: getattr(request, name) for name in settings} | {
        "pytorch": torch.__version__,
        "hook": _figures(findings.hook) | hook,
        "dense": _figures(findings.dense),
        "nearest": _figures(findings.nearest) | {"is_near": findings.is_near},
        "notes": notes(request, findings),
    }


def _figures(row: Row) -> dict[str, Any]:
    return {
        "label": row.method,
        "optimizer": row.optimizer,
        "link_bytes": row.link_bytes,
        "compression": row.saving if math.isfinite(row.saving) else None,
        "loss": row.loss,
        "loss_by_seed": [result.loss for result in row.results],
        "over_dense": row.excess,
        "over_dense_by_seed": row.excess_by_seed,
        "curve": [{"step": step, "loss": loss} for step, loss in row.curve.items()],
    }
