"""What `hook.compare` tries when it is given no hooks, and the call that it then recommends."""

import math
import statistics
from typing import Any

from gradhook._local_sgd._pace_choice import Link, PaceChoice

# Rungs of `auto`, which says in its metrics how many more steps each needs.
HOOKS = [
    ("auto", {"schedule": rung})
    for rung in ("bf16", "int4", "low-rank-3", "low-rank-6", "low-rank-12")
]
ROUNDS_SEND_LIKE = "auto:schedule=int4"
LOCAL_STEPS = "local steps"

_REGISTER = "gradhook.register(model, optimizer=optimizer)"
_LOCAL_SGD = 'gradhook.LocalSGD(model, optimizer, every="auto")'
# Local steps change the training loop, and their row is only an estimate.
_WORTH_LOCAL_STEPS = 1.1
# Of a small model. More would only allow lengths of a round in between.
_SLICES = 12

Measurement = dict[str, Any]


def estimate_local_steps(ranks: list[Measurement]) -> list[Measurement]:
    """From each rank's measurement of an exchange in every step, since no optimizer may step here."""
    # The others also wait for the slowest rank, as they would under local steps.
    exchange = min(_per_step(rank, "wait_seconds") for rank in ranks)
    step = max(statistics.median(rank["seconds"]) for rank in ranks)
    # The mean wait can exceed the median step.
    compute = max(step - exchange, step / 1000)
    link = Link(latency=0, transfer=exchange / compute)
    every = PaceChoice(_SLICES, streams=True).best_pace(link).every
    note = (
        f"it is estimated from {ROUNDS_SEND_LIKE}, for rounds of {every} steps whose exchanges "
        "run beside the steps"
    )

    def in_rounds(rank: Measurement) -> Measurement:
        stages = {
            stage: (total - rank["before"]["seconds"][stage]) / len(rank["seconds"]) / every
            for stage, total in rank["after"]["seconds"].items()
        }
        counts = {key: _per_step(rank, key) / every for key in ("sent_bytes", "link_bytes")}
        counts |= {key: _per_step(rank, key) for key in ("dense_bytes", "messages")}
        return {
            "seconds": [compute + stages["compute"]],
            "after": counts | {"seconds": stages},
            "why_no_error": "it averages weights, and not gradients",
            "warnings": [note],
            "step_factor": rank["step_factor_of_local_steps"],
        }

    return [*map(in_rounds, ranks)]


def recommend(rows: list[dict[str, Any]]) -> tuple[dict[str, Any], str, str] | None:
    """The row that should reach a loss soonest, its call, and the reason. The first row is `dense`."""
    if rows[0]["failure"]:
        return None

    def time_to_loss(row: dict[str, Any]) -> float:
        return math.inf if row["failure"] else float(row["step_seconds"] * row["step_factor"])

    best = min((row for row in rows if row["hook"] != LOCAL_STEPS), key=time_to_loss)
    local = next((row for row in rows if row["hook"] == LOCAL_STEPS), None)
    is_local = local is not None and _WORTH_LOCAL_STEPS * time_to_loss(local) < time_to_loss(best)
    chosen = local if local and is_local else best
    gain = time_to_loss(rows[0]) / time_to_loss(chosen)
    finding = (
        "nothing should reach a loss sooner than dense"
        if chosen is rows[0]
        else f"{chosen['hook']} should reach a loss soonest, {gain:.2f} times as fast as dense"
    )
    advice = (
        "Use them in place of register and of DDP's averaging:"
        if is_local
        else "The default hook chooses so by itself, and follows the link:"
    )
    reason = f"Counting the extra steps that each needs under this optimizer, {finding}.\n{advice}"
    return chosen, _LOCAL_SGD if is_local else _REGISTER, reason


def _per_step(rank: Measurement, key: str) -> float:
    return float(rank["after"][key] - rank["before"][key]) / len(rank["seconds"])
