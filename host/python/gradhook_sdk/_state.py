"""Tensors that last between steps."""

from collections.abc import Callable

from gradhook_sdk import _arguments, _dtype
from gradhook_sdk._arguments import Sizes
from gradhook_sdk._dtype import DType
from gradhook_sdk._host import tensors
from gradhook_sdk._tensor import Operand, Tensor

PARAMETER, MODEL, LAYOUT = range(3)
RESIDUAL, PER_RANK, SHARED = range(3)

Init = Callable[[], Operand] | None


class Scope:
    """The owner of state slots: a parameter, a bucket's layout or the whole model.

    A slot lives in the host, and in checkpoints. It starts as zeros, or as what `init` returns, and
    again when its dtype or shape changes. After an overflow the host may zero it.
    """

    def __init__(self, kind: int, parameter: int = 0) -> None:
        self._owner = (kind, parameter)

    def per_rank(
        self, name: str, shape: Sizes, *, dtype: DType = DType.float32, init: Init = None
    ) -> Tensor:
        """A slot whose contents differ between ranks."""
        return self._claim(name, PER_RANK, shape, dtype, init)

    def shared(
        self, name: str, shape: Sizes, *, dtype: DType = DType.float32, init: Init = None
    ) -> Tensor:
        """A slot that the hook keeps the same on all ranks."""
        return self._claim(name, SHARED, shape, dtype, init)

    def _claim(self, name: str, role: int, shape: Sizes, dtype: DType, init: Init) -> Tensor:
        name, sizes = _arguments.text(name, "a slot's name"), _arguments.shape([shape])
        slot = tensors.state(*self._owner, name, role, _dtype.code(dtype), sizes)
        tensor = Tensor(slot.tensor, tuple(sizes), dtype)
        return tensor.copy_(init()) if slot.is_new and init else tensor


model_state = Scope(MODEL)
"""The slots that belong to the whole model."""
