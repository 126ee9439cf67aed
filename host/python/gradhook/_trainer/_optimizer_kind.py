"""Tells a hook which kind of optimizer it serves, since compression costs each kind differently."""

from collections.abc import Sequence
from typing import Any

import torch

from gradhook._common._optimizers import innermost, is_muon
from gradhook._optimizer import DGCSGD, OuterSGD

VALUE_NAME = "gradhook/optimizer"
# As the SDK's `optimizer` reads them.
_SGD, _ADAM, _MUON, _OUTER = 0.0, 1.0, 2.0, 3.0


def code_of(optimizers: Sequence[Any]) -> float:
    """Muon takes the matrices, which hold the bytes. An unknown kind counts as Adam."""
    inner = [innermost(each) for each in optimizers]
    if any(isinstance(each, OuterSGD) for each in inner):
        return _OUTER
    if any(map(is_muon, inner)):
        return _MUON
    is_sgd = inner and all(isinstance(each, torch.optim.SGD | DGCSGD) for each in inner)
    return _SGD if is_sgd else _ADAM
