import copy
import gc
import io
import logging
import threading

import gradhook
import pytest
import torch
import torch.distributed as dist
from gradhook._comm._link import Link
from gradhook._torch_compat import store_of
from models import (
    CONSERVING_DGC,
    POWERSGD,
    backward,
    batch,
    ddp_mlp,
    exact_mean,
    mean_residuals,
    mlp,
    relative_error,
    total,
    unheld,
)
from ranks import assert_same_on_all_ranks, on_ranks
from scenarios import SCENARIOS, STEPS

NO_COMPLEX = pytest.mark.skipif(
    torch.__version__ < "2.9", reason="this PyTorch's DDP takes no complex parameters over Gloo"
)
CASES = [pytest.param(name, marks=NO_COMPLEX) if "complex" in name else name for name in SCENARIOS]


def run_with(name, hook, options=None):
    hooks = []
    results = SCENARIOS[name](lambda model: hooks.append(gradhook.register(model, hook, options)))
    return results, hooks[0]


@pytest.mark.parametrize("name", CASES)
@on_ranks(2)
def test_dense_gives_the_gradients_of_ddp_without_a_hook(name):
    expected = SCENARIOS[name](lambda model: None)
    actual, hook = run_with(name, "dense")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert hook.stats()["steps"] == STEPS


@pytest.mark.parametrize("name", CASES)
@on_ranks(2)
def test_compression_loses_nothing_and_ranks_agree(name):
    expected = total(SCENARIOS[name](lambda model: None))
    # The output is rounded to the model's dtype.
    tolerance = {"float16": 1e-3, "bfloat16": 8e-3}.get(name, 1e-5)
    for policy, options in [("powersgd", POWERSGD), ("dgc", CONSERVING_DGC)]:
        actual, hook = run_with(name, policy, options)
        assert_same_on_all_ranks(actual)
        residuals = mean_residuals(hook)
        if name == "complex_parameters":
            residuals = {key: torch.view_as_complex(value) for key, value in residuals.items()}
        for key, sent in total([*actual, residuals]).items():
            assert sent.numel() == 0 or relative_error(sent, expected[key]) < tolerance, key
        if name != "complex_parameters":
            assert hook.stats()["sent_bytes"] < hook.stats()["dense_bytes"] / 1.9


@on_ranks(3)
def test_a_sub_group_averages_among_its_own_ranks():
    groups = [dist.new_group([0, 2]), dist.new_group([1])]
    group = groups[dist.get_rank() % 2]
    model, plain = ddp_mlp(process_group=group), ddp_mlp(process_group=group)
    hook = gradhook.register(model, "dense")
    for step in range(3):
        torch.testing.assert_close(backward(model, step), backward(plain, step), rtol=0, atol=0)
    assert hook.stats()["steps"] == 3


@on_ranks(1)
def test_one_rank_compresses_too():
    model = ddp_mlp()
    gradhook.register(model, "powersgd", POWERSGD)
    assert torch.linalg.matrix_rank(backward(model, 0)["0.weight"]) == 2


@on_ranks(2)
def test_random_generators_are_left_alone():
    model = ddp_mlp()
    before = torch.get_rng_state()
    gradhook.register(model, "powersgd", POWERSGD | {"warm_start": False})
    backward(model, 0)
    assert torch.equal(torch.get_rng_state(), before)


@on_ranks(2)
def test_backward_goes_on_while_a_bucket_waits_for_a_peer():
    model, store = ddp_mlp(6), store_of(dist.group.WORLD)
    gradhook.register(model, "dense")
    backward(model, 0)
    backward(model, 1)
    loss = model(batch(2)).sum()
    if dist.get_rank() == 0:
        model.module[0].weight.register_hook(lambda _: store.set("reached the first layer", "1"))
    else:
        store.wait(["reached the first layer"])
    loss.backward()
    assert_same_on_all_ranks(model.module[0].weight.grad)


@on_ranks(2)
def test_the_next_bucket_runs_while_one_waits(tmp_path):
    model = ddp_mlp(2, find_unused_parameters=True)
    hook = gradhook.register(model, unheld("dense", tmp_path))
    backward(model, 0)
    all_to_all, both_in_flight, calls = Link.all_to_all, threading.Barrier(2), []

    def meet_first(link, send, receive):
        is_header = send[1] < 200
        if not is_header:
            calls.append(threading.current_thread())
            if len(calls) <= 2:
                both_in_flight.wait(30)
        all_to_all(link, send, receive)

    Link.all_to_all = meet_first
    torch.testing.assert_close(backward(model, 1), exact_mean(1, layers=2))
    assert len(set(calls)) == 2 and hook.stats()["steps"] == 2


@on_ranks(2)
def test_stats_count_bytes_and_time():
    model = ddp_mlp()
    hook = gradhook.register(model, "powersgd", POWERSGD, exclude=["4.*"])
    for step in range(4):
        backward(model, step)
    stats = hook.stats()
    assert stats["dense_bytes"] == 4 * 4 * 3 * (32 * 32 + 32)
    assert stats["sent_bytes"] == stats["received_bytes"] == 4 * 4 * (2 * 128 + 32 * 32 + 3 * 32)
    assert 0 < stats["control_bytes"] < 1000
    assert all(seconds > 0 for seconds in stats["seconds"].values())
    assert stats["metrics"]["compression_rate"] == (32 * 32 + 32) / (128 + 32)


@on_ranks(2)
def test_a_log_handler_may_call_the_hook():
    model, lines = ddp_mlp(), []
    hook = gradhook.register(model, "powersgd", POWERSGD)
    handler = logging.Handler()
    handler.emit = lambda record: lines.append((record.getMessage(), hook.stats()))
    logging.getLogger("gradhook").addHandler(handler)
    logging.getLogger("gradhook").setLevel(logging.INFO)
    backward(model, 0)
    backward(model, 1)
    assert any("times fewer" in line for line, _ in lines)


@on_ranks(2)
def test_a_copy_of_the_model_averages_plainly():
    model = ddp_mlp(find_unused_parameters=True)
    hook = gradhook.register(model, "powersgd", POWERSGD)
    backward(model, 0)
    torch.save(model, io.BytesIO())
    torch.testing.assert_close(backward(copy.deepcopy(model), 1), exact_mean(1))
    assert hook.stats()["steps"] == 1


@on_ranks(2)
def test_the_model_keeps_its_hook_and_takes_its_threads_along():
    model = ddp_mlp()
    gradhook.register(model, "powersgd", POWERSGD)
    gc.collect()
    assert torch.linalg.matrix_rank(backward(model, 0)["0.weight"]) == 2
    assert threading.active_count() > 1
    del model
    gc.collect()
    assert threading.active_count() == 1


@on_ranks(2)
def test_a_parameter_frozen_after_wrapping_is_still_averaged():
    module = mlp()
    model = torch.nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
    module[0].requires_grad_(False)
    gradhook.register(model, "powersgd", POWERSGD)
    actual, expected = backward(model, 0), exact_mean(0)
    torch.testing.assert_close(actual["4.weight"], expected["4.weight"])
