import time

import gradhook
import hsdp
import pytest
import torch
import torch.distributed as dist
from models import POWERSGD, backward, ddp_mlp, unheld
from ranks import assert_same_on_all_ranks, on_ranks, warnings

RULES = [{"match": "0.*", "use": "quantize", "options": {"format": "int8"}}]


def assert_true_errors(layers, found, exact):
    assert layers.keys() == exact.keys()
    for name, layer in layers.items():
        error = (found[name] - exact[name]).norm() / exact[name].norm()
        assert layer["error"] == pytest.approx(error.item(), rel=0.3, abs=1e-5), name


@on_ranks(2)
def test_layers_and_rules_under_ddp(tmp_path):
    model, plain = ddp_mlp(), ddp_mlp()
    hook = gradhook.register(model, "powersgd", POWERSGD, rules=RULES, measure_every=2)
    backward(model, 0)
    assert hook.layers() == {}
    found = backward(model, 1)
    assert_true_errors(hook.layers(), found, backward(plain, 1))
    assert_same_on_all_ranks(str(hook.layers()))

    def hooks_after(change):
        change()
        backward(model, 2), backward(model, 3)
        return [hook.layers()[f"{index}.weight"]["hook"] for index in (0, 2)]

    assert hooks_after(lambda: hook.set_options({"warm_start": False})) == ["quantize", "powersgd"]
    assert hooks_after(lambda: hook.swap("topk")) == ["quantize", "topk"]
    assert hooks_after(lambda: hook.swap(unheld("int8", tmp_path))) == ["quantize", "int8"]
    assert hooks_after(lambda: hook.swap("topk", rules=[])) == ["topk", "topk"]
    for rules in ({"match": "0.*"}, [{"use": "int8"}], [{"match": "0.*", "hook": "int8"}]):
        with pytest.raises(gradhook.UsageError, match='rank 1.*"match": '):
            hook.swap("topk", rules=rules if dist.get_rank() else [])
    logged = warnings()
    hook.swap("topk", rules=[{"match": ["embed*"], "use": "int8"}])
    assert "rule 1's pattern `embed*` matches no parameter" in logged()


@on_ranks(4)
def test_a_sharded_layer_is_measured_whole():
    mesh = hsdp.mesh()
    plain = hsdp.sharded(mesh)
    hsdp.backward(plain, 0)
    routes = [(mesh["shard"], mesh.get_group("replicate"))]
    if hsdp.HAS_2D_ROUTE:
        routes.append((mesh, None))
    rules = [{"match": "*.down.*", "use": "quantize"}]
    for on, replicas in routes:
        model = hsdp.sharded(on)
        hook = gradhook.register(
            model, "powersgd", POWERSGD, rules=rules, measure_every=1, replicate_group=replicas
        )
        hsdp.backward(model, 0)
        assert_true_errors(hook.layers(), hsdp.whole(model), hsdp.whole(plain))
        assert hook.layers()["blocks.0.up.weight"]["dense_bytes"] == 45 * 32 * 4


@on_ranks(2)
def test_a_rules_momentum_is_checked_against_its_own_parameters():
    model, rules = ddp_mlp(), [{"match": "0.*", "use": "dgc"}]
    parameters = list(model.parameters())
    groups = [{"params": parameters[:2], "momentum": 0}, {"params": parameters[2:]}]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    hook = gradhook.register(model, "int8", optimizer=optimizer)
    hook.swap("int8", rules=rules)
    assert backward(model, 0) and hook.state_dict()["0.weight/residual"].any()
    with pytest.raises(gradhook.ConfigError, match="would apply it again"):
        hook.swap("int8", rules=[{"match": "2.*", "use": "dgc"}])


@on_ranks(2)
def test_only_the_rank_that_stands_still_counts_a_wait():
    model, is_late = ddp_mlp(), dist.get_rank() == 1
    hook, reducer = gradhook.register(model, "fp16"), gradhook.Reducer({"w": (4,)}, "fp16")
    loss = model(torch.ones(1, 32)).sum()
    dist.barrier()
    time.sleep(0.5 * is_late)
    started = time.perf_counter()
    loss.backward()
    elapsed, stats = time.perf_counter() - started, hook.stats()
    assert (0 if is_late else 0.1) < stats["wait_seconds"] < elapsed
    assert (stats["recent"]["wait_seconds"], stats["compression"]) == (stats["wait_seconds"], 2)

    # An exchange that is over when it is asked for has cost no wait, however long it took.
    time.sleep(0.3 * is_late)
    handle = reducer.reduce(torch.ones(4), async_op=True)
    assert reducer.stats()["wait_seconds"] == 0
    started = time.perf_counter()
    handle.wait()
    assert 0 < reducer.stats()["wait_seconds"] < time.perf_counter() - started
