"""Hands a round's arithmetic to the host, which makes one pass over each piece."""

from collections.abc import Callable

import torch

from gradhook._common._specs import GRADIENT_DTYPES, PieceSpec, Strided
from gradhook._common._tensors import is_aligned
from gradhook._core._session import Session
from gradhook._local_sgd._pieces import Piece
from gradhook._local_sgd._replica import is_buffer


class FusedPass:
    """Collects the pieces that the host can take."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._specs: list[PieceSpec] = []
        self._lent: list[torch.Tensor | None] = []

    def add(
        self,
        piece: Piece,
        offset: int,
        *,
        own: torch.Tensor | None,
        shared: torch.Tensor,
        velocity: torch.Tensor | None = None,
        start: torch.Tensor | None = None,
        sent: torch.Tensor | None = None,
    ) -> None:
        """`start` and `sent` are the piece's own, and the others are whole tensors."""
        self._lent += [own, start, sent]
        spec = (
            piece.shape,
            offset,
            None if own is None else (GRADIENT_DTYPES[own.dtype], _within(own, piece)),
            _within(shared, piece),
            None if velocity is None else _within(velocity, piece),
            None if start is None else (start.data_ptr(), start.stride()),
            None if sent is None else (sent.data_ptr(), sent.stride()),
        )
        self._specs.append(spec)

    def run(self, call: Callable[..., None], change: torch.Tensor, *arguments: object) -> None:
        """`call` is the engine's method. The current stream follows its work."""
        if self._specs:
            self._session.in_stream_order(lambda: call(change.data_ptr(), self._specs, *arguments))
            if self._session.gpu is not None:
                self._session.gpu.hand_back()


def can_fuse(piece: Piece, own: torch.Tensor | None, shared: torch.Tensor) -> bool:
    """The host has no float64, and works on one device. Buffers have rules of their own."""
    if is_buffer(piece.tensor) or shared.dtype != torch.float32 or not shared.numel():
        return False
    return own is None or (
        own.dtype in GRADIENT_DTYPES
        and (own.device, own.shape) == (shared.device, shared.shape)
        and own.data_ptr() != 0
        and is_aligned(own)
    )


def _within(whole: torch.Tensor, piece: Piece) -> Strided:
    strides = whole.stride()
    skipped = piece.start * strides[piece.axis] * whole.element_size() if piece.start else 0
    return whole.data_ptr() + skipped, strides
