"""Runs a function on several ranks, each a fresh process."""

import datetime
import functools
import importlib
import logging.handlers
import multiprocessing.forkserver
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

DEADLINE_SECONDS = 240

processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload(["preloaded"])


def start(function, *arguments):
    """Calls it in a new process."""
    with pytest.MonkeyPatch.context() as patch:
        # The server that forks it finds modules only in its working directory.
        patch.chdir(Path(__file__).parent)
        multiprocessing.forkserver.ensure_running()
    process = processes.Process(target=function, args=arguments)
    process.start()
    return process


def run(world_size, function, /, *arguments, timeout=120, **keywords):
    """Returns each rank's result."""
    with tempfile.TemporaryDirectory() as folder:
        call = (function.__module__, function.__name__, arguments, keywords)
        workers = [
            start(_work, rank, world_size, folder, timeout, call) for rank in range(world_size)
        ]
        deadline = time.monotonic() + DEADLINE_SECONDS
        for worker in workers:
            worker.join(max(0, deadline - time.monotonic()))
            worker.kill()
        outcomes = [_outcome(folder, rank, worker) for rank, worker in enumerate(workers)]
    failures = [f"rank {rank}: {text}" for rank, (ok, text) in enumerate(outcomes) if not ok]
    assert not failures, "\n".join(failures)
    return [result for _, result in outcomes]


def on_ranks(world_size):
    """Makes a test's body run on every rank."""

    def decorate(body):
        @functools.wraps(body)
        def test(**fixtures):
            run(world_size, body, **fixtures)

        return test

    return decorate


def gathered(value, group=None):
    values = [None] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group=group)
    return values


def assert_same_on_all_ranks(value, group=None):
    first, *others = gathered(value, group)
    for other in others:
        if isinstance(value, str):
            assert other == first
        else:
            torch.testing.assert_close(other, first, rtol=0, atol=0)


def warnings():
    """Returns a function that gives all that gradhook has logged since."""
    handler = logging.handlers.BufferingHandler(100)
    logging.getLogger("gradhook").addHandler(handler)
    return lambda: " ".join(record.getMessage() for record in handler.buffer)


def _work(rank, world_size, folder, timeout, call):
    module, name, arguments, keywords = call
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.set_num_threads(1)
        dist.init_process_group(
            "gloo",
            init_method=f"file://{folder}/store",
            rank=rank,
            world_size=world_size,
            timeout=datetime.timedelta(seconds=timeout),
        )
        function = getattr(importlib.import_module(module), name)
        outcome = (True, getattr(function, "__wrapped__", function)(*arguments, **keywords))
    except BaseException:
        outcome = (False, traceback.format_exc())
    with open(f"{folder}/{rank}", "wb") as file:
        pickle.dump(outcome, file)
    os._exit(0)


def _outcome(folder, rank, worker):
    try:
        with open(f"{folder}/{rank}", "rb") as file:
            return pickle.load(file)
    except FileNotFoundError:
        return False, f"it hung or crashed, with the exit code {worker.exitcode}"
