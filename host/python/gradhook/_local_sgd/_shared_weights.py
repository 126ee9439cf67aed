"""The weights that all ranks had in common after the last round, and a round's arithmetic."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradhook._common._tensors import copy_to_cpu
from gradhook._errors import CheckpointError
from gradhook._local_sgd._fused import FusedPass, can_fuse
from gradhook._local_sgd._late_results import LateResults
from gradhook._local_sgd._pieces import Piece
from gradhook._local_sgd._replica import Tensors, current_name, is_buffer
from gradhook._local_sgd._round_reducer import RoundSession
from gradhook._local_sgd._settle import is_placeholder
from gradhook._optimizer import LateShares

# A buffer that has changed by less holds no new placeholder, not even float16's largest number.
_ORDINARY_CHANGE = 2.0**14


class SharedWeights:
    """Its tensors are all on the session's device, wherever the model's own weights are.

    They have at least float32's precision, so progress adds up that a 16-bit weight can't show.
    """

    def __init__(
        self, own: Tensors, pieces: Sequence[Piece], session: RoundSession, late: LateResults
    ) -> None:
        self._pieces, self._session, self._outer, self.late = pieces, session, session.outer, late
        self._device = session.model.device
        self._shared = {name: self._copy(weight) for name, weight in own.items()}
        self._velocity = self._zero_velocity()
        self._sent: Tensors = {}
        """By piece: the weights as a late exchange found them, plus what rounds added since."""
        self._spare = self._new_flat(0)
        """Room for what is sent and not kept, which each fragment uses in turn."""
        self._fragment: Callable[[range], _Fragment] = functools.cache(
            functools.partial(_Fragment.of, pieces)
        )
        self.slices = range(0)
        """Those of the last exchange."""
        self.change: torch.Tensor | None = None
        """Flat, and there only during an exchange: first this rank's, and then the mean."""

    @property
    def _keeps_sent(self) -> bool:
        """Progress is then counted from what was sent, since the rest of the pull is none."""
        return self.late.pulls_partly

    def tensors_in(self, slices: range) -> list[str]:
        return self._fragment(slices).tensors

    def begin_exchange(
        self,
        slices: range,
        own: Tensors,
        edited: Collection[str],
        following: Collection[str],
        is_late: bool,
    ) -> torch.Tensor:
        """This rank's progress. If the result `is_late`, training goes on before it comes.

        The `edited` send none. Those of them that are `following` keep it, and add the result.
        """
        fragment, fused = self._fragment(slices), FusedPass(self._session)
        flat, sent = self._new_flat(fragment.length), {}
        for piece, offset in fragment.offsets.items():
            weight, shared = own[piece.tensor], self._shared[piece.tensor]
            start = self._sent.get(piece.name)
            if piece.tensor not in edited and can_fuse(piece, weight, shared):
                if is_late:
                    sent[piece.name] = self._room(piece, offset, flat) if start is None else start
                into = sent.get(piece.name)
                fused.add(piece, offset, own=weight, shared=shared, start=start, sent=into)
                continue
            weight, change = piece.of(weight).to(self._device), _part(flat, piece, offset)
            start = self._rounded(piece.of(shared), weight) if start is None else start
            if piece.tensor in edited:
                change.zero_()
            else:
                torch.sub(start, weight, out=change)
            if is_buffer(piece.tensor):
                change.nan_to_num_(0.0, 0.0, 0.0)
            if piece.tensor in following:
                sent[piece.name] = self._copy(start)
            elif is_late:
                sent[piece.name] = self._copy(weight)
        fused.run(self._session.engine.take_change, flat)
        self._forget_sent(fragment.offsets)
        self._sent |= sent
        self.slices, self.change = slices, flat
        return flat

    def changes(self) -> Tensors:
        """Each tensor's part of `change`, flat. A tensor's pieces follow each other."""
        assert self.change is not None
        spans: dict[str, tuple[int, int]] = {}
        for piece, offset in self._fragment(self.slices).offsets.items():
            start, length = spans.get(piece.tensor, (offset, 0))
            spans[piece.tensor] = start, length + math.prod(piece.shape)
        return {name: self.change.narrow(0, *span) for name, span in spans.items()}

    def is_change_finite(self) -> bool:
        """`isfinite` alone would make masks of the whole size."""
        assert self.change is not None
        ends = self.change.aminmax() if len(self.change) else None
        return ends is None or bool(torch.stack(ends).isfinite().all())

    def end_exchange(self, own: Tensors) -> None:
        """Applies the mean change to the shared weights, and to those that are in `own`."""
        assert self.change is not None
        fragment, fused = self._fragment(self.slices), FusedPass(self._session)
        late = self.late.shares()
        for piece, offset in fragment.offsets.items():
            name, sent = piece.tensor, self._sent.get(piece.name)
            weight, shared, velocity = own.get(name), self._shared[name], self._velocity.get(name)
            if can_fuse(piece, weight, shared):
                kept = {"velocity": velocity, "start": sent if self._keeps_sent else None}
                fused.add(piece, offset, own=weight, shared=shared, sent=sent, **kept)
            elif is_buffer(name):
                self._end_buffer(name, _part(self.change, piece, offset), weight)
            else:
                self._end_parameter(piece, _part(self.change, piece, offset), weight, late)
        step = self._outer.lr, self._outer.momentum, late.pull, late.outer
        fused.run(self._session.engine.apply_change, self.change, step)
        torch.autograd.graph.increment_version(
            [own[name] for name in own.keys() & fragment.tensors]
        )
        if not self._keeps_sent:
            self._forget_sent(fragment.offsets)
        self.change = None

    def cancel_exchange(self) -> None:
        """The next ones then send all that the model's weights differ by."""
        self.change, self._sent = None, {}

    def reset(self, own: Tensors) -> None:
        for name, weight in own.items():
            weight.copy_(self._shared[name])
        self._forget_sent(piece for piece in (self._pieces if own else ()) if piece.tensor in own)

    def adopt(self, name: str, values: torch.Tensor, is_load: bool) -> None:
        """`values` are in main memory."""
        if is_buffer(name):
            # NaN is damage, unless the buffer began with it.
            values = values.where(~values.isnan(), copy_to_cpu(self._shared[name]))
        self._shared[name].copy_(values)
        if is_load and name in self._velocity:
            self._velocity[name].zero_()

    def common(self) -> dict[str, Tensors]:
        """What all ranks have alike between exchanges. They are the live tensors."""
        return {"shared": self._shared, "velocity": self._velocity}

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

    def state_dict(self, own: Tensors) -> dict[str, Any]:
        parts = {
            key: {name: copy_to_cpu(tensor) for name, tensor in part.items()}
            for key, part in self._parts(own).items()
        }
        return parts | {
            "slices": None if self.change is None else (self.slices.start, self.slices.stop)
        }

    def check_state(self, state: Mapping[str, Any]) -> tuple[dict[str, Tensors], range | None]:
        """Returns the tensors, and the slices of any exchange whose result is still to be applied."""
        parts = {}
        for key in ("own", "shared", "velocity", "sent", "change"):
            if not isinstance(saved := state.get(key), Mapping):
                raise CheckpointError(f"the state has no {key!r}; load the state as it was saved")
            parts[key] = {current_name(name): tensor for name, tensor in saved.items()}
        # Older states have only whole rounds.
        bounds = state.get("slices", (0, 1) if parts["change"] else None)
        slices = None if bounds is None else range(*bounds)
        shapes = {name: tuple(each.shape) for name, each in self._shared.items()}
        parameters = {name: shape for name, shape in shapes.items() if not is_buffer(name)}
        expected = {
            "own": shapes,
            "shared": shapes,
            "velocity": parameters if parts["velocity"] else {},
            "sent": {each.name: each.shape for each in self._pieces if each.name in parts["sent"]},
            "change": {
                each.name: each.shape for each in self._fragment(slices or range(0)).offsets
            },
        }
        for key, part in expected.items():
            for name in {**part, **parts[key]}:
                tensor = parts[key].get(name)
                found = _form(tuple(tensor.shape) if isinstance(tensor, torch.Tensor) else None)
                if found != (wanted := _form(part.get(name))):
                    raise CheckpointError(
                        f"the saved {key!r} has {found} for `{name}`, and the model has {wanted}; "
                        "load it into the same model, sharded in the same way"
                    )
        return parts, slices

    def load_state_dict(self, state: Mapping[str, Any], own: Tensors) -> None:
        parts, slices = self.check_state(state)
        self._velocity = self._zero_velocity()
        self._sent = {
            piece.name: self._shared[piece.tensor].new_empty(piece.shape)
            for piece in self._pieces
            if piece.name in parts["sent"]
        }
        self.slices = slices or range(0)
        self.change = None if slices is None else self._new_flat(self._fragment(slices).length)
        for key, part in self._parts(own).items():
            for name in part.keys() & parts[key].keys():
                part[name].copy_(parts[key][name])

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
        """Where a whole tensor's progress is counted from."""
        return self._sent[name] if name in self._sent else self._rounded(self._shared[name], weight)

    def _rounded(self, shared: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Rounding to the model's dtype is no progress."""
        return shared.to(self._device, weight.dtype).to(self._device, shared.dtype)

    def _room(self, piece: Piece, offset: int, change: torch.Tensor) -> torch.Tensor:
        if self._keeps_sent:
            return change.new_empty(piece.shape)
        if len(self._spare) < len(change):
            self._spare = self._new_flat(len(change))
        return _part(self._spare, piece, offset)

    def _forget_sent(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self._sent.pop(piece.name, None)

    def _end_parameter(
        self, piece: Piece, change: torch.Tensor, whole: torch.Tensor | None, late: LateShares
    ) -> None:
        """The host's pass in PyTorch's ops, for what that can't take."""
        shared, sent = piece.of(self._shared[piece.tensor]), self._sent.get(piece.name)
        weight, velocity = (
            None if each is None else piece.of(each)
            for each in (whole, self._velocity.get(piece.tensor))
        )
        update = self._outer.update(change, velocity)
        if late.outer < 1:
            update.sub_(change).mul_(late.outer).add_(change)
        if weight is not None and sent is not None:
            pull = shared.sub(change).sub_(sent).mul_(late.pull)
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
            "change": {
                piece.name: _part(self.change, piece, offset)
                for piece, offset in self._fragment(self.slices).offsets.items()
                if self.change is not None
            },
        }

    def _copy(self, weight: torch.Tensor) -> torch.Tensor:
        dtype = torch.float64 if weight.dtype == torch.float64 else torch.float32
        return weight.to(self._device, dtype, copy=True, memory_format=torch.contiguous_format)

    def _zero_velocity(self) -> Tensors:
        names = [name for name in self._shared if self._outer.momentum and not is_buffer(name)]
        return {name: torch.zeros_like(self._shared[name]) for name in names}

    def _new_flat(self, length: int) -> torch.Tensor:
        return next(iter(self._shared.values())).new_empty(length, dtype=torch.float32)


class _Fragment(NamedTuple):
    """Its pieces lie end to end in the exchange."""

    offsets: dict[Piece, int]
    length: int
    tensors: list[str]

    @classmethod
    def of(cls, pieces: Sequence[Piece], slices: range) -> "_Fragment":
        own = [piece for piece in pieces if piece.slice in slices]
        *offsets, length = itertools.accumulate((math.prod(each.shape) for each in own), initial=0)
        tensors = list(dict.fromkeys(piece.tensor for piece in own))
        return cls(dict(zip(own, offsets, strict=True)), length, tensors)


def _part(flat: torch.Tensor, piece: Piece, offset: int) -> torch.Tensor:
    return flat.narrow(0, offset, math.prod(piece.shape)).view(piece.shape)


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


def _form(shape: tuple[int, ...] | None) -> str:
    return "no tensor" if shape is None else f"the shape {list(shape)}"
