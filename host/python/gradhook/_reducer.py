"""Gradient averaging without DDP."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist

from gradhook import _arguments, _cuda
from gradhook._arguments import Options, Path
from gradhook._errors import UsageError, attempt
from gradhook._job import Job, Keywords, Model
from gradhook._momentum import Optimizers
from gradhook._specs import BucketSpec, ParameterSpec

# DDP's default of 25 MiB in f32. Scratch memory grows with the bucket, not with the model.
_BUCKET_ELEMENTS = 25 * 2**18


class Reducer(Job):
    """Averages a flat tensor over ranks through a hook: for custom loops, local SGD, benchmarks.

    `shapes` gives each tensor's name and shape, in their order in the flat tensor. Every rank of
    `group` makes one. Without `group`, that is the default group if there is one, and otherwise
    this process alone. `device` is where the tensor will be. The other arguments are those of
    `register`.
    """

    def __init__(
        self,
        shapes: Mapping[str, Sequence[int]],
        hook: Path,
        options: Options | None = None,
        group: dist.ProcessGroup | None = None,
        *,
        optimizer: Optimizers | None = None,
        scaler: torch.amp.GradScaler | None = None,
        on_failure: str | None = None,
        exclude: Sequence[str] = (),
        seed: int = 0,
        device: torch.device | str | int = "cpu",
        transport: str = "torch",
    ) -> None:
        if group is None and dist.is_initialized():
            group = dist.group.WORLD
        if not isinstance(group, dist.ProcessGroup | None):
            raise UsageError(f"group must be a process group that this rank is in, not {group!r}")
        keywords = Keywords(options, optimizer, scaler, on_failure, exclude, seed, transport)
        super().__init__(lambda: _describe(shapes, device), hook, keywords, group, lanes=1)
        self._length, self._buckets = _cut(self._model.parameters)
        self._has_dtype = False

    def reduce(self, flat: torch.Tensor) -> None:
        """One step, in place. The first one fixes the dtype: float32, float16 or bfloat16."""
        if self._gpu is None:
            self._reduce(flat)
        else:
            self._gpu.run(flat, lambda: self._reduce(flat))
            self._gpu.hand_back()

    def _reduce(self, flat: torch.Tensor) -> None:
        whole = attempt(lambda: self._describe_step(flat))
        for parameters, start, length in self._buckets:
            bucket = whole
            if isinstance(whole, BucketSpec):
                address = whole.address + start * flat.element_size()
                bucket = whole._replace(parameters=parameters, address=address, length=length)
            self._lanes.reduce(flat, bucket)
            self._has_dtype = True
        torch.autograd.graph.increment_version(flat)

    def _describe_step(self, flat: torch.Tensor) -> BucketSpec:
        if not isinstance(flat, torch.Tensor):
            raise UsageError(f"reduce takes a torch.Tensor, not {type(flat).__name__}")
        if flat.numel() != self._length:
            raise UsageError(
                f"the tensor has {flat.numel()} elements, and the shapes add up to {self._length}"
            )
        whole = self._describe_bucket(flat, [])
        if not self._has_dtype:
            self._engine.set_dtype(whole.dtype)
        return whole


def _cut(parameters: list[ParameterSpec]) -> tuple[int, list[tuple[list[int], int, int]]]:
    """The length of the whole, and each bucket's parameters, start and length."""
    buckets, first, start, end = [], 0, 0, 0
    for index, parameter in enumerate(parameters, 1):
        end += math.prod(parameter.shape)
        if end - start >= _BUCKET_ELEMENTS or index == len(parameters):
            buckets.append((list(range(first, index)), start, end - start))
            first, start = index, end
    return end, buckets or [([], 0, 0)]


def _describe(shapes: Mapping[str, Sequence[int]], device: object) -> Model:
    if not isinstance(shapes, Mapping):
        raise UsageError(f"shapes must be a dict of names and shapes, not {type(shapes).__name__}")
    parameters = []
    for name, shape in shapes.items():
        if not isinstance(name, str) or not isinstance(shape, Iterable) or torch.is_tensor(shape):
            raise UsageError(
                f"shapes must map names to tuples of sizes, and maps {name!r} to a "
                f"{type(shape).__name__}"
            )
        sizes = tuple(_arguments.count(f"each size of {name!r}", size) for size in shape)
        parameters.append(ParameterSpec(name, sizes, "f32"))
    return Model(parameters, _cuda.resolve(device))
