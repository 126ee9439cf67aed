"""The weights that all ranks had in common after the last round, and a round's arithmetic."""

from collections.abc import Mapping
from typing import Any

import torch

from gradhook._errors import CheckpointError
from gradhook._optimizer import OuterSGD
from gradhook._peers import copy_to_cpu
from gradhook._replica import Tensors, is_buffer


class SharedWeights:
    """Its tensors are all on `device`, wherever the model's own weights are."""

    def __init__(self, own: Tensors, outer: OuterSGD, device: torch.device) -> None:
        self._outer, self._device = outer, device
        self._shared = {name: self._copy(weight) for name, weight in own.items()}
        buffers = {name: each for name, each in self._shared.items() if is_buffer(name)}
        self._buffers_with_nan = {name for name, each in buffers.items() if each.isnan().any()}
        for buffer in buffers.values():
            _zero_non_finite(buffer)
        self._velocity = self._zero_velocity()
        self._sent: Tensors = {}
        """The model's weights as the round under way found them, if training went on."""
        self.change: torch.Tensor | None = None
        """Flat, and there only during a round: first this rank's, and then the mean."""

    def begin_round(self, own: Tensors, training_goes_on: bool) -> torch.Tensor:
        flat, sent = self._new_change(), {}
        for name, change in self._split(flat).items():
            weight = own[name].to(self._device, copy=training_goes_on)
            torch.sub(self._shared[name], weight, out=change)
            if is_buffer(name):
                _zero_non_finite(change)
            if training_goes_on:
                sent[name] = weight
        self.change, self._sent = flat, sent
        return flat

    def end_round(self, own: Tensors) -> bool:
        """Applies the mean change. If that is not finite, it only resets `own`, and says False."""
        assert self.change is not None
        is_finite = _is_finite(self.change)
        for name, change in self._split(self.change).items():
            shared, weight, sent = self._shared[name], own[name], self._sent.pop(name, None)
            if not is_finite:
                weight.copy_(self._in_place_of(name, weight))
            elif is_buffer(name):
                # Momentum could make a variance negative.
                shared.sub_(change)
                weight.copy_(self._in_place_of(name, weight, sent))
            else:
                self._outer.step(shared, change, self._velocity.get(name))
                weight.copy_(shared if sent is None else self._copy(weight).sub_(sent).add_(shared))
        self.change = None
        return is_finite

    def differ(self, own: Tensors) -> bool:
        """Whether any of `own` is not what a finished round leaves."""
        for name, weight in own.items():
            left = self._in_place_of(name, weight).to(self._device, weight.dtype)
            if not weight.to(self._device).allclose(left, rtol=0, atol=0, equal_nan=True):
                return True
        return False

    def state_dict(self, own: Tensors) -> dict[str, Tensors]:
        return {
            key: {name: copy_to_cpu(tensor) for name, tensor in part.items()}
            for key, part in self._parts(own).items()
        }

    def check_state(self, state: Mapping[str, Any]) -> None:
        parameters = {name: each for name, each in self._shared.items() if not is_buffer(name)}
        expected = {
            "own": self._shared,
            "shared": self._shared,
            "velocity": parameters if state.get("velocity") else {},
            "sent": self._shared if state.get("change") else {},
            "change": self._shared if state.get("change") else {},
        }
        for key, part in expected.items():
            if not isinstance(saved := state.get(key), Mapping):
                raise CheckpointError(f"the state has no {key!r}; load the state as it was saved")
            for name in {**part, **saved}:
                if (found := _form(saved.get(name))) != (wanted := _form(part.get(name))):
                    raise CheckpointError(
                        f"the saved {key!r} has {found} for `{name}`, and the model has {wanted}; "
                        "load it into the same model, sharded in the same way"
                    )

    def load_state_dict(self, state: Mapping[str, Tensors], own: Tensors) -> None:
        """Takes what `check_state` has passed."""
        self._velocity = self._zero_velocity()
        self._sent = {name: torch.zeros_like(self._shared[name]) for name in state["sent"]}
        self.change = self._new_change() if state["change"] else None
        for key, part in self._parts(own).items():
            for name in part.keys() & state[key].keys():
                part[name].copy_(state[key][name])

    def _parts(self, own: Tensors) -> dict[str, Tensors]:
        return {
            "own": own,
            "shared": self._shared,
            "velocity": self._velocity,
            "sent": self._sent,
            "change": {} if self.change is None else self._split(self.change),
        }

    def _copy(self, weight: torch.Tensor) -> torch.Tensor:
        dtype = torch.float64 if weight.dtype == torch.float64 else torch.float32
        return weight.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _in_place_of(
        self, name: str, weight: torch.Tensor, sent: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A buffer keeps infinities, such as a mask's. NaN is damage, unless it began with some."""
        shared = self._shared[name]
        if not is_buffer(name):
            return shared
        own = self._copy(weight)
        result = shared if sent is None else _with_progress(shared, own, self._copy(sent))
        if name in self._buffers_with_nan:
            return result.where(own.isfinite(), own)
        return own.where(own.isinf(), result)

    def _zero_velocity(self) -> Tensors:
        names = [name for name in self._shared if self._outer.momentum and not is_buffer(name)]
        return {name: torch.zeros_like(self._shared[name]) for name in names}

    def _new_change(self) -> torch.Tensor:
        length = sum(weight.numel() for weight in self._shared.values())
        return next(iter(self._shared.values())).new_empty(length, dtype=torch.float32)

    def _split(self, flat: torch.Tensor) -> Tensors:
        parts, start = {}, 0
        for name, weight in self._shared.items():
            parts[name] = flat.narrow(0, start, weight.numel()).view(weight.shape)
            start += weight.numel()
        return parts


def _with_progress(mean: torch.Tensor, own: torch.Tensor, sent: torch.Tensor) -> torch.Tensor:
    """A buffer, once the `mean` of what the ranks `sent` has come late.

    A running average has partly forgotten what it sent, so the whole correction would make it
    swing from round to round. Half of it settles, and still leaves the ranks' mean as it is.
    """
    moved = own.add(mean.sub(sent).mul_(0.5))
    turns_negative = moved.lt(0).logical_and(own.minimum(mean).ge(0))
    is_usable = moved.isfinite().logical_and(own.ne(sent))
    return mean.where(turns_negative, moved.where(is_usable, mean))


def _is_finite(flat: torch.Tensor) -> bool:
    """`isfinite` alone would make masks of the whole size."""
    return len(flat) == 0 or bool(torch.stack(flat.aminmax()).isfinite().all())


def _zero_non_finite(tensor: torch.Tensor) -> None:
    tensor.nan_to_num_(0.0, 0.0, 0.0)


def _form(tensor: object) -> str:
    return f"the shape {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else "no tensor"
