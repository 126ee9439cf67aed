"""Puts the members of a new group at one place in a round, with the same shared weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradhook._comm._peers import Peers
from gradhook._core import _catch_up
from gradhook._core._catch_up import Rejoined, Stateful
from gradhook._local_sgd._replica import Replica, Tensors
from gradhook._local_sgd._shared_weights import SharedWeights


class Place(NamedTuple):
    """Where a member stands in its round."""

    schedule: dict[str, Any]
    inner: tuple[float, bool]
    steps_before: int
    steps_since: int
    is_synchronized: bool


def common_place(peers: Peers, rejoined: Rejoined, own: Place) -> Place:
    """Members may have noticed a failure at different steps."""
    places = [Place(*each) for each in peers.gather(lambda: own)]
    current = [each for member, each in enumerate(places) if member not in rejoined.behind]
    return places[rejoined.source]._replace(
        steps_since=max(each.steps_since for each in current),
        is_synchronized=all(each.is_synchronized for each in current),
    )


def catch_up(
    peers: Peers,
    rejoined: Rejoined,
    replica: Replica,
    weights: SharedWeights,
    objects: Sequence[Stateful],
) -> bool:
    """Returns whether this rank was behind. It then starts from the shared weights."""

    def tensors() -> dict[str, Tensors]:
        exchanged, everything = replica.weights(), replica.all_tensors()
        fixed = {name: each for name, each in everything.items() if name not in exchanged}
        return weights.common() | {"fixed": fixed}

    def own() -> object:
        return tensors(), _catch_up.states_of(objects)

    fetched = _catch_up.fetch(peers, rejoined, own, like=replica.parameters().values())
    if fetched is None:
        return False
    values, states = fetched
    _catch_up.load(objects, states)
    replica.refresh()
    for key, part in tensors().items():
        for name, tensor in part.items():
            tensor.copy_(values[key][name])
    weights.reset(replica.weights())
    return True
