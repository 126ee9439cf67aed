"""The links, and the settings that are tried on each."""

from typing import NamedTuple

from gradhook._quality._methods import Method

from .peers import PEERS


class Slowness(NamedTuple):
    times: float
    """How many times longer a dense exchange takes than a step without a limit."""
    round_trip: float = 0.0


EXACT = "ddp"
LINKS = {
    "unlimited": None,
    "4": Slowness(4),
    "40": Slowness(40),
    "160": Slowness(160),
    "far": Slowness(40, round_trip=0.1),
}
PEER, FIXED, AUTOMATIC = "peer", "fixed", "automatic"


def peers(ranks: list[int], periods: list[int]) -> list[str]:
    """Without outer momentum or fragments, torchft's DiLoCo is periodic averaging."""
    return [
        EXACT,
        "pytorch-fp16",
        *(f"pytorch-powersgd rank={rank}" for rank in ranks),
        *(f"pytorch-averaging every={every}" for every in periods),
        *(f"torchft every={every} momentum=0.5" for every in periods[1:]),
        *map(streaming_diloco, periods),
    ]


def streaming_diloco(every: int) -> str:
    """On seed 0, this beat two fragments, no momentum, and an alpha of 0."""
    gap = every // 4
    return f"torchft every={4 * gap} momentum=0.5 fragments=4 delay={gap - 1} alpha=0.5"


def low_rank(*ranks: int) -> list[str]:
    return [f"powersgd-quantized matrix_approximation_rank={rank}" for rank in ranks]


def streaming(bits: int, *periods: int, overlap: int = 0) -> list[str]:
    """Two bits lose too much without a residual."""
    hook = f"quantize format=int{bits}" + " use_error_feedback=true" * (bits == 2)
    how = "stream=true" + f" overlap={overlap}" * (overlap > 0)
    return [f"{hook} every={every} {how}" for every in periods]


BOTH_AUTOMATIC = ["auto", "default every=auto"]
CANDIDATES = {
    "unlimited": [EXACT, "auto"],
    "4": [
        *peers(ranks=[8, 16], periods=[4, 10, 24]),
        *["quantize", *low_rank(32), *streaming(4, 2)],
        *BOTH_AUTOMATIC,
    ],
    "40": [
        *peers(ranks=[2, 4, 8], periods=[24, 50, 100]),
        *[*low_rank(8, 32), *streaming(4, 8), *streaming(2, 5)],
        *BOTH_AUTOMATIC,
    ],
    "160": [
        *peers(ranks=[1, 2, 4], periods=[50, 100, 200]),
        *[*low_rank(4, 8), *streaming(4, 30), *streaming(2, 16)],
        *BOTH_AUTOMATIC,
    ],
    "far": [
        *peers(ranks=[4, 8], periods=[24, 50, 100]),
        *[*low_rank(32), *streaming(4, 20, 40, overlap=20)],
        *BOTH_AUTOMATIC,
    ],
}


def side_of(line: str) -> str:
    method = Method.parse(line)
    return PEER if method.name in PEERS else AUTOMATIC if method.is_automatic else FIXED


def family_of(line: str) -> str:
    method = Method.parse(line)
    if method.name in PEERS:
        return method.name
    return f"gradhook {'rounds' if method.local else 'hook'}, {side_of(line)}"
