"""`hook.compare`: each candidate in turn takes the job's place on the model, as a hook of its own."""

import contextlib
import json
import logging
import math
import time
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradhook import _native
from gradhook._comm._peers import Peers
from gradhook._common import _arguments
from gradhook._common._arguments import Options, Path
from gradhook._compare import _preserve, _recommendation
from gradhook._compare._probe import Probe
from gradhook._core._model_session import ModelSession
from gradhook._errors import HookError, MismatchError, OutOfMemoryError, UsageError, log
from gradhook._torch_compat import version_of
from gradhook._trainer import _optimizer_kind

Candidate = Path | tuple[Path, Options | None]

# DDP rebuilds its buckets, and the host keeps its plans, within this many steps.
_FEWEST_STEPS = 3
_BETWEEN_NODES = (
    "it ran between nodes, as in a job that starts with it; its bytes are of one rank's share"
)
_ONLY_BACKWARD = "have it run only a forward and a backward pass"


def compare(
    session: ModelSession,
    run_backward: Callable[[], object],
    hooks: Sequence[Candidate] | None,
    steps: int,
    report: Path | None,
) -> list[dict[str, Any]]:
    is_first = session.rank_info.rank == 0
    candidates: list[_native.Candidate] = []
    page: _native.Report | None = None

    def prepare() -> str:
        nonlocal page, steps
        if not callable(run_backward):
            raise UsageError(
                "run_backward must be a function that runs a forward and a backward pass, and is "
                f"{type(run_backward).__name__}"
            )
        if (steps := _arguments.count("steps", steps)) < _FEWEST_STEPS:
            raise UsageError(
                f"steps must be at least {_FEWEST_STEPS}, since a hook takes that many to warm up"
            )
        session.check_between_steps()
        given = _recommendation.HOOKS if hooks is None else hooks
        candidates.extend(_load_candidates(session, given))
        if report is not None and is_first:
            page = _native.Report(_arguments.path("the report", report))
            stack.callback(page.close)
        return f"{', '.join(candidate.label for candidate in candidates)} for {steps} steps"

    # Over links of its own, so that the job's statistics and order of collectives stay as they are.
    with contextlib.ExitStack() as stack:
        everyone = stack.enter_context(Peers(session.group))
        _check_same(everyone.gather(prepare))
        replicas = everyone
        if session.replicas is not session.group:
            replicas = stack.enter_context(Peers(session.replicas))
        stack.callback(register_optimizer_step_pre_hook(_refuse_step).remove)
        trials = _Trials(session, run_backward, steps, everyone, replicas)
        measured = [(candidate, trials.run(candidate)) for candidate in candidates]
        names = [parameter.name for parameter in session.model.parameters]
        comparison, rows = _conclude(measured, names, steps, recommends=hooks is None)
        if is_first:
            print(comparison.render(), flush=True)
        everyone.gather(lambda: page.write(comparison) if page else None)
    return rows


def _conclude(
    measured: list[tuple[_native.Candidate, list[Any]]],
    parameters: list[str],
    steps: int,
    recommends: bool,
) -> tuple[_native.Comparison, list[dict[str, Any]]]:
    """Only for its own candidates does gradhook know what they cost in loss."""
    measured = measured + [
        (each.labelled(_recommendation.LOCAL_STEPS), _recommendation.estimate_local_steps(ranks))
        for each, ranks in measured
        if recommends
        and each.label == _recommendation.ROUNDS_SEND_LIKE
        and not any("failure" in rank for rank in ranks)
    ]
    as_json = [(candidate, json.dumps(ranks)) for candidate, ranks in measured]
    comparison = _native.Comparison(as_json, parameters, steps, None)
    rows: list[dict[str, Any]] = json.loads(comparison.rows())
    for row, (candidate, ranks) in zip(rows, measured, strict=True):
        is_exact = candidate.label == _native.Candidate.BASELINE
        row.update(step_factor=1.0 if is_exact else ranks[0].get("step_factor"), call=None)
    if recommends and (recommended := _recommendation.recommend(rows)):
        row, call, reason = recommended
        row["call"] = call
        comparison = _native.Comparison(as_json, parameters, steps, f"{reason}\n    {call}")
    return comparison, rows


def _load_candidates(session: ModelSession, hooks: Sequence[Candidate]) -> list[_native.Candidate]:
    """The baseline, and then each of the others once."""
    if not isinstance(hooks, Sequence) or isinstance(hooks, str | bytes):
        raise UsageError(f'hooks must be a list such as ["int8", "powersgd"], and is {hooks!r}')
    between = "nodes" if session.is_between_nodes or session.model.mesh else "ranks"
    is_chosen = session.chosen_between is not None or session.model.mesh is not None
    candidates: dict[str, _native.Candidate] = {}
    for given in [_native.Candidate.BASELINE, *hooks]:
        hook, options = (
            given if isinstance(given, tuple | list) and len(given) == 2 else (given, {})
        )
        hook = _arguments.path("a hook that is not a (hook, options) pair", hook)
        candidate = _native.Candidate(
            hook, _arguments.pairs(options), session.policy, between, is_chosen
        )
        candidates.setdefault(candidate.label, candidate)
    return list(candidates.values())


def _check_same(requests: list[str]) -> None:
    for rank, request in enumerate(requests):
        if request != requests[0]:
            raise MismatchError(
                f"rank 0 compares {requests[0]}, and rank {rank} compares {request}; "
                "give all ranks the same arguments"
            )


def _refuse_step(*_: object) -> NoReturn:
    raise UsageError(
        f"run_backward steps an optimizer, which would change the job; {_ONLY_BACKWARD}"
    )


class _Trials:
    def __init__(
        self,
        session: ModelSession,
        run_backward: Callable[[], object],
        steps: int,
        everyone: Peers,
        replicas: Peers,
    ) -> None:
        self._session, self._run_backward, self._steps = session, run_backward, steps
        self._everyone, self._replicas = everyone, replicas

    def run(self, candidate: _native.Candidate) -> list[Any]:
        """Each rank's measurement."""
        with _warnings() as warnings, contextlib.ExitStack() as stack:
            try:
                trial = stack.enter_context(_lend_model(self._session, candidate.policy))
                if trial.is_between_nodes and self._session.chosen_between is None:
                    warnings[_BETWEEN_NODES] = None
                own = {"squares": self._measure_error(trial)} | self._time(trial)
                own["claims"] = trial.claims()
                own |= _step_factors(trial)
            except (HookError, OutOfMemoryError) as failure:
                own = {"failure": str(failure)}
            # Before the trial's links close, since a peer may still be using them.
            return self._everyone.gather(lambda: own | {"warnings": list(warnings)})

    def _measure_error(self, trial: ModelSession) -> object:
        """These steps also warm the trial up."""
        trial.probe = probe = Probe(trial.model.parameters)
        for _ in range(self._steps):
            self._step(trial)
            probe.measure(self._replicas)
        trial.probe = None
        return probe.squares()

    def _time(self, trial: ModelSession) -> dict[str, Any]:
        before = _totals(trial)
        # Ranks start together, or the first step would include the wait for the last of them.
        self._everyone.gather(lambda: None)
        seconds = [self._step(trial) for _ in range(self._steps)]
        return {"seconds": seconds, "before": before, "after": _totals(trial)}

    def _step(self, trial: ModelSession) -> float:
        """Returns how long it took."""
        weights, steps = trial.weights(), trial.stats()["steps"]
        versions = [*map(version_of, weights)]
        for weight in weights:
            weight.grad = None
        _wait_for_gpu(trial)
        started = time.perf_counter()
        self._run_backward()
        _wait_for_gpu(trial)
        seconds = time.perf_counter() - started
        if versions != [*map(version_of, weights)]:
            raise UsageError(
                f"run_backward has changed the model's weights, which can't be undone; {_ONLY_BACKWARD}"
            )
        if trial.stats()["steps"] == steps:
            raise UsageError(
                "run_backward gave the hook no gradients; have it call the model that was "
                "registered, and then backward, with gradient sync on"
            )
        return seconds


@contextlib.contextmanager
def _lend_model(session: ModelSession, policy: _native.Policy) -> Iterator[ModelSession]:
    """Gives a new session, whose steps leave no trace in the job's or in the model."""
    # It needs the optimizer's rates, but must neither watch the optimizer nor be refused by it.
    rates = session.momentum.learning_rates() or [None]
    optimizer: Any = types.SimpleNamespace(
        param_groups=[{"params": [], "lr": rate} for rate in rates]
    )
    with (
        _preserve.generators(session.model.device),
        _preserve.gradients(session.weights()),
        _preserve.modules(session.root_module()),
        session.replaced_by(session.keywords._replace(hook=policy, optimizer=optimizer)) as trial,
        contextlib.closing(trial.workers),
    ):
        kind = _optimizer_kind.code_of(session.momentum.optimizers())
        for name, value in ({_optimizer_kind.VALUE_NAME: kind} | session.values).items():
            trial.set_value(name, value)
        yield trial


def _totals(trial: ModelSession) -> dict[str, Any]:
    """Without the numbers that JSON may be unable to hold."""
    return {key: value for key, value in trial.stats().items() if key not in ("metrics", "recent")}


def _step_factors(trial: ModelSession) -> dict[str, float]:
    metrics, names = trial.stats()["metrics"], ("step_factor", "step_factor_of_local_steps")
    return {name: metrics[name] for name in names if math.isfinite(metrics.get(name, math.nan))}


def _wait_for_gpu(trial: ModelSession) -> None:
    if trial.gpu is not None:
        trial.in_stream_order(trial.gpu.wait)


@contextlib.contextmanager
def _warnings() -> Iterator[dict[str, None]]:
    """Collects each once, and keeps them out of the log, where they would pass for the job's."""
    collected: dict[str, None] = {}

    def divert(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            collected[record.getMessage()] = None
        return record.levelno < logging.WARNING

    log.addFilter(divert)
    try:
        yield collected
    finally:
        log.removeFilter(divert)
