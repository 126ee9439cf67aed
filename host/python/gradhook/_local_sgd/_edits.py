"""Tells training from all else that writes to the weights.

What an optimizer's step does is training. So is a write outside of it that constrains that step,
as a clamp or a renormalization does, or that comes at every step. Any other write is an edit.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from gradhook._common._tensors import HostCopy
from gradhook._local_sgd._weight_samples import Sampler

# A write is a habit once this many steps in a row have had one, and may then grow by this factor.
_HABIT_STEPS = 3
_HABIT_GROWTH = 4
# The CPU may be this many samples ahead of a GPU before it waits.
_MOST_UNREAD = 16


class Edit(NamedTuple):
    """Of two edits of one tensor, the greater one counts."""

    is_load: bool
    """Otherwise it has changed a few elements, or all of them a little."""
    step: int = 0
    """Of a load, since the last `synchronize()`."""


PARTIAL = Edit(is_load=False)
Edits = dict[str, Edit]


class EditDetector:
    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._sampler = Sampler(parameters)
        self._lengths = torch.tensor(self._sampler.lengths, dtype=torch.int64, device="cpu")
        self._unread: deque[tuple[HostCopy, Callable[..., None], tuple[object, ...]]] = deque()
        self.restart(parameters)

    def restart(self, parameters: Mapping[str, torch.Tensor]) -> None:
        """Forgets the past, and takes the weights as they are."""
        self._sampler.follow(parameters)
        self._unread.clear()
        self._edits: Edits = {}
        self._samples: dict[str, torch.Tensor] = {}
        """The `latest`, and those from `before_step`, `after_step` and `before_round`."""
        self._no_writes = torch.zeros(len(self._lengths), dtype=torch.float32, device="cpu")
        self._writes = [self._no_writes] * (_HABIT_STEPS + 1)
        """For each tensor, the largest write in each of the last steps, and then in this one."""
        self._steps_since_round = 0
        self._has_optimizer_stepped = False
        self.steps = 0
        """Since the last `synchronize()`, before which ranks may have taken different numbers."""
        self._observe(EditDetector._accept)

    def follow(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self._sampler.follow(parameters)

    def before_optimizer(self) -> None:
        self._observe(EditDetector._judge, self.steps)

    def after_optimizer(self) -> None:
        is_first, self._has_optimizer_stepped = not self._has_optimizer_stepped, True
        self._observe(EditDetector._accept_step if is_first else EditDetector._extend_step)

    def end_step(self) -> None:
        self.steps += 1
        if not self._has_optimizer_stepped:
            self._observe(EditDetector._judge_as_step, self.steps)
        self._has_optimizer_stepped = False

    def edits(self, is_final: bool = False) -> Edits:
        """Those that no round has settled yet. If it `is_final`, even a slight one counts."""
        self._observe(EditDetector._judge, self.steps, is_final)
        self._read(most_unread=0)
        return self.known_edits()

    def known_edits(self) -> Edits:
        """The same, when only a round has written since the last look."""
        return dict(self._edits)

    def note_partial(self, names: Iterable[str]) -> None:
        """Edits that were found in another way."""
        self._edits = dict.fromkeys(names, PARTIAL) | self._edits

    def after_round(self, settled: Mapping[str, object]) -> None:
        """The round's own writes are not edits."""
        self._edits = {name: edit for name, edit in self._edits.items() if name not in settled}
        self._observe(EditDetector._accept_round)

    def state_dict(self) -> dict[str, Any]:
        """It takes no sample, so a save between a swap and its reversal leaves the run alone."""
        self._read(most_unread=0)
        return {
            "layout": dict(zip(self._sampler.names, self._sampler.lengths, strict=True)),
            "edits": {name: tuple(edit) for name, edit in self._edits.items()},
            "samples": {key: values.clone() for key, values in self._samples.items()},
            "writes": torch.stack(self._writes),
            "steps": self.steps,
            "steps_since_round": self._steps_since_round,
            "has_optimizer_stepped": self._has_optimizer_stepped,
        }

    def is_whole_state(self, state: object) -> bool:
        return isinstance(state, Mapping) and state.keys() >= self.state_dict().keys()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._unread.clear()
        self._edits = {name: Edit(*edit) for name, edit in state["edits"].items()}
        self.steps, self._steps_since_round = state["steps"], state["steps_since_round"]
        self._has_optimizer_stepped = state["has_optimizer_stepped"]
        # Frozen parameters, which the state doesn't hold, may be others.
        if [*state["layout"].items()] == [
            *zip(self._sampler.names, self._sampler.lengths, strict=True)
        ]:
            self._samples = {key: values.cpu().clone() for key, values in state["samples"].items()}
            self._writes = list(state["writes"].cpu().clone())
        else:
            self._observe(EditDetector._accept)

    def _observe(self, use: Callable[..., None], *arguments: object) -> None:
        """Calls `use` with a sample of the weights as they are now, once that has arrived."""
        sample = self._sampler.take()
        if isinstance(sample, HostCopy):
            self._unread.append((sample, use, arguments))
            self._read(_MOST_UNREAD)
        elif sample is not None:
            self._read(most_unread=0)
            use(self, sample, *arguments)

    def _read(self, most_unread: int) -> None:
        unread = self._unread
        while unread and (len(unread) > most_unread or unread[0][0].has_arrived()):
            transfer, use, arguments = unread.popleft()
            use(self, transfer.wait().float(), *arguments)

    def _accept(self, values: torch.Tensor) -> None:
        self._samples["latest"] = values

    def _accept_step(self, values: torch.Tensor) -> None:
        self._samples["before_step"] = self._samples["latest"]
        self._extend_step(values)
        self._next_step()

    def _extend_step(self, values: torch.Tensor) -> None:
        self._samples["latest"] = self._samples["after_step"] = values

    def _accept_round(self, values: torch.Tensor) -> None:
        # `synchronize()` may write twice with no step between.
        if self._steps_since_round or "before_round" not in self._samples:
            self._samples["before_round"] = self._samples["latest"]
        self._samples["latest"], self._steps_since_round = values, 0

    def _next_step(self) -> None:
        self._writes = [*self._writes[1:], self._no_writes]
        self._steps_since_round += 1
        # By now, a constraint has met what the round wrote.
        if self._steps_since_round > 1:
            self._samples.pop("before_round", None)

    def _judge_as_step(self, values: torch.Tensor, step: int) -> None:
        """A scaler has skipped this step, or the trainer has written the weights by hand."""
        self._judge(values, step)
        if self._writes[-1].any():
            self._next_step()

    def _judge(self, new: torch.Tensor, step: int, is_final: bool = False) -> None:
        old, self._samples["latest"] = self._samples["latest"], new
        if torch.equal(old, new):
            return
        is_unexplained = self._beyond_a_clamp(old, new)
        if is_unexplained is None:
            return
        # A value that is no longer finite is damage, which a round undoes.
        changed = new.ne(old) & new.isfinite()
        is_suspect = self._sum(changed & is_unexplained) > 0
        if not is_suspect.any():
            return
        size = self._norm((new - old).nan_to_num(torch.inf).where(changed, 0))
        has_shrunk = self._sum(changed & new.clamp(old.clamp(max=0), old.clamp(min=0)).ne(new)) == 0
        usual, occasional = self._allowances(old, has_shrunk)
        self._writes[-1] = self._writes[-1].maximum(size)
        is_edit = is_suspect & (size > usual)
        is_large = is_edit & (size > occasional)
        if (is_edit if is_final else is_large).any():
            counts = self._sum(changed)
            is_whole = 2 * counts > self._sum(new.ne(0) | old.ne(0))
            edit = Edit(True, step) if (is_large & is_whole).any() else PARTIAL
            # A small tensor of the same load may pass for training by chance.
            for name, count in zip(self._sampler.names, counts.tolist(), strict=True):
                if count:
                    self._edits[name] = max(edit, self._edits.get(name, edit))

    def _beyond_a_clamp(self, old: torch.Tensor, new: torch.Tensor) -> torch.Tensor | None:
        """A clamp takes an element back toward where it was before it left the bounds."""
        low = high = old
        for key in ("before_step", "before_round"):
            if (earlier := self._samples.get(key)) is not None and not torch.equal(earlier, new):
                low, high = low.minimum(earlier), high.maximum(earlier)
        clamped = new.clamp(low, high)
        return None if torch.equal(clamped, new) else clamped.ne(new)

    def _allowances(
        self, old: torch.Tensor, has_shrunk: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For each tensor, the largest write that is training: as it recurs, and out of the blue."""
        samples, past = self._samples, torch.stack(self._writes[:-1])
        by_step, by_round = self._no_writes, self._no_writes
        if "before_step" in samples:
            by_step = self._norm(samples["after_step"] - samples["before_step"]).nan_to_num(0, 0)
        if "before_round" in samples:
            by_round = self._norm(old - samples["before_round"]).nan_to_num(0, 0)
        # A renormalization takes back a small part of a move. A limit on a norm may take it all.
        moved = by_step.maximum(by_round)
        usual = (2 * moved).where(has_shrunk, (moved / 2).where(past[-1] > 0, 0))
        # A habit is of the whole model, since a small tensor's writes vary too much.
        totals = past.norm(dim=1)
        if totals.all():
            habit = (_HABIT_GROWTH * totals.median()).fmin(old.norm() / 2)
            usual = usual.maximum(habit.where(past.any(0), 0))
        return usual, by_step / 2

    def _norm(self, values: torch.Tensor) -> torch.Tensor:
        return self._sum(values.square()).sqrt()

    def _sum(self, values: torch.Tensor) -> torch.Tensor:
        """Over each tensor's elements."""
        return torch.segment_reduce(values.float(), "sum", lengths=self._lengths, unsafe=True)
