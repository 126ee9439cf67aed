"""Hooks that go wrong under DDP. Every rank ends with the same error, or with the exact mean."""

import gradhook
import pytest
import torch
import torch.distributed as dist
from models import backward, ddp_mlp, exact_mean
from ranks import assert_same_on_all_ranks, on_ranks

LIMITS = "guest_seconds = 1\nguest_memory_bytes = 16_000_000\ntensor_bytes = 16_000_000"
FAULTS = [
    ("endless_loop", "before_collectives", "guest_seconds"),
    ("recursion", "before_collectives", "stack"),
    ("panic", "begin_step", "on purpose"),
    ("memory_hog", "before_collectives", "guest_memory_bytes"),
    ("tensor_hog", "before_collectives", "tensor_bytes"),
    ("log_flood", "before_collectives", "log_bytes"),
    ("bad_handle", "before_collectives", "handle"),
    ("bad_shape", "before_collectives", r"matmul.*\[2, 3\]"),
    ("bad_index", "after_collectives", "index out of range"),
    ("trap", "before_collectives", "rank 1"),
    ("trap", "after_collectives", "rank 1"),
    ("trap", "after_read", "rank 1"),
    ("different_collective", "before_collectives", "all-gather"),
    ("different_count", "before_collectives", "5 f32"),
    ("different_dtype", "before_collectives", "4 i32"),
    ("drift", "after_collectives", "another result"),
]


def attach(model, folder, hooks, on_failure, **options):
    config = folder / f"{dist.get_rank()}.toml"
    hook = f"use = '{hooks}/misbehaving.wasm'\ncheck_every = 2"
    config.write_text(f"[hook]\n{hook}\n[limits]\n{LIMITS}")
    # The gain tells the hook's result from the host's.
    options = {"rank": 1, "step": 2, "gain": 2} | options
    return gradhook.register(model, config, options, on_failure=on_failure)


@pytest.mark.parametrize("fault, when, words", FAULTS)
@on_ranks(2)
def test_all_ranks_fail_or_fall_back_together(fault, when, words, tmp_path, test_hooks):
    model = ddp_mlp()
    hook = attach(model, tmp_path, test_hooks, "raise", fault=fault, when=when)
    backward(model, 0)
    backward(model, 1)
    with pytest.raises(gradhook.HookError, match=words) as raised:
        backward(model, 2)
    assert_same_on_all_ranks(str(raised.value))
    for call in [lambda: backward(model, 3), lambda: hook.save(tmp_path / "saved")]:
        with pytest.raises(gradhook.HookError, match=words):
            call()

    model = ddp_mlp()
    attach(model, tmp_path, test_hooks, "dense", fault=fault, when=when)
    for step in range(4):
        expected = {name: mean * (2 if step < 2 else 1) for name, mean in exact_mean(step).items()}
        torch.testing.assert_close(backward(model, step), expected)


@pytest.mark.parametrize("keyword", ["static_graph", "find_unused_parameters"])
@on_ranks(2)
def test_a_failure_in_the_first_step_keeps_its_class(keyword, tmp_path, test_hooks):
    model = ddp_mlp(**{keyword: True})
    attach(model, tmp_path, test_hooks, "raise", fault="panic", step=0)
    with pytest.raises(gradhook.HookError, match="on purpose"):
        backward(model, 0)


@on_ranks(2)
def test_a_forbidden_import_is_refused_before_training(test_hooks):
    with pytest.raises(gradhook.HookFileError, match="import") as raised:
        gradhook.register(ddp_model := ddp_mlp(), test_hooks / "forbidden_import.wasm")
    assert_same_on_all_ranks(str(raised.value))
    torch.testing.assert_close(backward(ddp_model, 0), exact_mean(0))
