"""The hook `auto` under each front end. The link's figures are set, so that no test is timed."""

import os

import gradhook
import hsdp
import torch
import torch.distributed as dist
from emulated_gpu import install, upload
from gradhook._optimizer import OuterSGD
from gradhook._trainer._optimizer_kind import code_of
from models import backward, batch, ddp_mlp, exact_mean, mlp
from ranks import assert_same_on_all_ranks, on_ranks

EXACT, INT4, LOW_RANK_6, LOW_RANK_24 = 1, 4, 6, 8


def pretend(hook, slowness):
    """A dense exchange takes `slowness` times a step's compute, and none of it is hidden."""
    figures = {"link_rate": 1e6 / slowness, "dense_link_bytes": 1e6, "link_bytes": 0}
    figures |= {"link_latency": 0, "copy_seconds": 0}
    rung = int(hook.stats()["metrics"].get("rung", EXACT))
    wait = slowness * [32, 16, 8.25, 4.25, 1.5, 0.75, 0.36, 0.18, 0.09][rung - 1] / 32
    for name, value in (figures | {"step_seconds": 1 + wait, "wait_seconds": wait}).items():
        hook.set_value(f"gradhook/{name}", value)


def rung_after_steps(hook, slowness, step):
    for number in range(10):
        pretend(hook, slowness)
        step(number)
    assert_same_on_all_ranks(repr(hook.stats()["metrics"]))
    return hook.stats()["metrics"]["rung"]


def test_the_optimizers_kind():
    weights = [torch.nn.Parameter(torch.ones(2, 2))]
    sgd, adam = torch.optim.SGD(weights, 0.1), torch.optim.AdamW(weights)
    muon = type("MuonWithAuxAdam", (torch.optim.SGD,), {})(weights, 0.1)
    lists = [[sgd], [adam], [], [sgd, adam], [adam, muon], [OuterSGD(1, 0)]]
    assert [code_of(each) for each in lists] == [0, 1, 1, 1, 2, 3]


@on_ranks(4)
def test_it_is_the_default_and_suits_the_link_and_the_optimizer_under_each_front_end():
    model = ddp_mlp()
    hook = gradhook.register(model)
    assert rung_after_steps(hook, 0.01, lambda step: backward(model, step)) == EXACT
    torch.testing.assert_close(backward(model, 10), exact_mean(10))

    for kind, rung in [(torch.optim.AdamW, LOW_RANK_6), (torch.optim.SGD, LOW_RANK_24)]:
        model = ddp_mlp()
        optimizer = kind(model.parameters(), lr=0.01)
        hook = gradhook.register(model, optimizer=optimizer)

        def step(number, model=model, optimizer=optimizer):
            assert_same_on_all_ranks(backward(model, number))
            optimizer.step()

        assert rung_after_steps(hook, 40, step) == rung

    mesh = hsdp.mesh()
    model = hsdp.sharded(mesh["shard"])
    hook = gradhook.register(model, replicate_group=mesh.get_group("replicate"))
    assert rung_after_steps(hook, 40, lambda step: hsdp.backward(model, step)) == LOW_RANK_6

    os.environ["GROUP_RANK"] = str(dist.get_rank() // 2)
    for options in [None, {"schedule": "low-rank-6"}]:
        model = torch.nn.parallel.DistributedDataParallel(mlp())
        hook = gradhook.register(model, options=options)
        assert rung_after_steps(hook, 40, lambda step, m=model: backward(m, step)) == LOW_RANK_6
        assert hook.stats()["intra_node_bytes"] > 0


@on_ranks(2)
def test_under_local_steps_it_stays_above_low_rank_and_so_allows_outer_momentum():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    sync = gradhook.LocalSGD(model, optimizer, "auto", every=1, momentum=0.5)

    def step(number):
        backward(model, number)
        optimizer.step()
        sync.step()

    assert rung_after_steps(sync.reducer, 160, step) == INT4


@on_ranks(2)
def test_it_measures_and_compresses_on_an_emulated_gpu(standin):
    install(standin, dist.get_rank())
    reducer = gradhook.Reducer({"weight": (64, 64)}, "auto", device="cuda")

    def step(number):
        reducer.reduce(flat := upload(batch(number, 4096)))
        assert_same_on_all_ranks(flat.read())

    assert rung_after_steps(reducer, 40, step) == LOW_RANK_6
