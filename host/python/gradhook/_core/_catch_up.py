"""Gives the members that are behind the state of the one that has come furthest."""

import copy
import io
import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch.distributed.tensor import DTensor

from gradhook._comm._peers import Peers
from gradhook._common._tensors import copy_to_cpu, digest
from gradhook._errors import CheckpointError, UsageError

# A smaller tensor takes less time to send than to ask about.
_LEAST_COMPARED_BYTES = 4096
# The keys of a dict that stands for a tensor.
_HELD, _SHARD, _LOCAL = "<gradhook held>", "<gradhook shard>", "<gradhook local>"


class Stateful(Protocol):
    def state_dict(self) -> Mapping[str, Any]: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Rejoined(NamedTuple):
    """How a new group has formed. Ranks that were refused are not counted in it."""

    rank: int
    """This rank's number from now on."""
    members: list[int]
    """Each member's rank in the group that was given."""
    source: int
    """The member that has come furthest."""
    behind: list[int]
    """The members that lacked its weights: newcomers, and those that had missed a step."""


def describe(objects: object) -> str:
    """What all members must give alike."""
    if not isinstance(objects, Sequence) or not all(
        hasattr(each, "state_dict") and hasattr(each, "load_state_dict") for each in objects
    ):
        raise UsageError(
            "state must be a list of objects with state_dict and load_state_dict, such as "
            f"[optimizer, scheduler], and is {type(objects).__name__}"
        )
    return f"[{', '.join(type(each).__name__ for each in objects)}]"


def states_of(objects: Sequence[Stateful]) -> list[Mapping[str, Any]]:
    return [each.state_dict() for each in objects]


def load(objects: Sequence[Stateful], states: Sequence[object]) -> None:
    for each, state in zip(objects, states, strict=True):
        each.load_state_dict(state)


def fetch(
    peers: Peers, rejoined: Rejoined, own: Callable[[], object], like: Iterable[torch.Tensor] = ()
) -> Any:
    """Called on all members. Those that are behind get the source's `own()`, and the rest None.

    A tensor that they all have already is not sent, such as a frozen weight. A shard becomes part
    of a tensor like one of `own()`, or of `like`.
    """
    if not rejoined.behind:
        return None
    held: dict[str, torch.Tensor] = {}
    sharded = {_layout(each): each for each in like if isinstance(each, DTensor)}

    def note(tensor: torch.Tensor) -> None:
        if isinstance(tensor, DTensor):
            sharded[_layout(tensor)], tensor = tensor, tensor.to_local()
        if name := _name(tensor):
            held[name] = tensor

    def list_held() -> list[str]:
        if rejoined.rank in rejoined.behind:
            _map_tensors(own(), note)
        return list(held)

    lists = peers.gather(list_held)
    common = set.intersection(*(set(lists[member]) for member in rejoined.behind))
    is_source = rejoined.rank == rejoined.source
    packed = peers.agree(lambda: _pack(own(), common) if is_source else None)
    received = peers.send(packed, rejoined.source, rejoined.behind)
    return None if received is None else _unpack(received, held, sharded)


def _pack(state: object, held: set[str]) -> torch.Tensor:
    def encode(tensor: torch.Tensor) -> object:
        if isinstance(tensor, DTensor):
            return {_SHARD: _layout(tensor), _LOCAL: encode(tensor.to_local())}
        if held and (name := _name(tensor)) in held:
            return {_HELD: name}
        if tensor.layout != torch.strided:
            return tensor.cpu()
        # A view would bring all of its storage.
        is_plain = tensor.device.type == "cpu" and tensor.untyped_storage().size() == tensor.nbytes
        return tensor.detach() if is_plain else copy_to_cpu(tensor.detach())

    file = io.BytesIO()
    torch.save(_map_tensors(state, encode), file)
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def _unpack(
    packed: io.BytesIO, held: Mapping[str, torch.Tensor], sharded: Mapping[str, DTensor]
) -> Any:
    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if _HELD in value:
            # An optimizer keeps the tensors that it is given.
            return held[value[_HELD]].detach().clone()
        if (like := sharded.get(value[_SHARD])) is None:
            raise CheckpointError(
                f"the source has a tensor that is sharded as {value[_SHARD]}, and this rank has "
                "none; shard the model alike on every member, and list it in state="
            )
        local, mesh = decode(value[_LOCAL]).to(like.device), like.device_mesh
        return DTensor.from_local(
            local, mesh, like.placements, shape=like.shape, stride=like.stride()
        )

    try:
        return _map_tensors(torch.load(packed, weights_only=True), decode)
    except pickle.UnpicklingError as error:
        raise CheckpointError(
            "the source's state has more than tensors, numbers, strings and their containers, "
            f"and is not loaded; leave such an object out of state=. PyTorch says: {error}"
        ) from None


def _map_tensors(value: Any, change: Callable[[Any], object]) -> Any:
    if torch.is_tensor(value) or (isinstance(value, dict) and {_HELD, _SHARD} & value.keys()):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_map_tensors(each, change) for each in value)
    if isinstance(value, dict):
        # A module's state has its version in an attribute.
        value = copy.copy(value)
        for key in value:
            value[key] = _map_tensors(value[key], change)
    return value


def _name(tensor: torch.Tensor) -> str | None:
    if tensor.layout != torch.strided or tensor.nbytes < _LEAST_COMPARED_BYTES:
        return None
    return f"{tensor.dtype} {list(tensor.shape)} {digest(tensor.detach())}"


def _layout(tensor: DTensor) -> str:
    return f"{list(tensor.shape)} {tensor.placements} on {list(tensor.device_mesh.shape)}"
