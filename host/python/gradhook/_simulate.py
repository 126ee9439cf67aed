"""Runs a hook on given gradients, for unit tests."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

from gradhook import _native
from gradhook._common import _arguments
from gradhook._common._specs import PolicySpec
from gradhook._errors import UsageError

if TYPE_CHECKING:
    from numpy import float32
    from numpy.typing import NDArray

Gradients = Mapping[str, Any]
Hook = str | os.PathLike[str]
_FORM = 'a dict such as {"weight": array}, whose arrays have a first axis of ranks'


@dataclass(frozen=True)
class SimulatedStep:
    """What `simulate` found. Arrays have the gradients' shapes, with ranks along the first axis."""

    outputs: dict[str, NDArray[float32]]
    residuals: dict[str, NDArray[float32]]
    """After the step. They are zeros where the hook keeps none."""
    sent_bytes: int
    """By rank 0, in this step."""
    metrics: dict[str, float]
    """Rank 0's."""


@overload
def simulate(
    hook: Hook,
    gradients: Gradients,
    options: _arguments.Options | None = ...,
    *,
    seed: int = ...,
    device: str = ...,
) -> SimulatedStep: ...
@overload
def simulate(
    hook: Hook,
    gradients: Sequence[Gradients],
    options: _arguments.Options | None = ...,
    *,
    seed: int = ...,
    device: str = ...,
) -> list[SimulatedStep]: ...
def simulate(
    hook: Hook,
    gradients: Gradients | Sequence[Gradients],
    options: _arguments.Options | None = None,
    *,
    seed: int = 0,
    device: str = "cpu",
) -> SimulatedStep | list[SimulatedStep]:
    """Runs a hook for several ranks in this process, with all gradients in one bucket.

    Args:
        hook: A built-in hook's name, or the path of a `.py`, `.wasm` or `.toml` file.
        gradients: For each parameter's name, an array of shape `[ranks, *shape]`, which is taken
            as float32. A list of such dicts runs a step for each, and gives a list.
        options: The hook's options.
        seed: Seeds the hook's random numbers.
        device: `"cpu"`, or `"cuda"` for all ranks to share the first GPU.
    """
    try:
        import numpy as np
    except ImportError:
        raise UsageError("simulate needs NumPy; run `pip install numpy`") from None
    if device not in ("cpu", "cuda"):
        raise UsageError(f'device must be "cpu" or "cuda", and is {device!r}')
    given = list(gradients) if isinstance(gradients, list | tuple) else [gradients]
    steps = [_arrays(step) for step in given]
    ranks, shapes = _layout(steps)
    inputs = [
        [b"".join(step[name][rank].tobytes() for name in shapes) for step in steps]
        for rank in range(ranks)
    ]
    policy = _native.Policy(
        _arguments.path("the hook", hook),
        _arguments.pairs(options),
        PolicySpec(None, [], None, None, None),
        None,
    )
    gpu = 0 if device == "cuda" else None
    by_rank = _native.simulate(
        policy, list(shapes.items()), inputs, _arguments.count("seed", seed), gpu
    )

    def by_name(rows: Sequence[bytes]) -> dict[str, NDArray[float32]]:
        flat = np.stack([np.frombuffer(row, np.float32) for row in rows])
        parts = np.split(flat, np.cumsum([math.prod(shape) for shape in shapes.values()]), axis=1)
        return {name: parts[at].reshape(ranks, *shapes[name]) for at, name in enumerate(shapes)}

    results = []
    for step in zip(*by_rank, strict=True):
        outputs, residuals, sent_bytes, metrics = zip(*step, strict=True)
        results.append(
            SimulatedStep(by_name(outputs), by_name(residuals), sent_bytes[0], metrics[0])
        )
    return results[0] if isinstance(gradients, Mapping) else results


def _arrays(step: object) -> dict[str, NDArray[float32]]:
    import numpy as np

    if not isinstance(step, Mapping) or not step:
        raise UsageError(f"gradients must be {_FORM}, or a list of such dicts")
    arrays = {}
    for name, value in step.items():
        try:
            # NumPy takes no PyTorch tensor that has a graph, is on a GPU, or is bfloat16.
            if hasattr(value, "detach") and value.is_floating_point():
                value = value.detach().float().cpu()
            arrays[str(name)] = np.asarray(value).astype(np.float32, casting="same_kind")
        except (TypeError, ValueError, RuntimeError) as error:
            raise UsageError(f"the gradient {name!r} is no array of numbers: {error}") from None
    return arrays


def _layout(steps: list[dict[str, NDArray[float32]]]) -> tuple[int, dict[str, tuple[int, ...]]]:
    """The number of ranks, and each parameter's shape."""
    if not steps:
        raise UsageError(f"the list of gradients is empty; give it {_FORM} for each step")
    first, *others = ({name: array.shape for name, array in step.items()} for step in steps)
    counts = {shape[:1] for shape in first.values()}
    if len(counts) != 1 or () in counts:
        raise UsageError(f"all gradients need the same first axis, of ranks; they have {first}")
    for number, shapes in enumerate(others, 1):
        if shapes != first:
            raise UsageError(f"every step needs the shapes {first}, and step {number} has {shapes}")
    return counts.pop()[0], {name: shape[1:] for name, shape in first.items()}
