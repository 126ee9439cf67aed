"""Puts a model's tensors on the emulated GPU, with the arithmetic that `LocalSGD` does on them.

Each op reads its operands in the current stream's order, computes on the CPU, and writes back. So
it shows a missing wait or a mix of devices, and says nothing of PyTorch's own kernels.
"""

import types

import emulated_gpu
import torch
from gradhook._common import _tensors
from torch.utils._pytree import tree_leaves, tree_map_only

IN_PLACE = {"add_", "copy_", "mul_", "nan_to_num_", "sub_", "zero_"}
ARITHMETIC = {
    "add",
    "aminmax",
    "cat",
    "minimum",
    "mul",
    "new_empty",
    "stack",
    "where",
    "zeros_like",
}
LOGIC = {"all", "allclose", "any", "ge", "isfinite", "isnan", "logical_and", "lt", "ne"}


class Tensor(emulated_gpu.Tensor):
    MAY_MIX_DEVICES = {"copy_"}

    def read(self):
        """It may be a vector with gaps."""
        if self.is_contiguous():
            return super().read()
        (stride,) = self.stride()
        return self.as_strided([(len(self) - 1) * stride + 1], [1]).read()[::stride].clone()

    @classmethod
    def __torch_function__(cls, function, kinds, arguments=(), keywords=None):
        name, keywords = function.__name__, dict(keywords or {})
        if name == "to":
            return _to(*arguments, **keywords)
        if name not in {*IN_PLACE, *ARITHMETIC, *LOGIC, "sub", "__bool__"}:
            return super().__torch_function__(function, kinds, arguments, keywords)
        tensors = [each for each in tree_leaves((arguments, keywords)) if torch.is_tensor(each)]
        assert name in cls.MAY_MIX_DEVICES or len({each.device for each in tensors}) == 1, (
            f"{name} mixes devices"
        )
        target = arguments[0] if name in IN_PLACE else keywords.pop("out", None)
        result = function(*tree_map_only(cls, cls.read, arguments), **keywords)
        if target is None:
            return tree_map_only(torch.Tensor, upload, result)
        return target.write(result.to(target.dtype)) if isinstance(target, cls) else target


class LateCopies:
    """Stands for a stream's event. A copy that doesn't block arrives only when it is waited for."""

    queued = []

    def __init__(self):
        self.copies, self.queued[:] = self.queued[:], []

    def query(self):
        return not self.copies

    def synchronize(self):
        while self.copies:
            torch.Tensor.copy_(*self.copies.pop())


def _to(tensor, device, dtype=None, copy=False, memory_format=None, non_blocking=False):
    if non_blocking:
        values = tensor.read()
        LateCopies.queued.append((target := torch.rand_like(values), values))
        return target
    if device == tensor.device and dtype in (None, tensor.dtype) and not copy:
        return tensor
    values = tensor.read().to(dtype or tensor.dtype)
    return values if device.type == "cpu" else upload(values)


def upload(values):
    tensor = emulated_gpu.upload(values)
    tensor.__class__ = Tensor
    return tensor


def mirror(model):
    """A module with a copy of each of the model's tensors. It can't run."""
    cuda = types.SimpleNamespace(
        is_current_stream_capturing=lambda: False,
        current_stream=lambda device: types.SimpleNamespace(record_event=LateCopies),
    )
    _tensors.torch = emulated_gpu.Overlay(torch, cuda=cuda)
    copy = torch.nn.Module()
    for name, tensor in model.state_dict(keep_vars=True).items():
        on_gpu, key = upload(tensor), name.replace(".", "_")
        if isinstance(tensor, torch.nn.Parameter):
            on_gpu._is_param = on_gpu.requires_grad = True
            copy.register_parameter(key, on_gpu)
        else:
            copy.register_buffer(key, on_gpu)
    return copy
