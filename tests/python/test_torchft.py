"""Replicas that are killed, frozen and started under the real torchft."""

import gc
import itertools
import os
import random
import signal
import statistics
import time
from pathlib import Path

import gradhook
import gradhook.torchft
import numpy
import pytest
import torch
import torch.distributed as dist
from gradhook._comm._link import Link
from gradhook._common._tensors import digest
from gradhook._torch_compat import local
from local_steps import adamw, network
from replicas import threads_and_descriptors, wait_until, with_a_lighthouse
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

EVERY = 6
HOOKS = {
    "quantize": {},
    "powersgd-quantized": {"matrix_approximation_rank": 2, "start_powerSGD_iter": 0},
    "sparseloco": {},
}


def fingerprint(tensors):
    return digest(torch.cat([local(each).detach().flatten() for each in tensors]))


def backward(model, member, step):
    generator = torch.Generator().manual_seed(hash((member.number, member.rank, step)) % 2**32)
    inputs = torch.randn(16, 32, generator=generator)
    model.zero_grad()
    loss = (model(inputs) - inputs[:, :1]).square().mean()
    loss.backward()
    # The replicas of a test share few cores.
    time.sleep(0.005)
    return loss.item()


def prepare(member, heals=False, make=network, **settings):
    """Each replica starts from weights of its own."""

    def state():
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def load(saved):
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])

    if heals:
        settings |= {"state_dict": state, "load_state_dict": load}
    manager, model = member.manager(**settings), make(member.number)
    if member.ranks > 1:
        fully_shard(model, mesh=init_device_mesh("cpu", (member.ranks,)))
    optimizer = adamw(model)
    return manager, model, optimizer


class Accident:
    """Sends this process a signal at one point of its third round, or third step."""

    def __init__(self, member, manager, plan):
        self._member, self._points, self.is_near = member, itertools.count(), False
        self._point, self._signal = plan or (None, None)
        for owner, name in [(Link, "_run"), (manager, "start_quorum"), (manager, "should_commit")]:
            setattr(owner, name, self._around(getattr(owner, name)))

    def _around(self, call):
        def wrapped(*arguments):
            self.pass_point()
            outcome = call(*arguments)
            if call.__name__ == "should_commit":
                self.pass_point()
            return outcome

        return wrapped

    def pass_point(self):
        if self.is_near and next(self._points) == self._point:
            self._member.note(accident=True)
            os.kill(os.getpid(), self._signal)

    def end(self):
        if self.is_near:
            self.is_near = False
            self._member.note(points=next(self._points))


def note_step(member, manager, sync, steps_with_none_lost, shared, loss):
    member.note(
        steps=sync.steps,
        lost=steps_with_none_lost - sync.steps,
        members=sync._session.rank_info.world_size,
        commit=(sync._quorums._joined_id, manager.current_step()),
        shared=fingerprint(shared),
        loss=loss,
    )


def train_locally(member, hook="quantize", plan=None, manager={}, watch=None, **keywords):  # noqa: B006
    manager, model, optimizer = prepare(member, **manager)
    keywords = {"every": EVERY, "options": HOOKS.get(hook)} | keywords
    sync = gradhook.torchft.LocalSGD(manager, model, optimizer, hook, **keywords)
    accident, first = Accident(member, manager, plan), sync.steps
    for own_steps in itertools.count(1):
        if not member.goes_on(sync.steps):
            break
        if sync.steps >= first + 3 * EVERY:
            accident.end()
        elif sync.steps >= first + 2 * EVERY:
            accident.is_near = True
        loss = backward(model, member, own_steps)
        optimizer.step()
        sync.step()
        note_step(
            member,
            manager,
            sync,
            first + own_steps,
            sync._rounds._weights.common()["shared"].values(),
            loss,
        )
        if watch:
            watch(member, own_steps)
    sync.synchronize()
    member.note(weights=fingerprint(model.parameters()), rounds=sync.stats()["steps"])


def train_in_step(member, hook="quantize", plan=None, manager={}, options=None):  # noqa: B006
    manager, model, optimizer = prepare(member, **manager)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    sync = gradhook.torchft.DataParallel(
        manager, model, optimizer, hook, options or HOOKS.get(hook), state=[schedule]
    )
    accident, first = Accident(member, manager, plan), sync.steps
    for own_steps in itertools.count(1):
        if not member.goes_on(sync.steps):
            break
        accident.end()
        accident.is_near = own_steps == 3
        loss = backward(model, member, own_steps)
        if sync.reduce():
            optimizer.step()
            schedule.step()
        note_step(member, manager, sync, first + own_steps, model.parameters(), loss)
    member.note(weights=fingerprint(model.parameters()), rounds=sync.steps)


def assert_equal_after_every_commit(job, rank=0):
    seen = {}
    for replica in job.replicas:
        for note in replica.notes(rank):
            if "commit" in note:
                seen.setdefault(tuple(note["commit"]), []).append(note["shared"])
    assert all(len(set(each)) == 1 for each in seen.values())
    assert sum(len(each) > 1 for each in seen.values()) >= 5


def finish_alike(job, replicas):
    first, *others = job.finish(replicas)
    assert all("weights" in each for each in first), first
    assert all(other == first for other in others), (first, others)
    for rank in range(len(first)):
        assert_equal_after_every_commit(job, rank)


def lose_one_at_every_point(job, work, most_lost, ranks=1, **keywords):
    def start(**more):
        return job.start(work, ranks=ranks, **keywords, **more)

    survivors = [start(), start()]
    survivors[0].goes_on(2)
    probe = start()
    points = wait_until(lambda: probe.latest("points"), "a round's points are counted")
    probe.kill()
    assert points >= 5
    for point, fate in itertools.product(range(points), [signal.SIGKILL, signal.SIGSTOP]):
        survivors[0].goes_on(2)
        victim = start(plan=(point, fate))
        wait_until(lambda: victim.notes(), "a newcomer trains")  # noqa: B023
        before = [each.latest("lost") for each in survivors]
        # A round with no measurement has fewer points.
        wait_until(lambda: victim.latest("accident") or victim.latest("points"), "it is hit")  # noqa: B023
        victim.signal(fate)
        for survivor, lost in zip(survivors, before, strict=True):
            survivor.goes_on(2)
            assert survivor.latest("lost") - lost <= most_lost, (point, fate)
        victim.kill()
    newcomer = start()
    newcomer.goes_on(3)
    finish_alike(job, [*survivors, newcomer])
    losses = [note["loss"] for note in survivors[0].notes() if "loss" in note]
    assert statistics.mean(losses[-20:]) < statistics.mean(losses[:5]) / 2


@pytest.mark.parametrize("hook", HOOKS)
@with_a_lighthouse
def test_a_replica_that_is_killed_or_frozen_at_any_point_costs_at_most_that_round(job, hook):
    lose_one_at_every_point(job, train_locally, EVERY, hook=hook)


@with_a_lighthouse
def test_so_does_one_in_the_middle_of_streamed_rounds(job):
    keywords = {"hook": "powersgd-quantized", "stream": True, "overlap": EVERY // 2}
    lose_one_at_every_point(job, train_locally, EVERY, **keywords)


@with_a_lighthouse
def test_with_compression_at_every_step_it_costs_at_most_that_step(job):
    lose_one_at_every_point(job, train_in_step, 1, hook="powersgd-quantized")


@pytest.mark.parametrize("kind", ["auto", "in step"])
@with_a_lighthouse
def test_a_sharded_site_leaves_and_joins_as_one(job, kind):
    def start(**more):
        if kind == "in step":
            return job.start(train_in_step, ranks=2, **more)
        return job.start(train_locally, ranks=2, every="auto", uneven=True, **more)

    survivor, other = start(), start()
    survivor.goes_on(2, 2 * EVERY)
    # Its other shard goes on until it is ended too, so the survivor's shards fail apart.
    os.kill(other.processes[1].pid, signal.SIGKILL)
    time.sleep(0.2)
    other.kill()
    survivor.goes_on(1)
    newcomer = start()
    newcomer.goes_on(2, 2 * EVERY)
    finish_alike(job, [survivor, newcomer])


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("work", [train_locally, train_in_step])
@with_a_lighthouse
def test_a_manager_may_heal_the_model_too(job, work, is_async):
    manager = {"heals": True, "use_async_quorum": is_async}
    replicas = [job.start(work, manager=manager) for _ in range(2)]
    replicas[0].goes_on(2, 2 * EVERY)
    replicas.append(job.start(work, manager=manager))
    replicas[2].goes_on(3, 2 * EVERY)
    finish_alike(job, replicas)


@with_a_lighthouse
def test_a_newcomer_that_differs_is_refused_by_name_and_the_others_go_on(job):
    survivors = [job.start(train_locally, stream=True) for _ in range(2)]
    survivors[0].goes_on(2, EVERY)
    for work, keywords, words in [
        (train_locally, {"manager": {"make": lambda seed: network(seed, True)}}, "`1.bias`"),
        (train_locally, {"hook": "int8"}, "the hook int8"),
        (train_locally, {"options": {"format": "int2"}}, "the option `format`"),
        (train_locally, {"every": 4}, "for every, rank"),
        (train_in_step, {}, "can't join"),
    ]:
        streams = {"stream": True} if work is train_locally else {}
        ((note,),) = [job.start(work, **keywords, **streams).join()]
        assert note["error"].startswith("MismatchError") and words in note["error"], note
        survivors[0].goes_on(2, EVERY)
    finish_alike(job, survivors)


def refuse_some_commits(member, hook):
    manager, model, optimizer = prepare(member)
    sync = gradhook.torchft.LocalSGD(manager, model, optimizer, hook, HOOKS[hook], every=2)
    vote = manager.should_commit

    def lasting():
        state = sync.state_dict()
        tensors = {key: each for key, each in state["hook"].items() if torch.is_tensor(each)}
        return [state["shared"], tensors, sync.stats()["steps"]]

    def veto():
        manager.should_commit = vote
        manager.report_error(RuntimeError("the trainer's own"))
        return vote()

    for step in range(8):
        backward(model, member, step)
        optimizer.step()
        if step == 7:
            manager.should_commit = veto
        before, own = lasting(), fingerprint(model.parameters())
        sync.step()
    torch.testing.assert_close(lasting(), before, rtol=0, atol=0)
    assert before[1] and before[2] == 3 and fingerprint(model.parameters()) == own
    sync.synchronize()
    assert not torch.equal(lasting()[0]["0.weight"], before[0]["0.weight"])
    member.note(rounds=sync.stats()["steps"])


@pytest.mark.parametrize("hook", ["powersgd-quantized", "sparseloco"])
@with_a_lighthouse
def test_a_round_that_is_not_committed_changes_nothing(job, hook):
    assert job.start(refuse_some_commits, hook).join() == [{"rounds": 4}]


def save_or_resume(member, kind, last):
    manager, model, optimizer = prepare(member)
    path = member.folder / "checkpoint"
    checkpoint = torch.load(path) if path.exists() else None
    rounds = {"every": EVERY, "stream": True} if kind == "LocalSGD" else {"hook": "quantize"}
    sync = getattr(gradhook.torchft, kind)(
        manager, model, optimizer, checkpoint=checkpoint, **rounds
    )
    first, start = sync.steps, fingerprint(model.parameters())
    while sync.steps < last:
        backward(model, member, sync.steps)
        if kind == "LocalSGD":
            optimizer.step()
            sync.step()
        elif sync.reduce():
            optimizer.step()
    state = sync.state_dict()
    torch.save(state, path)
    steps = sync.stats()["steps"]
    member.note(first=first, start=start, end=fingerprint(model.parameters()), steps=steps)


@pytest.mark.parametrize("kind", ["LocalSGD", "DataParallel"])
@with_a_lighthouse
def test_a_job_whose_replicas_have_all_gone_resumes_from_a_checkpoint(job, kind):
    (saver,), (resumed,) = (job.start(save_or_resume, kind, last).join() for last in [18, 36])
    assert (resumed["first"], resumed["steps"]) == (18, 2 * saver["steps"]), (saver, resumed)
    # Under streaming, the saved exchange has been applied since.
    assert kind == "LocalSGD" or resumed["start"] == saver["end"]


def synchronize_often(member):
    manager, model, optimizer = prepare(member)
    optimizer.param_groups[0]["lr"] = numpy.float64(0.01)
    sync = gradhook.torchft.LocalSGD(manager, model, optimizer, every=2, state=[optimizer])
    while member.goes_on(sync.steps):
        backward(model, member, sync.steps)
        optimizer.step()
        sync.step()
        # The newcomer never comes to such a place.
        if member.number == 0 and sync.steps % 10 == 0:
            sync.synchronize()
        member.note(steps=sync.steps, members=sync._session.rank_info.world_size)
    sync.synchronize()
    member.note(weights=fingerprint(model.parameters()))


@with_a_lighthouse
def test_replicas_follow_one_that_synchronizes(job):
    replicas = [job.start(synchronize_often)]
    replicas[0].goes_on(1)
    replicas.append(job.start(synchronize_often))
    replicas[0].goes_on(2, 50)
    first, second = job.finish(replicas)
    assert first == second and "weights" in first[0]


def misuse(member):
    import torchft

    manager, model, optimizer = prepare(member)
    ddp = torchft.DistributedDataParallel(manager, network())
    for call, words in [
        (lambda: gradhook.register(ddp, "quantize"), "gradhook.torchft.DataParallel"),
        (lambda: gradhook.Reducer({"w": [4]}, "dense", group=manager._pg), "its Manager"),
        (lambda: gradhook.torchft.DataParallel(manager, ddp, optimizer), "bare model"),
        (lambda: gradhook.torchft.LocalSGD(None, model, optimizer, every=2), "torchft.Manager"),
        (
            lambda: gradhook.torchft.LocalSGD(manager, model, optimizer, group=dist.group.WORLD),
            "leave out group=",
        ),
        (lambda: gradhook.torchft.DataParallel(manager, model, optimizer, state=model), "a list"),
    ]:
        with pytest.raises(gradhook.UsageError, match=words):
            call()
    sync = gradhook.torchft.DataParallel(manager, model, optimizer)
    with pytest.raises(gradhook.UsageError, match="swap needs all members"):
        sync.swap("dense")
    with pytest.raises(gradhook.UsageError, match="checkpoint="):
        sync.load_state_dict(sync.state_dict())
    with pytest.raises(gradhook.UsageError, match="already"):
        gradhook.torchft.DataParallel(manager, model, optimizer)
    member.note(is_done=True)


@with_a_lighthouse
def test_mistakes_say_what_to_do(job):
    assert job.start(misuse).join() == [{"is_done": True}]


def note_resources(member, _step):
    # A full collection may never come in a real job, and one here would hide what waits for it.
    gc.set_threshold(700, 10, 2**30)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    member.note(resources=[resident, *threads_and_descriptors()])


def resources_among_two(replica):
    """Medians, since a step may end in the middle of a rejoin, or beside an exchange's thread."""
    start = len(replica.notes())
    replica.goes_on(2, 40)
    samples = [note["resources"] for note in replica.notes()[start:] if "resources" in note]
    return [*map(statistics.median_low, zip(*samples, strict=True))]


def assert_has_not_grown(early, late):
    assert late[0] - early[0] < 16 << 20, (early, late)
    assert late[1] <= early[1] + 2 and late[2] <= early[2] + 4, (early, late)


def die_while_connecting(member):
    Link.__init__ = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    train_locally(member)


@with_a_lighthouse
def test_a_connection_that_fails_leaves_nothing_behind(job):
    # In the replicas too, which are forked from here.
    gc.disable()
    anchor, other = job.start(train_locally, watch=note_resources), job.start(train_locally)
    other.goes_on(2)
    early, victim = resources_among_two(anchor), job.start(die_while_connecting)
    wait_until(lambda: not victim.is_alive(), "the newcomer dies")
    other.goes_on(2, EVERY)
    assert_has_not_grown(early, resources_among_two(anchor))


@with_a_lighthouse
def test_200_random_leaves_joins_and_freezes(job):
    def start(**more):
        return job.start(train_locally, "powersgd-quantized", stream=True, overlap=2, **more)

    def resources_with_a_new_peer():
        for other in others:
            other.kill()
        others[:] = [start()]
        others[0].goes_on(2)
        return resources_among_two(anchor)

    def quorums():
        return len({note["commit"][0] for note in anchor.notes() if "commit" in note})

    chance, anchor, others = random.Random(0), start(watch=note_resources), [start()]
    anchor.goes_on(2)
    # On a busy machine, more events fall into each quorum.
    for event in itertools.takewhile(lambda at: at < 200 or quorums() < 60, itertools.count()):
        if event == 40:
            early = resources_with_a_new_peer()
        kinds = ["freeze", *["leave"] * (len(others) > 1), *["join"] * (len(others) < 4)]
        match chance.choice(kinds):
            case "join":
                others.append(start())
            case "leave":
                others.pop(chance.randrange(len(others))).kill()
            case "freeze":
                frozen = chance.choice([anchor, *others])
                frozen.signal(signal.SIGSTOP)
                # For less or more time than a heartbeat may take.
                time.sleep(chance.uniform(0.05, 0.7))
                frozen.signal(signal.SIGCONT)
        # The next event may come in the middle of a rejoin.
        time.sleep(chance.uniform(0, 0.3))
        if event % 5 == 4:
            for replica in [anchor, *others]:
                replica.goes_on(1 + len(others))
    late = resources_with_a_new_peer()
    finish_alike(job, [anchor, *others])
    print(f"{quorums()} quorums; bytes, threads and descriptors went from {early} to {late}")
    assert_has_not_grown(early, late)
