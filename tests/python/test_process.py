"""gradhook shares its process with signal handlers, forks and later jobs."""

import contextlib
import datetime
import gc
import os
import signal
import threading
import time
import weakref

import gradhook
import pytest
import torch
import torch.distributed as dist
from models import backward, batch, ddp_mlp
from ranks import assert_same_on_all_ranks, on_ranks, run

SHAPES = {"w": (32, 32)}


@on_ranks(2)
def test_a_signal_handler_gets_stats_or_a_refusal_while_a_call_waits(tmp_path):
    reducer, seen = gradhook.Reducer(SHAPES, "topk"), []

    def handle(*_):
        seen.append(reducer.stats()["steps"])
        for call in [
            reducer.state_dict,
            lambda: reducer.save(tmp_path),
            lambda: reducer.set_epoch(1),
            lambda: reducer.set_value("x", 1),
            lambda: reducer.reduce(torch.ones(1024)),
            lambda: reducer.reduce(torch.ones(1024), async_op=True),
        ]:
            with pytest.raises(gradhook.UsageError, match="signal handler"):
                call()
        dist.barrier()

    signal.signal(signal.SIGALRM, handle)
    for call in [lambda: reducer.reduce(batch(0, 1024)), lambda: reducer.save(tmp_path)]:
        if dist.get_rank() == 0:
            signal.setitimer(signal.ITIMER_REAL, 2)
        else:
            dist.barrier()
        call()
    assert seen == [[0, 1], []][dist.get_rank()]


@pytest.mark.parametrize("keywords", [{}, {"static_graph": True}])
@on_ranks(2)
def test_a_hook_that_has_failed_is_freed(tmp_path, keywords):
    config = tmp_path / f"{dist.get_rank()}.toml"
    config.write_text('[hook]\nuse = "topk"\n[limits]\nops_per_bucket = 1\n')

    def fail():
        model = ddp_mlp(**keywords)
        hook = gradhook.register(model, config)
        for _ in range(2):
            with pytest.raises(gradhook.HookError):
                backward(model, 0)
        return weakref.ref(hook._session)

    hook = fail()
    gc.collect()
    assert hook() is None
    assert not [thread for thread in threading.enumerate() if "gradhook" in thread.name]


@on_ranks(2)
def test_a_hook_that_was_interrupted_is_freed_once_gloo_has_let_go():
    reducer = gradhook.Reducer(SHAPES, "dense")
    link = weakref.ref(reducer._session.workers._links[0])
    if dist.get_rank() == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 1)
        with pytest.raises(KeyboardInterrupt):
            reducer.reduce(torch.ones(1024))
    dist.barrier()
    del reducer
    for _ in range(2):
        gc.collect()
        dist.barrier()
        gradhook.Reducer(SHAPES, "dense")
    assert link() is None


def wait_for_a_slow_rank():
    model = ddp_mlp()
    gradhook.register(model, "dense")
    dist.group.WORLD._get_backend(torch.device("cpu"))._set_default_timeout(
        datetime.timedelta(seconds=60)
    )
    time.sleep(5 * dist.get_rank())
    assert_same_on_all_ranks(backward(model, 0))


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this PyTorch's Gloo keeps its first timeout")
def test_a_timeout_that_is_raised_later_is_honoured():
    run(2, wait_for_a_slow_rank, timeout=4)


@on_ranks(2)
def test_a_forked_worker_does_not_hide_that_its_rank_has_gone():
    reducer = gradhook.Reducer(SHAPES, "dense")
    if dist.get_rank() == 1:
        if (worker := os.fork()) == 0:
            time.sleep(60)
            os._exit(0)
        del reducer
        dist.barrier()
        os.kill(worker, signal.SIGKILL)
    else:
        start = time.monotonic()
        with contextlib.ExitStack() as stack, pytest.raises(gradhook.TransportError):
            stack.callback(dist.barrier)
            reducer.reduce(torch.ones(1024))
        assert time.monotonic() - start < 30
