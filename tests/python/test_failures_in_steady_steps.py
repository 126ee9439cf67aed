"""In a steady step, ranks launch collectives with no header that could carry an error."""

import threading
import time

import gradhook
import pytest
import torch
import torch.distributed as dist
from gradhook._comm import _link
from gradhook._comm._groups import Timeout
from models import backward, ddp_mlp, unheld
from ranks import assert_same_on_all_ranks, on_ranks

STEADY_STEP = 5
# The group's timeout is 120 seconds.
SOON = 40


def warm_up(model, folder):
    hook = gradhook.register(model, unheld("dense", folder))
    for step in range(STEADY_STEP - 1):
        backward(model, step)
    before = hook.stats()["agreements"]
    backward(model, STEADY_STEP - 1)
    assert hook.stats()["agreements"] == before + 1
    return hook


def refuse_second_bucket(patch):
    session = gradhook._ddp.DdpSession
    describe, calls = session._describe, []

    def describe_or_refuse(*arguments):
        calls.append(None)
        if len(calls) == 2:
            raise gradhook.UsageError("a planted refusal")
        return describe(*arguments)

    patch.setattr(session, "_describe", describe_or_refuse)


@on_ranks(3)
def test_peers_do_not_wait_for_a_rank_that_has_failed_and_lives_on(tmp_path):
    model, is_odd = ddp_mlp(), dist.get_rank() == 1
    warm_up(model, tmp_path)
    started = time.monotonic()
    kind, words = (gradhook.UsageError, "planted") if is_odd else (gradhook.TransportError, "peer")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(kind, match=words):
        if is_odd:
            refuse_second_bucket(patch)
        backward(model, STEADY_STEP)
    assert time.monotonic() - started < SOON
    dist.barrier()


@on_ranks(2)
def test_a_bucket_that_all_ranks_refuse_gives_one_error_and_leaves_the_hook_usable(tmp_path):
    model = ddp_mlp()
    hook = warm_up(model, tmp_path)
    words = f"on ranks 0 and 1 at step {STEADY_STEP}: a planted refusal"
    with pytest.MonkeyPatch.context() as patch:
        refuse_second_bucket(patch)
        with pytest.raises(gradhook.UsageError, match=words) as raised:
            backward(model, STEADY_STEP)
    assert_same_on_all_ranks(str(raised.value))
    hook.save(tmp_path / "saved")


@on_ranks(3)
def test_an_abort_closes_a_link_that_is_in_a_collective():
    whole = _link.connect(dist.group.WORLD, Timeout(dist.group.WORLD))
    part, started = whole.split([0, 1, 2]), time.monotonic()
    data = torch.ones(4)

    def all_reduce(link):
        with pytest.raises(gradhook.TransportError):
            link.all_reduce((data.data_ptr(), 16), "f32", False)

    if dist.get_rank() == 1:
        timer = threading.Timer(0.5, whole.abort)
        timer.start()
        all_reduce(part)
        timer.join()
    dist.barrier()
    if dist.get_rank() != 1:
        all_reduce(part)
    assert time.monotonic() - started < SOON
    dist.barrier()
