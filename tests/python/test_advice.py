"""What docs/choosing-a-hook.md says of clipping and LoRA."""

import gradhook
import pytest
from models import POWERSGD, batch
from ranks import on_ranks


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
