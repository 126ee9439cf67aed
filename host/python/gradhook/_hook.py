"""What `register` returns, whichever way the model is parallel."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, SupportsFloat

import torch

from gradhook import _native
from gradhook._checkpoint import _rank_files
from gradhook._common._arguments import Path
from gradhook._common._specs import BucketSpec
from gradhook._compare import _preserve, _trials
from gradhook._compare._probe import Probe
from gradhook._core._session import Job, Keywords, Model
from gradhook._errors import UsageError
from gradhook._model_watch import ModelWatch
from gradhook._torch_compat import is_in_backward
from gradhook._trainer import _late_start, _scalers
from gradhook._trainer._watch import Watch

# With two, one group of buckets' waiting overlaps the next one's work.
_LANES = 2


class Hook(Job):
    """What `register` returns. The model keeps it alive."""

    def __init__(
        self,
        describe: Callable[[], Model],
        hook: Path | _native.Policy,
        keywords: Keywords,
        group: Any,
        peers: Any = None,
    ) -> None:
        super().__init__(describe, hook, keywords, group, _LANES, peers)
        self._group = group
        self._indices = self._model.indices or {}
        self._values: dict[str, float] = {}
        self._probe: Probe | None = None
        """Set on one of `compare`'s trials, while that measures its error."""
        self._warn_of_lost_overlap("backward waits for the hook")

    def set_value(self, name: str, value: SupportsFloat) -> None:
        super().set_value(name, value)
        self._values[name] = float(value)

    def load(self, directory: Path) -> None:
        if not _rank_files.load_if_there(self, directory):
            super().load(directory)

    def compare(
        self,
        run_backward: Callable[[], object],
        hooks: Sequence[_trials.Candidate],
        *,
        steps: int = 5,
        report: Path | None = None,
    ) -> list[dict[str, Any]]:
        """Called on all ranks between steps. Tries hooks on this model, and leaves the job as it was.

        Error does not predict loss, so train with a hook before you choose it.

        Args:
            run_backward: Runs a forward and a backward pass, and no optimizer step.
            hooks: Each is a built-in's name, a `.wasm` or `.toml` file, or `(hook, options)`.
            steps: For each hook, this many calls measure its error, and as many more its time.
            report: An `.html` file for rank 0 to write.

        Returns:
            A row for `"dense"` and for each hook, the same on all ranks. Rank 0 also prints them.
        """
        return _trials.compare(self, run_backward, hooks, steps, report)

    def _watch_model(self) -> None:
        """From now on, the state follows what the trainer does with each result."""
        self._watch = ModelWatch(self._weights(), self._momentum, self._indices)

    def _note_results(self, may_feed_back: bool = False) -> None:
        """Call it once the results are in the parameters' gradients."""
        if isinstance(self._watch, ModelWatch):
            has_momentum = may_feed_back and self._applies_momentum
            self._watch.note_results(self._scaler, self._engine.has_state(), has_momentum)

    def _find_scaler(self) -> torch.amp.GradScaler | None:
        # A rank that has run out of data has no backward pass, and must do as the others.
        return (
            _scalers.of_this_backward()
            if is_in_backward()
            else super()._find_scaler() or self._scaler
        )

    def _leave_model(self) -> None:
        """Makes way for another hook, on a model that outlasts this one."""

    def _root(self) -> torch.nn.Module:
        """The model that was registered."""
        raise NotImplementedError

    def _weights(self) -> list[torch.Tensor]:
        """The tensors that get the averaged gradients."""
        return list(self._root().parameters())

    def _check_between_steps(self) -> None:
        if is_in_backward():
            raise UsageError("compare was called during a backward pass; call it between steps")

    def _replaced_by(
        self, policy: _native.Policy, keywords: Keywords
    ) -> contextlib.AbstractContextManager["Hook"]:
        """Gives the model's buckets to a new hook for a while."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _lend_model(self, policy: _native.Policy) -> Iterator["Hook"]:
        """Gives a new hook, whose steps leave no trace in this one or in the model."""
        # It needs the optimizer's rates, but must neither watch the optimizer nor be refused by it.
        rates = self._momentum.learning_rates() or [None]
        optimizer: Any = types.SimpleNamespace(
            param_groups=[{"params": [], "lr": rate} for rate in rates]
        )
        weights = self._weights()
        with (
            _preserve.generators(self._model.device),
            _preserve.gradients(weights),
            _preserve.modules(self._root()),
            self._replaced_by(policy, self._keywords._replace(optimizer=optimizer)) as trial,
            contextlib.closing(trial._workers),
        ):
            trial._watch.close()
            trial._watch = Watch()
            for name, value in self._values.items():
                trial.set_value(name, value)
            yield trial

    def _describe_bucket(
        self,
        gradients: torch.Tensor,
        parameters: list[int],
        used: list[bool] | None = None,
        is_shadow: bool = False,
    ) -> BucketSpec:
        spec = super()._describe_bucket(gradients, parameters, used, is_shadow)
        if self._probe is not None:
            self._probe.note_bucket(parameters, gradients)
        return spec

    def _hand_over(self, gradients: torch.Tensor, spec: BucketSpec | Exception) -> None:
        self._workers.lend(gradients)
        if self._gpu is None:
            self._engine.submit(spec, None)
            return
        with self._clock.running() if self._gpu.holds_up_caller() else contextlib.nullcontext():
            self._gpu.hand_over(gradients, functools.partial(self._engine.submit, spec))

    def _wait_for_step(self, ticket: int | None, lent: Sequence[torch.Tensor]) -> None:
        """Ends the step, unless it has a ticket already."""
        with self._clock.running(until_side_stream_ends=True):
            self._in_order(lambda: self._workers.wait(ticket or self._engine.end_step(), lent))
        _late_start.check(self)
        if self._probe is not None:
            if self._gpu is not None:
                self._gpu.hand_back()
            self._probe.note_results()
