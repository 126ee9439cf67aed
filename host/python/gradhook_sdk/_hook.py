"""The decorator that makes a function the file's hook."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, overload

from gradhook_sdk._arguments import text
from gradhook_sdk._options import options_of

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Claims(TypedDict, total=False):
    """What a hook tells the host about itself. docs/writing-hooks.md explains each."""

    applies_momentum: bool
    conserves: bool
    first_compressed_step: int
    learning_rate: float
    linear: bool
    may_gather: bool
    reads_timings: bool
    repeats: bool
    rescales: bool
    small_residual: bool


Reduce = Callable[..., None]
Configure = TypeVar("Configure", bound=Callable[..., "Claims | None"])
BeginStep = TypeVar("BeginStep", bound=Callable[..., None])

declared: list[Hook] = []


class Hook:
    """What `hook` makes of a function. Its decorators add functions that take any of its options."""

    def __init__(
        self,
        reduce: Reduce,
        version: str,
        provenance: Mapping[str, str],
        trial_options: Mapping[str, Any],
        claims: Claims,
    ) -> None:
        self.reduce, self.version, self.trial_options = reduce, version, trial_options
        self.provenance = {name: text(value, f"`{name}`") for name, value in provenance.items()}
        self.claims = checked(claims)
        self.options = options_of(reduce)
        self.callbacks: dict[str, tuple[Callable[..., Any], list[str]]] = {}

    def configure(self, function: Configure) -> Configure:
        """Runs once, to check options with `ensure` and to return claims that depend on them."""
        self._add("configure", function)
        return function

    def begin_step(self, function: BeginStep) -> BeginStep:
        """Runs before each step's first bucket, also when the step is replayed."""
        self._add("begin_step", function)
        return function

    def _add(self, role: str, function: Callable[..., Any]) -> None:
        names = list(inspect.signature(function).parameters)
        for name in names:
            if all(option.name != name for option in self.options):
                raise TypeError(f"`{name}` is not among the options of {self.reduce.__name__}")
        self.callbacks[role] = (function, names)


@overload
def hook(reduce: Reduce, /) -> Hook: ...
@overload
def hook(
    *,
    version: str = ...,
    author: str = ...,
    license: str = ...,
    source: str = ...,
    trial_options: Mapping[str, Any] | None = ...,
    **claims: Unpack[Claims],
) -> Callable[[Reduce], Hook]: ...
def hook(
    reduce: Reduce | None = None,
    /,
    *,
    version: str = "0.1.0",
    author: str = "",
    license: str = "",
    source: str = "",
    trial_options: Mapping[str, Any] | None = None,
    **claims: Unpack[Claims],
) -> Hook | Callable[[Reduce], Hook]:
    """Makes a function the file's hook. It takes a `Bucket`, and writes each gradient's output.

    The function's name is the hook's, and its keyword arguments are the options. Its docstring
    gives the summary, and under `Args:` the options' help.

    Args:
        version: Shown by `gradhook inspect`, and kept in checkpoints.
        author: Who made it. `gradhook inspect` shows this and the next two, and nothing checks them.
        license: Its terms, such as `"MIT"`.
        source: Where it is published.
        trial_options: Options that make the hook compress at once on a small model.
    """
    provenance = {"author": author, "license": license, "source": source}

    def declare(function: Reduce) -> Hook:
        declared.append(Hook(function, version, provenance, trial_options or {}, claims))
        return declared[-1]

    return declare if reduce is None else declare(reduce)


def checked(claims: Claims) -> Claims:
    """The host would ignore a mistyped claim, as one that is newer than itself."""
    kinds = {"first_compressed_step": (int,), "learning_rate": (float, int)}
    if not isinstance(claims, dict):
        raise TypeError(f"configure must return a dict of claims or None, not {claims!r}")
    for name, value in claims.items():
        if name not in Claims.__annotations__:
            known = ", ".join(Claims.__annotations__)
            raise TypeError(f"there is no claim `{name}`; choose from {known}")
        if type(value) not in (wanted := kinds.get(name, (bool,))):
            raise TypeError(f"the claim `{name}` must be of type {wanted[0].__name__}: {value!r}")
    return claims
