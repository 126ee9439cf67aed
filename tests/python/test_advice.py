"""What docs/choosing-a-hook.md says of zero rows, clipping and LoRA."""

import gradhook
import pytest
import torch
from models import AT_ONCE, POWERSGD, batch
from ranks import on_ranks

PADDING_ROW = 5


def moves_a_zero_row(hook, options, width=96):
    reducer = gradhook.Reducer({"embedding": (100, width)}, hook, options)
    for step in range(3):
        gradient = batch(step, 100, width)
        gradient[PADDING_ROW] = 0
        reducer.reduce(gradient)
    return bool(gradient[PADDING_ROW].any())


@on_ranks(2)
def test_which_hooks_move_a_row_whose_gradient_is_always_zero():
    hooks = AT_ONCE | {"quantize": {}, "sparseloco": {}}
    moving = {hook for hook, options in hooks.items() if moves_a_zero_row(hook, options)}
    assert moving == {"signsgd", "demo", "powersgd-batched"}
    for format in ["int8", "int4", "int3", "int2", "sign"]:
        has_no_zero, options = format in ("int2", "sign"), {"format": format}
        assert moves_a_zero_row("quantize", options) == has_no_zero
        assert not moves_a_zero_row("quantize", options, width=128)
        low_rank = options | {"matrix_approximation_rank": 8}
        assert moves_a_zero_row("powersgd-quantized", low_rank) == has_no_zero


@pytest.mark.parametrize(
    "hook, options, lasts", [("quantize", {}, False), ("powersgd", POWERSGD, True)]
)
def test_a_spike_outlasts_its_step_only_in_a_residual(hook, options, lasts):
    reducer = gradhook.Reducer({"w": (64, 64)}, hook, options)
    reducer.reduce(100 * batch(0, 64, 64))
    for step in range(1, 11):
        gradient = batch(step, 64, 64)
        usual_norm = gradient.norm()
        reducer.reduce(gradient)
        assert (gradient.norm() > 5 * usual_norm) == lasts


@on_ranks(2)
def test_adapters_are_too_thin_for_low_ranks_and_not_for_quantize():
    def saving(hook, options):
        reducer = gradhook.Reducer({"a": (8, 768), "b": (2304, 8)}, hook, options)
        reducer.reduce(batch(0, 8 * (768 + 2304)))
        return reducer.stats()["dense_bytes"] / reducer.stats()["link_bytes"]

    assert saving("powersgd", POWERSGD | {"matrix_approximation_rank": 4}) == 1
    assert saving("powersgd-quantized", {}) == pytest.approx(saving("quantize", {}), rel=0.05)
    assert saving("quantize", {}) > 7
