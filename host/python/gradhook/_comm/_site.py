"""The ranks that take each training step together with this one, and have other replicas."""

from collections.abc import Callable, Sequence
from typing import Any

from gradhook._comm._peers import Peers
from gradhook._errors import CheckpointError, T, TransportError


class Site:
    def __init__(self, groups: Sequence[Any] = ()) -> None:
        """`groups` are the site's dimensions, in one order on all of its ranks. They may repeat."""
        self._dimensions = [*map(Peers, dict.fromkeys(groups))]
        self.is_first = all(each.rank == 0 for each in self._dimensions)

    def join_together(self, rejoin: Callable[[], T], steps: Callable[[], int]) -> T:
        """Each rank rejoins among its own peers. All fail if one does, and all must end at one step."""
        try:
            rejoined = rejoin()
        except Exception:
            self.largest([1, 0, 0])
            raise
        has_failed, last, first = self.largest([0, steps(), -steps()])
        if has_failed:
            raise TransportError("another rank of this site could not rejoin; see its output")
        if last != -first:
            raise CheckpointError(
                f"this site's shards are from steps {-first:.0f} and {last:.0f}, and no replica has "
                "the rest of either; start the job again from one whole checkpoint"
            )
        return rejoined

    def largest(self, numbers: Sequence[float]) -> Sequence[float]:
        """Called on all of its ranks."""
        for dimension in self._dimensions:
            numbers = [*map(max, zip(*dimension.start_gather(numbers)(), strict=True))]
        return numbers
