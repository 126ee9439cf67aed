"""The runs of `gradhook quality`: the hook's, `dense`'s, and those of the nearest built-in."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import torch.distributed as dist
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

from gradhook._errors import Error, HookError, log
from gradhook._quality import _nearest, _optimizers
from gradhook._quality._methods import Method
from gradhook._quality._progress import Progress
from gradhook._quality._ranks import Outcome, on_ranks, start_on_loopback
from gradhook._quality._request import Request
from gradhook._quality._runs import BASELINE, Result, Run, Summary
from gradhook._quality._training import Trainer, sum_over_ranks

CURVE_POINTS = 50
MOST_WARNINGS = 10
# Whatever a config or the environment says. A fallback would give `dense`'s loss as the hook's.
KEYWORDS = {"on_failure": "raise", "between": "ranks"}

Curve = dict[int, float]
"""By step, the ranks' mean training loss since the point before."""


@dataclass(frozen=True)
class Trained:
    """One run."""

    result: Result
    curve: Curve
    optimizer: str
    warnings: list[str]


@dataclass(frozen=True)
class Row(Summary):
    """One setting, over all seeds."""

    curve: Curve
    optimizer: str

    @staticmethod
    def of(label: str, runs: list[Trained], baselines: list[Trained]) -> "Row":
        curve = {step: fmean(run.curve[step] for run in runs) for step in runs[0].curve}
        results, dense = ([run.result for run in each] for each in (runs, baselines))
        return Row(label, results, dense, curve, runs[0].optimizer)

    @property
    def excess_by_seed(self) -> list[float]:
        pairs = zip(self.results, self.baselines, strict=True)
        return [own.loss / dense.loss - 1 for own, dense in pairs]


@dataclass(frozen=True)
class Findings:
    hook: Row
    dense: Row
    nearest: Row
    """It is `dense` for a hook that saves little."""
    warnings: list[str]

    @property
    def rows(self) -> list[Row]:
        return [self.dense, self.hook, *([] if self.nearest is self.dense else [self.nearest])]

    @property
    def distance(self) -> float:
        return _nearest.distance(self.hook.link_bytes, self.nearest.link_bytes)

    @property
    def is_near(self) -> bool:
        return self.distance <= _nearest.NEAR


def total_steps(request: Request) -> int:
    return 3 * len(request.seeds) * request.steps


def study(request: Request, progress: Progress) -> Findings:
    _optimizers.check_available(request.optimizer)
    # PyTorch would report each rank that it ends after another's failure.
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    setting = request.size, "cpu", request.steps, request.ranks, request.optimizer

    def train(label: str, method: Method) -> list[Trained]:
        runs = []
        for seed in request.seeds:
            progress.describe(f"{'the hook' if method is own else method.name}, seed {seed}")
            work = partial(_train, method, progress)
            runs.append(_on_ranks(work, Run(label, seed, *setting), progress))
        return runs

    own = Method(request.hook, request.options, rate=request.lr, keywords=KEYWORDS)
    # The hook goes first, so that its failure costs no other run.
    runs = train(request.label, own)
    baselines = train(BASELINE, Method.parse(BASELINE))
    hook, dense = Row.of(request.label, runs, baselines), Row.of(BASELINE, baselines, baselines)

    progress.describe("measuring the built-ins' bytes")
    measured = _on_ranks(_nearest.measure_bytes, Run(BASELINE, 0, *setting), progress)
    label, nearest = _nearest.choose(measured, hook.link_bytes, request.inspection), dense
    if label != BASELINE:
        nearest = Row.of(label, train(label, _nearest.method_of(label)), baselines)
    warnings = dict.fromkeys(warning for run in runs for warning in run.warnings)
    return Findings(hook, dense, nearest, list(warnings)[:MOST_WARNINGS])


def _on_ranks(work: Callable[[Run], Outcome], run: Run, progress: Progress) -> Outcome:
    try:
        return on_ranks(work, run, partial(start_on_loopback, meanwhile=progress.poll))
    except HookError as error:
        advice = "To find the fault, use `gradhook check`, or `gradhook run --debug` for its log."
        raise HookError(f"{error}\n{advice}") from None
    except (ProcessExitedException, ProcessRaisedException) as error:
        # Ctrl-C reaches the ranks too.
        progress.poll()
        cause = str(error).strip().splitlines()[-1]
        raise Error(
            f"a rank has died in the run of {run.method} ({cause}); "
            "if memory ran out, use fewer --ranks or a smaller --size"
        ) from None


class _Warnings(logging.Handler):
    """Keeps the first few. Each rank printing its own would tear up the progress bar."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if len(self.messages) < MOST_WARNINGS and record.getMessage() not in self.messages:
            self.messages.append(record.getMessage())


def _train(method: Method, progress: Progress, run: Run) -> Trained:
    log.addHandler(warnings := _Warnings())
    trainer = Trainer(run, method, asks_hook=True)
    trainer.connect()
    curve, losses = {}, []
    for step in range(1, run.steps + 1):
        losses.append(trainer.step().item())
        if dist.get_rank() == 0:
            progress.count_step()
        if len(losses) * CURVE_POINTS >= run.steps or step == run.steps:
            curve[step] = sum_over_ranks(sum(losses) / len(losses)) / run.ranks
            _check_finite(curve[step], step, run)
            losses.clear()
    result = trainer.finish()
    _check_finite(result.loss, run.steps, run)
    optimizer = "sgd" if trainer.hook_applies_momentum else run.optimizer
    return Trained(result, curve, optimizer, warnings.messages)


def _check_finite(loss: float, step: int, run: Run) -> None:
    if not math.isfinite(loss):
        raise Error(
            f"training with {run.method} diverged: the loss was {loss} by step {step}, on seed "
            f"{run.seed}; look for a fault with `gradhook check`, or try milder options or a "
            "lower --lr"
        )
