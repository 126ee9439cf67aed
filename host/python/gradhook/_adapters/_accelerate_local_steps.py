"""Local steps in a loop of the user's own, where only calls to Accelerate tell what it is doing."""

import contextlib
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from gradhook._adapters import _accelerator_setup, _frameworks
from gradhook._adapters._local_steps import LocalSteps
from gradhook._checkpoint import _local_states
from gradhook._comm import _store_barrier
from gradhook._common._optimizers import listed, parameters_of
from gradhook._core._state import State
from gradhook._errors import UsageError, attempt, or_raise

_CURE = "call accelerator.wait_for_everyone() on all processes first"
# How long a process that has loaded a checkpoint, and is about to train, waits for the others.
_LOAD_PATIENCE_SECONDS = 60.0


class AcceleratorWatch:
    """The model and its optimizers keep it alive. The accelerator doesn't, so they can be freed."""

    def __init__(
        self, accelerator: Any, model: torch.nn.Module, keywords: dict[str, Any], name: str
    ) -> None:
        """Called on all ranks. `name` is the model's in checkpoints."""
        _accelerator_setup.check(accelerator)
        self._accelerator, self._model, self._name = accelerator, model, name
        self._prepared = _optimizers_of(model, keywords.get("optimizer", accelerator._optimizers))
        inner = [*map(_accelerator_setup.unprepared, self._prepared)]
        self.steps = LocalSteps(model, inner, keywords | {"optimizer": inner})
        self._loads = _store_barrier.StoreBarrier(dist.group.WORLD)
        self._loading: str | None = None
        self._postponed: State | Exception | None = None
        """This rank's state from a load that the others didn't make in time."""
        self._trigger: torch.utils.hooks.RemovableHandle | None = None
        for place, optimizer in enumerate(self._prepared):
            self._watch_steps(place, optimizer)
        self._watch_module()
        self._watch_accelerator()

    def checkpoint_hooks(self) -> tuple[Callable[..., None], Callable[..., None]]:
        """Those to run before `save_state` and `load_state`."""
        return _weakly(self._before_save), _weakly(self._before_load)

    def load(self, folder: str) -> None:
        """Called on all ranks."""
        self._load(lambda: _local_states.read_own(folder, self._name))

    def _watch_steps(self, place: int, optimizer: Any) -> None:
        """PyTorch's hooks would miss the steps that a scaler skips."""
        step = optimizer.step

        @functools.wraps(step)
        def watched(_: object, *arguments: Any, **keywords: Any) -> Any:
            result = step(*arguments, **keywords)
            if self._accelerator.sync_gradients:
                self.steps.end_step_of(place, len(self._prepared))
            return result

        # A scheduler that is made later needs a bound method.
        optimizer.step = types.MethodType(watched, optimizer)

    def _watch_module(self) -> None:
        """Every export asks for `state_dict()`. `unwrap_model` is no sign: loops call it to train."""
        module, before_use = self.steps.module, _NotCopied(self._synchronize_if_all_do)
        module.register_state_dict_pre_hook(before_use)
        vars(module)["train"] = functools.partial(_train, module, before_use)

    def _watch_accelerator(self) -> None:
        accelerator = self._accelerator
        _frameworks.call_before(accelerator, "wait_for_everyone", _weakly(self._before_barrier))
        for method in ("end_training", "free_memory"):
            _frameworks.call_before(accelerator, method, _weakly(self._synchronize_if_all_do))
        load_state, join = accelerator.load_state, accelerator.join_uneven_inputs
        after_load, synchronize = _weakly(self._after_load), _weakly(self.steps.synchronize)

        def load_with_own_state(*arguments: Any, **keywords: Any) -> None:
            load_state(*arguments, **keywords)
            after_load()

        @contextlib.contextmanager
        def join_rounds(*arguments: Any, **keywords: Any) -> Iterator[None]:
            with join(*arguments, **keywords):
                yield
                # A rank that has run out of data takes part in the others' rounds.
                synchronize()

        accelerator.load_state, accelerator.join_uneven_inputs = load_with_own_state, join_rounds

    def _synchronize_if_all_do(self) -> None:
        self.steps.synchronize_if_all_do(_CURE)

    def _before_barrier(self) -> None:
        # Another process may be waiting to save, on its way to this barrier.
        if not self.steps.synchronize_if_all_do():
            self.steps.synchronize()

    def _before_save(self, models: object, weights: object, folder: str) -> None:
        self._synchronize_if_all_do()
        if self._trigger is None:
            return self.steps.save(folder, self._name, self._parts())
        # The weights are those of a postponed load, so its state goes with them.
        _local_states.write_own(folder, self._name, self._postponed)

    def _before_load(self, models: object, folder: str) -> None:
        # The load itself may ask for `state_dict()`, which is no cause for a warning.
        self.steps.synchronize_if_all_do()
        self._loading = folder

    def _after_load(self) -> None:
        folder, self._loading = self._loading, None
        if folder is None:
            return
        if self._loads.wait(_store_barrier.PATIENCE_SECONDS):
            return self.load(folder)
        # This process may only evaluate. The folder may be gone by the next step.
        self._postponed = attempt(lambda: _local_states.read_own(folder, self._name))
        self._trigger = self._trigger or self._model.register_forward_pre_hook(
            torch.compiler.disable(lambda *_: self._load_before_training()), prepend=True
        )

    def _load_before_training(self) -> None:
        if not torch.is_grad_enabled():
            return
        if not self._loads.wait(_LOAD_PATIENCE_SECONDS, "training"):
            raise UsageError(
                "this process has loaded a checkpoint, and others have not; to go on training from "
                "one, call load_state on all processes, and then accelerator.wait_for_everyone()"
            )
        state = self._postponed
        self._load(lambda: or_raise(state))

    def _load(self, read: Callable[[], State | None]) -> None:
        if self._trigger is not None:
            self._trigger.remove()
        self._trigger = self._postponed = None
        self._loads.reset()
        self.steps.load(self._parts(), read)

    def _parts(self) -> list[Any]:
        return [self._accelerator.scaler, *self._prepared, *self._accelerator._schedulers]


class _NotCopied:
    """Calls back, but not from a copy or a pickle of the model that holds it."""

    def __init__(self, callback: Callable[[], None] | None = None) -> None:
        self._callback = callback

    def __call__(self, *_: object) -> None:
        if self._callback is not None:
            self._callback()

    def __reduce__(self) -> tuple[Any, ...]:
        return _NotCopied, ()


def _train(module: torch.nn.Module, before_evaluation: _NotCopied, mode: bool = True) -> Any:
    """`eval()` calls it too."""
    if not mode:
        before_evaluation()
    return type(module).train(module, mode)


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def call(*arguments: object) -> None:
        if (live := reference()) is not None:
            live(*arguments)

    return call


def _optimizers_of(model: torch.nn.Module, candidates: object) -> list[Any]:
    own = {id(parameter) for parameter in model.parameters()}
    found = [
        each for each in listed(candidates) if not own.isdisjoint(map(id, parameters_of(each)))
    ]
    if not found or not all(map(_accelerator_setup.is_prepared, found)):
        raise UsageError(
            "local steps are counted by the model's prepared optimizers; give each of them to "
            "accelerator.prepare before register, and use what that returns"
        )
    return found
