"""`rejoin` with no torchft: the trainer makes each new group."""

import datetime
import os
import signal
import time

import gradhook
import pytest
import torch
import torch.distributed as dist
from gradhook._comm import _link
from local_steps import NESTEROV, adamw, assert_identical, inner_step, network, start, train
from models import batch
from ranks import assert_same_on_all_ranks, gathered, on_ranks, warnings

SHAPES = {"fc.weight": (40, 64), "fc.bias": (40,)}
LOW_RANK = {"matrix_approximation_rank": 2, "start_powerSGD_iter": 0}


def step(reducer, number):
    flat = batch(number, 2600)
    reducer.reduce(flat)
    return flat


def slots(state):
    return {key: value for key, value in state.items() if torch.is_tensor(value)}


def die_at(collectives):
    """This rank's links break after so many more, as if it had been killed."""
    run, left = _link.Link._run, iter(range(collectives))

    def mortal(link, *arguments):
        if next(left, None) is None:
            _link.Link._run = run
            link.abort()
        run(link, *arguments)

    _link.Link._run = mortal
    return lambda: setattr(_link.Link, "_run", run)


@pytest.mark.parametrize("async_op", [False, True])
@on_ranks(3)
def test_a_reducer_goes_on_after_a_failure_with_its_state_and_a_newcomer_catches_up(async_op):
    def make(seed, **keywords):
        model = network(seed)
        reducer = gradhook.Reducer(SHAPES, "powersgd-quantized", LOW_RANK, elastic=True, **keywords)
        return model, adamw(model), reducer

    rank, (model, optimizer, reducer) = dist.get_rank(), make(0, group=dist.group.WORLD)
    for number in range(3):
        step(reducer, number)
    model(torch.ones(32)).backward()
    optimizer.step()
    before = slots(reducer.state_dict())
    if rank == 0:
        die_at(2)
    with pytest.raises(gradhook.TransportError):
        handle = reducer.reduce(batch(3, 2600), async_op=async_op)
        handle.wait()
    if rank == 0:
        model, optimizer, reducer = make(1)
        with pytest.raises(gradhook.UsageError, match="call rejoin"):
            step(reducer, 3)

    assert reducer.rejoin(state=[model, optimizer]) == (rank, [0, 1, 2], 1, [0])
    zeros = {"fc.weight/residual": torch.zeros(40, 64)}
    assert_identical(slots(reducer.state_dict()), before | (zeros if rank == 0 else {}))
    assert before["fc.weight/residual"].any() and reducer.stats()["steps"] == 3
    assert_same_on_all_ranks([model.state_dict(), optimizer.state_dict()["state"]])
    assert_same_on_all_ranks(step(reducer, 3))
    assert reducer.rejoin(state=[model, optimizer]).behind == []


@on_ranks(3)
def test_the_default_group_may_be_destroyed_and_made_anew(tmp_path):
    rank, (model, optimizer, sync) = dist.get_rank(), start("quantize", every=2)
    train(model, optimizer, sync, range(4))
    if rank == 0:
        return
    with pytest.raises(gradhook.TransportError):
        train(model, optimizer, sync, range(4, 6))
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank - 1, world_size=2)
    sync.rejoin()
    train(model, optimizer, sync, range(6, 9))
    sync.synchronize()
    assert_same_on_all_ranks(model.state_dict())

    # It is a job of two like any other.
    saved, resumed = sync.state_dict(), start("quantize", every=2)
    resumed[2].load_state_dict(saved)
    assert_identical(resumed[0].state_dict(), model.state_dict())
    assert resumed[2].steps == sync.steps == 8


@pytest.mark.parametrize(
    "settings",
    [{}, NESTEROV, {"overlap": 2}, {"stream": True}, {"stream": True, "overlap": 2}],
    ids=str,
)
@on_ranks(3)
def test_a_round_that_fails_at_any_collective_loses_no_survivors_progress(settings):
    """With steps that add up exactly, the weights say whose steps have counted."""
    rank, hook = dist.get_rank(), "dense"

    class Walk(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight += 3

    def make(value, **more):
        model = torch.nn.Linear(50, 7)
        for weight in model.parameters():
            torch.nn.init.constant_(weight, value)
        optimizer = Walk(model.parameters(), {})
        return (
            model,
            optimizer,
            gradhook.LocalSGD(model, optimizer, hook, every=4, **settings, **more),
        )

    survivors = dist.new_group([0, 1])
    for collectives in range(100):
        (model, optimizer, sync), taken, has_failed = make(0), 0, False
        revive = lambda: None  # noqa: E731
        try:
            while taken < 12:
                if taken == 4 and rank == 2:
                    revive = die_at(collectives)
                optimizer.step()
                taken += 1
                sync.step()
        except gradhook.TransportError:
            has_failed = True
        revive()
        if rank < 2:
            behind = sync.rejoin(survivors).behind
            sync.synchronize()
            assert_same_on_all_ranks(model.state_dict(), survivors)
            # One that is behind loses the steps since its last round.
            least, most = min(gathered(taken, survivors)), max(gathered(taken, survivors))
            low, high = (3 * (least - 4 * len(behind)) - 1e-3, 3 * most + 1e-3)
            assert "lr" in settings or low <= model.weight.min() <= model.weight.max() <= high
        else:
            model, optimizer, sync = make(-5, elastic=True)
        assert sync.rejoin().behind == [2]
        state = sync.state_dict()
        assert_same_on_all_ranks(
            [model.state_dict(), state["shared"], state["velocity"], sync.steps]
        )
        if not any(gathered(has_failed)):
            break
    assert 3 < collectives < 99


@on_ranks(2)
def test_a_newcomer_gets_frozen_tensors_and_buffers_and_is_not_sent_what_it_has():
    def make(seed, **keywords):
        model = network(seed, has_norm=True)
        model[3].requires_grad_(False)
        model.register_buffer("table", torch.arange(2.0**18), persistent=False)
        return start("quantize", model=model, every=3, stream=True, **keywords)

    model, optimizer, sync = make(0)
    train(model, optimizer, sync, range(7))
    if dist.get_rank() == 0:
        model, optimizer, sync = make(1, elastic=True)
    sizes, send = [], _link.Link.send
    _link.Link.send = lambda link, data, size, *to: [
        sizes.append(size),
        send(link, data, size, *to),
    ]
    _link._PART_BYTES = 1000
    sync.rejoin(state=[optimizer])
    assert 5000 < sizes[0] < model.table.nbytes / 10 and sync.steps == 7
    assert_same_on_all_ranks([model[3].weight, model[1].num_batches_tracked])
    assert_same_on_all_ranks(optimizer.state_dict()["state"])
    train(model, optimizer, sync, range(7, 12))
    sync.synchronize()
    assert_same_on_all_ranks(model.state_dict())


@on_ranks(3)
def test_a_newcomer_that_differs_is_refused_by_name_and_the_others_go_on():
    logged, others = warnings(), dist.new_group([1, 2])
    model, optimizer, sync = start("quantize", every=2)
    train(model, optimizer, sync, range(2))
    for hook, keywords, state, words in [
        ("quantize", {"model": network().double()}, [], "float64"),
        ("topk", {}, [], "the hook topk"),
        ("quantize", {"options": {"block_size": 64}}, [], "the option `block_size`"),
        ("quantize", {"momentum": 0.5}, [], "for momentum"),
        ("quantize", {}, [optimizer], r"for state=, rank 0 has \[AdamW\]"),
        ("quantize", {}, optimizer, "state must be a list"),
    ]:
        if dist.get_rank() == 0:
            with pytest.raises(gradhook.Error, match=f"rank 0 can't join.*{words}"):
                start(hook, every=2, elastic=True, **keywords)[2].rejoin(state=state)
            continue
        assert sync.rejoin() == (dist.get_rank() - 1, [1, 2], 0, [])
        train(model, optimizer, sync, range(2))
        assert_same_on_all_ranks(model.state_dict(), others)
    assert dist.get_rank() == 0 or logged().count("The others go on") == 6
    with pytest.raises(gradhook.UsageError, match="on the LocalSGD itself"):
        sync.reducer.rejoin()


@on_ranks(2)
def test_a_store_whose_host_is_frozen_gives_an_error():
    rank, seconds = dist.get_rank(), datetime.timedelta(seconds=1)
    host = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False) if rank else None
    port, process = gathered((host and host.port, os.getpid()))[1]
    if rank == 0:
        group = dist.ProcessGroup(dist.TCPStore("127.0.0.1", port, timeout=seconds), 0, 2)
        reducer = gradhook.Reducer(SHAPES, "dense", elastic=True)
        dist.default_pg_timeout = seconds
        os.kill(process, signal.SIGSTOP)
        try:
            with pytest.raises(gradhook.TransportError, match="could not connect"):
                reducer.rejoin(group)
        finally:
            os.kill(process, signal.SIGCONT)
        reducer.rejoin(dist.new_group([0], use_local_synchronization=True))
        assert_identical(step(reducer, 0), batch(0, 2600))
    dist.barrier()


@pytest.mark.parametrize("settings", [{}, {"overlap": 3}, {"stream": True}], ids=str)
@on_ranks(2)
def test_a_slow_replica_takes_fewer_steps_and_counts_for_less(settings):
    """Each rank's clock is set by hand, and says that the second's steps take 2.5 times as long."""
    rank, now = dist.get_rank(), [0.0]
    time.perf_counter = lambda: now[0]
    model, optimizer, sync = start(every=10, uneven=True, **settings)
    marks = []
    while sync.steps < 140:
        inner_step(model, optimizer, len(marks))
        now[0] += [1, 2.5][rank]
        sync.step()
        marks.append(sync.steps)
    sync.synchronize()
    # It takes only steps that end in time, and a streamed one outlasts two fragments.
    expected = [100, 33 if "stream" in settings else 40][rank]
    assert sum(40 < mark <= 140 for mark in marks) == pytest.approx(expected, abs=rank)
    assert sync._rounds._pacer.weight == pytest.approx([2 * 2.5 / 3.5, 2 / 3.5][rank])
    assert_same_on_all_ranks([model.state_dict(), sync.steps, sync.stats()["steps"]])
