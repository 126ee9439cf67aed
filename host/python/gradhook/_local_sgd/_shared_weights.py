"""The weights that all ranks had in common after the last round, and a round's arithmetic."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from gradhook._common._tensors import copy_to_cpu
from gradhook._errors import CheckpointError
from gradhook._local_sgd._replica import Tensors, current_name, is_buffer
from gradhook._local_sgd._settle import is_placeholder
from gradhook._optimizer import LateShares, OuterSGD

# A buffer that has changed by less holds no new placeholder, not even float16's largest number.
_ORDINARY_CHANGE = 2.0**14


class SharedWeights:
    """Its tensors are all on `device`, wherever the model's own weights are.

    They have at least float32's precision, so progress adds up that a 16-bit weight can't show.
    """

    def __init__(
        self, own: Tensors, outer: OuterSGD, late: LateShares, device: torch.device
    ) -> None:
        self._outer, self._late, self._device = outer, late, device
        self._shared = {name: self._copy(weight) for name, weight in own.items()}
        self._velocity = self._zero_velocity()
        self._sent: Tensors = {}
        """With overlap: the weights as the last round found them, plus what rounds added since."""
        self.change: torch.Tensor | None = None
        """Flat, and there only during a round: first this rank's, and then the mean."""

    def begin_round(self, own: Tensors, edited: Collection[str], is_late: bool) -> torch.Tensor:
        """This rank's progress. If the result `is_late`, training goes on before it comes."""
        flat = self._new_change()
        for name, change in self._split(flat).items():
            weight = own[name].to(self._device)
            if name in edited:
                change.zero_()
            else:
                torch.sub(self._start(name, weight), weight, out=change)
            if is_buffer(name):
                change.nan_to_num_(0.0, 0.0, 0.0)
            if is_late:
                self._sent[name] = self._copy(weight)
            else:
                self._sent.pop(name, None)
        self.change = flat
        return flat

    def changes(self) -> Tensors:
        """Each tensor's part of `change`."""
        assert self.change is not None
        return self._split(self.change)

    def is_change_finite(self) -> bool:
        """`isfinite` alone would make masks of the whole size."""
        assert self.change is not None
        ends = self.change.aminmax() if len(self.change) else None
        return ends is None or bool(torch.stack(ends).isfinite().all())

    def end_round(self, own: Tensors) -> None:
        """Applies the mean change to the shared weights, and to those that are in `own`."""
        assert self.change is not None
        for name, change in self._split(self.change).items():
            if is_buffer(name):
                self._end_buffer(name, change, own.get(name))
            else:
                self._end_parameter(name, change, own.get(name))
        self.change = None

    def cancel_round(self) -> None:
        """The next one then sends all that the model's weights differ by."""
        self.change, self._sent = None, {}

    def reset(self, own: Tensors) -> None:
        for name, weight in own.items():
            weight.copy_(self._shared[name])
            self._sent.pop(name, None)

    def adopt(self, name: str, values: torch.Tensor, is_load: bool) -> None:
        """`values` are in main memory."""
        if is_buffer(name):
            # NaN is damage, unless the buffer began with it.
            values = values.where(~values.isnan(), copy_to_cpu(self._shared[name]))
        self._shared[name].copy_(values)
        if is_load and name in self._velocity:
            self._velocity[name].zero_()

    def changed(self, own: Tensors) -> list[str]:
        """Those of `own` that are not as the last round left them."""

        def is_changed(name: str, weight: torch.Tensor) -> bool:
            start = self._start(name, weight)
            return not self._copy(weight).allclose(start, rtol=0, atol=0, equal_nan=True)

        return [name for name, weight in own.items() if is_changed(name, weight)]

    def with_changed_placeholders(self, own: Tensors) -> list[str]:
        """Buffers in which a placeholder has come or gone. A difference can't carry that."""
        pairs = {
            name: (self._start(name, weight), weight.to(self._device))
            for name, weight in own.items()
            if is_buffer(name) and weight.numel()
        }
        ends = [end for start, weight in pairs.values() for end in start.sub(weight).aminmax()]
        sizes = copy_to_cpu(torch.stack(ends)).abs().view(-1, 2).amax(1).tolist() if ends else []
        return [
            name
            for (name, pair), size in zip(pairs.items(), sizes, strict=True)
            if not size < _ORDINARY_CHANGE and _have_placeholders_changed(*pair)
        ]

    def state_dict(self, own: Tensors) -> dict[str, Tensors]:
        return {
            key: {name: copy_to_cpu(tensor) for name, tensor in part.items()}
            for key, part in self._parts(own).items()
        }

    def check_state(self, state: Mapping[str, Any]) -> dict[str, Tensors]:
        """Returns what `load_state_dict` takes."""
        parts = {}
        for key in ("own", "shared", "velocity", "sent", "change"):
            if not isinstance(saved := state.get(key), Mapping):
                raise CheckpointError(f"the state has no {key!r}; load the state as it was saved")
            parts[key] = {current_name(name): tensor for name, tensor in saved.items()}
        parameters = {name: each for name, each in self._shared.items() if not is_buffer(name)}
        expected = {
            "own": self._shared,
            "shared": self._shared,
            "velocity": parameters if parts["velocity"] else {},
            "sent": {name: each for name, each in self._shared.items() if name in parts["sent"]},
            "change": self._shared if parts["change"] else {},
        }
        for key, part in expected.items():
            for name in {**part, **parts[key]}:
                if (found := _form(parts[key].get(name))) != (wanted := _form(part.get(name))):
                    raise CheckpointError(
                        f"the saved {key!r} has {found} for `{name}`, and the model has {wanted}; "
                        "load it into the same model, sharded in the same way"
                    )
        return parts

    def load_state_dict(self, state: Mapping[str, Tensors], own: Tensors) -> None:
        self._velocity = self._zero_velocity()
        self._sent = {name: torch.zeros_like(self._shared[name]) for name in state["sent"]}
        self.change = self._new_change() if state["change"] else None
        for key, part in self._parts(own).items():
            for name in part.keys() & state[key].keys():
                part[name].copy_(state[key][name])

    def restore_placeholders(self, own: Tensors) -> list[str]:
        """Format 1 has zeros in their place. Ranks must settle the buffers that are returned."""
        buffers = {name: copy_to_cpu(weight) for name, weight in own.items() if is_buffer(name)}
        names = [name for name, values in buffers.items() if not values.isfinite().all()]
        for name in names:
            shared = copy_to_cpu(self._shared[name])
            self._shared[name].copy_(
                shared.where(buffers[name].isfinite() | shared.ne(0), buffers[name])
            )
        return names

    def _start(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """Where progress is counted from. Rounding to the model's dtype is no progress."""
        if name in self._sent:
            return self._sent[name]
        shared = self._shared[name]
        return shared.to(self._device, weight.dtype).to(self._device, shared.dtype)

    def _end_parameter(self, name: str, change: torch.Tensor, weight: torch.Tensor | None) -> None:
        shared, sent = self._shared[name], self._sent.get(name)
        update = self._outer.update(change, self._velocity.get(name))
        if self._late.outer < 1:
            update.sub_(change).mul_(self._late.outer).add_(change)
        if weight is not None and sent is not None:
            pull = shared.sub(change).sub_(sent).mul_(self._late.pull)
            before = self._copy(weight)
            weight.copy_(pull.add_(change).sub_(update).add_(before))
            # Neither the pull nor its rounding may pass for progress in the next round.
            sent.sub_(before).add_(self._copy(weight))
        shared.sub_(update)
        if weight is not None and sent is None:
            weight.copy_(shared)

    def _end_buffer(self, name: str, change: torch.Tensor, weight: torch.Tensor | None) -> None:
        # Momentum could make a variance negative.
        shared, sent = self._shared[name].sub_(change), self._sent.pop(name, None)
        if weight is not None:
            weight.copy_(
                shared if sent is None else _with_progress(shared, self._copy(weight), sent)
            )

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
    # A placeholder that has come or gone since is for the next round.
    moved = mean.where(turns_negative, moved).where(moved.isfinite(), own)
    return mean.where(own.isnan(), moved.where(own.ne(sent), mean))


def _have_placeholders_changed(start: torch.Tensor, weight: torch.Tensor) -> bool:
    now = copy_to_cpu(weight)
    before = copy_to_cpu(start).to(now.dtype)
    differs = ~now.isclose(before, rtol=0, atol=0, equal_nan=True)
    return bool((differs & (is_placeholder(now) | is_placeholder(before))).any())


def _form(tensor: object) -> str:
    return f"the shape {list(tensor.shape)}" if isinstance(tensor, torch.Tensor) else "no tensor"
