"""The public methods that `Hook` and `Reducer` have in common."""

from collections.abc import Mapping, Sequence
from typing import Any, Generic, SupportsFloat, TypeVar

from gradhook import _native
from gradhook._common import _arguments
from gradhook._common._arguments import Options, Path, Rules
from gradhook._core import _dcp_layout
from gradhook._core._session import Session
from gradhook._errors import attempt
from gradhook._torch_compat import is_dcp_calling

S = TypeVar("S", bound=Session, covariant=True)


class FrontEnd(Generic[S]):
    def __init__(self, session: S) -> None:
        self._session = session

    def stats(self) -> dict[str, Any]:
        """This rank's steps, byte counts, `seconds` by stage, and the hook's `metrics`.

        `compression` is on the links, and `wait_seconds` is how long the trainer has stood still for
        its results. `recent` has the same figures for the last 100 steps. `kernels` is `"generated"`
        or `"interpreted"` on a GPU, and otherwise `"cpu"`.
        """
        return self._session.stats()

    def layers(self) -> dict[str, dict[str, Any]]:
        """By name, each parameter's `hook`, `error`, `residual` and bytes in the `step` last measured.

        Where there is no `error`, `note` says why. No other rank takes part.
        """
        return self._session.layers()

    def set_epoch(self, epoch: int) -> None:
        """For schedules such as DGC's warm-up. All ranks must call it at the same step."""
        self._session.engine.set_epoch(_arguments.count("the epoch", epoch))

    def set_value(self, name: str, value: SupportsFloat) -> None:
        """Sets a named number that the hook can read. Setting `"lr"` replaces the optimizer's."""
        self._session.set_value(name, value)

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, with tensors under `"<parameter name>/<slot>"`.

        `torch.distributed.checkpoint` gets the form of `DistributedState`, which it can load.
        """
        if is_dcp_calling():
            return _dcp_layout.pack(self._session.rank_info, self._session.state_dict)
        return self._session.state_dict()

    def load_state_dict(self, state: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Called on all ranks, each with a saved rank's state, usually its own, or with a list.

        They may be from another world size. A state that no rank gives costs that rank's residual,
        with a warning. If this fails, the live state is untouched.
        """
        self._session.load_state_dict(state)

    def save(self, directory: Path) -> None:
        """Called on all ranks. The directory's last checkpoint stays until this one is whole.

        A directory with the checkpoint of another model, group or live hook is refused.
        """
        self._session.save(directory)

    def load(self, directory: Path) -> None:
        """Called on all ranks. The checkpoint may be from another world size, device or hook."""
        self._session.load(directory)

    def discard_step(self) -> None:
        """Called on all ranks when the trainer has thrown the last result away, as after a spike.

        A spike that it left in the state is taken out. A step that is not finite needs no call.
        """
        if not self._session.watch.take_back():
            self._session.engine.discard_step()

    def note_clipping(self, factor: SupportsFloat) -> None:
        """Says what the trainer multiplied the last result by, from 0 to 1, after every step.

        It is for a loop whose clipped gradients no `torch.optim` optimizer gets in `.grad`.
        """
        self._session.engine.note_clipping(_arguments.share("the factor of clipping", factor))

    def swap(
        self,
        hook: Path,
        options: Options | None = None,
        *,
        on_failure: str | None = None,
        spread_over: int | None = None,
        rules: Rules | None = None,
    ) -> None:
        """Called on all ranks between steps. If the new hook fails on any, the old one stays.

        The old hook's residual is added to the next results, in shares too small for gradient
        clipping to cut, or in `spread_over` equal ones.
        The rules stay, unless `rules` or a config file gives others.
        """
        session, on_failure = self._session, on_failure or self._session.keywords.on_failure
        given = session.keywords._replace(hook=hook, options=options, on_failure=on_failure)
        given = given if rules is None else given._replace(rules=rules)

        def prepare() -> tuple[_native.Policy, int | None]:
            policy = _arguments.policy(given._replace(rules=rules), session.policy)
            if given.rules and not policy.has_rules:
                policy = _arguments.policy(given, session.policy)
            steps = None if spread_over is None else _arguments.count("spread_over", spread_over)
            return policy, steps

        session.policy, _ = session.change_hook(session.engine.swap, attempt(prepare))
        session.keywords = given

    def set_options(self, options: Options) -> None:
        """Like a swap to the same hook, in which the other options stay as they are."""
        session, request = self._session, attempt(lambda: _arguments.pairs(options))
        pairs = session.change_hook(session.engine.set_options, request)
        session.policy = session.policy.with_options(pairs)

    def record(self, path: Path, steps: int = 3) -> None:
        """Called on all ranks. Rank 0 writes the next steps as a trace for `gradhook run --replay`."""
        self._session.agree(
            "a recording",
            lambda: (_arguments.path("the trace", path), _arguments.count("steps", steps)),
        )
        self._session.engine.record(path, int(steps))


def session_of(front_end: FrontEnd[S]) -> S:
    """For the package's own use, since an attribute would be public."""
    return front_end._session  # noqa: SLF001
