"""The ranks that take each training step together with this one, and have other replicas."""

from collections.abc import Sequence
from typing import Any

from gradhook._comm._peers import Peers


class Site:
    def __init__(self, groups: Sequence[Any] = ()) -> None:
        """`groups` are the site's dimensions, in one order on all of its ranks."""
        self._dimensions = [*map(Peers, groups)]
        self.is_first = all(each.rank == 0 for each in self._dimensions)

    def largest(self, numbers: Sequence[float]) -> Sequence[float]:
        """Called on all of its ranks."""
        for dimension in self._dimensions:
            numbers = [*map(max, zip(*dimension.start_gather(numbers)(), strict=True))]
        return numbers
