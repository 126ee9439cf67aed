"""What the hooks that we recommend may add to a training step of Llama 1.1B on an H100."""

from typing import Any

# With one rank, these hooks run other kernels than in a job.
RANKS = 8
# Each hook and its options, with the most milliseconds.
TARGETS: list[tuple[str, dict[str, Any], float]] = [
    ("quantize", {}, 7),
    ("powersgd-quantized", {"matrix_approximation_rank": 64}, 20),
    ("powersgd-quantized", {"matrix_approximation_rank": 256}, 45),
]


def verdict(added: float, most: float, gpu: str) -> str:
    if "H100" not in gpu:
        return f"{most:g} on an H100"
    # With no step to compare with, `added` is NaN.
    return f"{most:g}: {'met' if added <= most else 'MISSED' if added > most else 'not judged'}"
