"""Decides whether an exchange counts, and what happens after one that doesn't."""

from collections.abc import Callable

from gradhook._comm._site import Site
from gradhook._errors import T, TransportError


class Members:
    """Those that the trainer gives, which gets the error when one has gone, and calls `rejoin`."""

    may_come_unseen = False
    """Whether they can change at a place in the trainer's loop that it doesn't know of."""

    def __init__(self, site: Site) -> None:
        """The ranks of `site` fail together, or one would wait for another in the next step."""
        self._site = site

    def propose(self) -> None:
        """An exchange is about to begin, or has begun."""

    def check(self) -> None:
        """Fails if the members are known to have changed since."""

    def conclude(self, collect: Callable[[], T], give_up: Callable[[TransportError], None]) -> T:
        """Returns what `collect` gets from the others, if it may be applied."""
        try:
            self.check()
            collected = collect()
        except TransportError as error:
            give_up(error)
            self._vote(has_succeeded=False)
            raise
        if not self._vote(has_succeeded=True):
            refusal = TransportError(
                "another rank of this site has lost touch with a peer; see its output"
            )
            give_up(refusal)
            raise refusal
        return collected

    def recover(self, error: TransportError) -> None:
        """Returns once there are members to go on with."""
        raise error

    def _vote(self, has_succeeded: bool) -> bool:
        (has_failed,) = self._site.largest([not has_succeeded])
        return not has_failed
