"""What `register` returns, whichever way the model is parallel."""

from collections.abc import Callable, Sequence
from typing import Any

from gradhook._checkpoint import _directories
from gradhook._common._arguments import Path
from gradhook._compare import _trials
from gradhook._core._front_end import FrontEnd
from gradhook._core._model_session import ModelSession


class Hook(FrontEnd[ModelSession]):
    """What `register` returns. The hook goes on working if this is dropped."""

    def save(self, directory: Path) -> None:
        _directories.save(self._session, directory)

    def load(self, directory: Path) -> None:
        _directories.load(self._session, directory)

    def compare(
        self,
        run_backward: Callable[[], object],
        hooks: Sequence[_trials.Candidate] | None = None,
        *,
        steps: int = 5,
        report: Path | None = None,
    ) -> list[dict[str, Any]]:
        """Called on all ranks between steps. Tries hooks on this model, and leaves the job as it was.

        Without `hooks`, it tries the rungs of `auto`, estimates local steps, and recommends a call.
        Error does not predict loss, so train with any other hook before you choose it.

        Args:
            run_backward: Runs a forward and a backward pass, and no optimizer step.
            hooks: Each is a built-in's name, a hook's or a config's file, or `(hook, options)`.
            steps: For each hook, this many calls measure its error, and as many more its time.
            report: An `.html` file for rank 0 to write.

        Returns:
            A row for `"dense"` and for each hook, the same on all ranks. Rank 0 also prints them.
        """
        return _trials.compare(self._session, run_backward, hooks, steps, report)
