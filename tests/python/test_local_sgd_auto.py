"""`every="auto"`, on a link and a clock that the tests make up."""

import itertools
import logging
import random
import types

import gradhook
import pytest
import ranks
import torch
import torch.distributed as dist
from gradhook._local_sgd import _pacer
from gradhook._local_sgd._pace_choice import Link, PaceChoice
from gradhook._local_sgd._round_reducer import RoundSession, Traffic
from gradhook._local_sgd._schedule import Pace
from local_steps import Walk, adamw, network, through_a_file, train, zeroed
from ranks import assert_same_on_all_ranks, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

LINKS = [
    Link(latency, transfer)
    for latency, transfer in itertools.product([0, 0.1, 0.9, 3, 12], [0, 0.5, 5.3, 21, 53, 400])
]


@pytest.mark.parametrize("link", LINKS, ids=str)
def test_a_streamed_pace_waits_for_no_link_and_is_not_much_longer_than_it_needs(link):
    for choice in (PaceChoice(slices, streams=True) for slices in (12, 24, 60)):
        every, fragments = choice.best_pace(link)
        assert every % fragments == 0 and choice.exchange(link, fragments) <= every / fragments
        assert every <= max(4, 2.5 * (link.transfer + 4 * link.latency))


def test_rounds_that_block_grow_more_slowly_than_their_exchange():
    lengths = [
        PaceChoice(1, False).best_pace(Link(0, transfer)).every for transfer in (0, 4, 16, 64)
    ]
    assert lengths[0] == 4 and all(a < b < 3 * a for a, b in itertools.pairwise(lengths[1:]))


@pytest.mark.parametrize("streams", [True, False])
def test_noise_in_the_timings_makes_no_swing(streams):
    draw = random.Random(0)
    for link in LINKS:
        choice = PaceChoice(60 if streams else 1, streams)
        paces = [choice.next_pace(None, link)]
        for _ in range(100):
            seen = Link(*(each * draw.uniform(0.88, 1.12) for each in link))
            if (pace := choice.next_pace(paces[-1], seen)) != paces[-1]:
                paces.append(pace)
        assert len(paces) <= 2, (link, paces)


class MadeUp:
    """A step takes a second. Each rank sees the link's time with noise of its own."""

    def __init__(self, **settings):
        self.now, self.transfer, self.draw = 0.0, 5.0, random.Random(dist.get_rank())
        _pacer.time = types.SimpleNamespace(perf_counter=lambda: self.now)
        RoundSession.last_traffic = lambda _: self.traffic()
        self.model = zeroed(torch.float32)
        self.walk, self.steps = Walk(self.model), 0
        self.sync = gradhook.LocalSGD(self.model, self.walk, "dense", every="auto", **settings)

    def traffic(self):
        share = len(self.sync._rounds._weights.slices) / self.sync._schedule.slices
        return Traffic(self.transfer * share * self.draw.uniform(0.9, 1.1), messages=2)

    def train(self, steps, transfer):
        """Returns the round's length after each step."""
        self.transfer, lengths = transfer, []
        for step in range(steps):
            # As for an evaluation.
            self.now += 50 if step % 40 == 30 else 1
            self.walk.step()
            self.sync.step()
            lengths.append(self.sync.every)
        self.steps += steps
        return lengths

    def assert_no_progress_is_lost(self):
        self.sync.synchronize()
        steps = ranks.gathered(self.steps)
        for weight in self.model.parameters():
            assert weight.eq((steps[0] + 2 * steps[1]) / 8).all()


@on_ranks(2)
def test_all_ranks_follow_a_link_that_slows_and_recovers():
    logging.getLogger("gradhook").setLevel(logging.INFO)
    logged, job = ranks.warnings(), MadeUp()
    phases = [job.train(130, transfer) for transfer in (5, 50, 5)]
    assert_same_on_all_ranks(phases)
    for lengths, transfer in zip(phases, (5, 50, 5), strict=True):
        (settled,) = set(lengths[50:])
        assert transfer < settled < 1.7 * transfer
    assert len(list(itertools.groupby(itertools.chain(*phases)))) <= 5
    assert ("every=60, stream=True, overlap=5" in logged()) == (dist.get_rank() == 0)
    job.assert_no_progress_is_lost()


@on_ranks(2)
def test_no_progress_is_lost_when_the_pace_changes_how_much_of_a_result_is_taken():
    job = MadeUp()
    for pace in [Pace(8), Pace(12, 12), Pace(16, 2), Pace(4, 4), Pace(16, 2), Pace(6, 3)]:
        job.sync._rounds._pacer.update_pace = lambda pace=pace: setattr(
            job.sync._schedule, "pace", pace
        )
        job.train(35, 5)
        assert job.sync.every == pace.every
    assert len(job.sync.state_dict()["sent"]) == len(job.sync.state_dict()["change"])
    job.assert_no_progress_is_lost()


@on_ranks(2)
def test_an_exchange_counts_until_the_last_rank_has_its_result():
    job, turns = MadeUp(), itertools.count(dist.get_rank())
    RoundSession.last_traffic = lambda _: Traffic(
        job.traffic().seconds * (1 if next(turns) % 2 else 0.5), messages=2
    )
    assert job.train(100, 25)[-1] > 25


@on_ranks(2)
def test_with_no_hook_named_only_automatic_rounds_take_two_bits_and_a_residual():
    # With a clock that stands still, the pace never changes.
    _pacer.time = types.SimpleNamespace(perf_counter=lambda: 0.0)

    def trained(*hook, **settings):
        model = network()
        optimizer = adamw(model)
        sync = gradhook.LocalSGD(model, optimizer, *hook, **settings)
        train(model, optimizer, sync, range(3))
        sync.synchronize()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    two_bits = {"format": "int2", "use_error_feedback": True}
    default = trained(every="auto")
    assert default.equal(trained("quantize", two_bits, every="auto"))
    assert not default.equal(trained("quantize", every="auto"))
    for settings in ({"every": 2}, {"every": "auto", "momentum": 0.5}):
        assert trained(**settings).equal(trained("quantize", **settings))
    given = {"every": "auto", "options": {"format": "int8"}}
    assert trained(**given).equal(trained("quantize", **given))


@on_ranks(2)
def test_a_rank_that_has_stopped_takes_part_in_changes_of_pace():
    for stream in (True, False):
        job = MadeUp(stream=stream)
        job.train(40, 0.1)
        assert job.sync.every == 4
        job.transfer = 30
        job.train(70 * dist.get_rank(), 30)
        job.assert_no_progress_is_lost()
        assert_same_on_all_ranks(job.sync.every)
        assert job.sync.every >= 30


@on_ranks(2)
def test_a_checkpoint_keeps_the_pace():
    job = MadeUp()
    job.train(27, 20)
    state, every = through_a_file(job.sync.state_dict()), job.sync.every
    resumed = MadeUp()
    assert resumed.sync.every != every
    resumed.sync.load_state_dict(state)
    resumed.steps = job.steps
    assert resumed.train(3, 20) == [every] * 3
    resumed.assert_no_progress_is_lost()


@on_ranks(4)
def test_ranks_that_step_together_choose_alike_though_their_groups_links_differ():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within"))
    across, within = mesh.get_group("across"), mesh.get_group("within")
    RoundSession.last_traffic = lambda _: Traffic(0.05 if within.rank() else 1e-5, messages=2)
    for split in ({}, {"tensor_group": within, "copies": ["*"]}):
        model = network()
        trained = model if split else DistributedDataParallel(model, process_group=within)
        optimizer = adamw(model)
        sync = gradhook.LocalSGD(model, optimizer, "dense", every="auto", group=across, **split)
        train(trained, optimizer, sync, range(12))
        sync.synchronize()
        assert_same_on_all_ranks([sync.every, model.state_dict()])

    late = DistributedDataParallel(model, process_group=within)
    with pytest.raises(gradhook.UsageError, match="before you make LocalSGD"):
        train(late, optimizer, sync, [0])
