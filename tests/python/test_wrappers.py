"""`register` finds the parallel model in what it is given, or names the call to make."""

import os

import gradhook
import pytest
import torch
import torch.distributed as dist
from hsdp import HAS_2D_ROUTE
from models import POWERSGD, backward, batch, exact_mean, mlp
from ranks import on_ranks
from torch.distributed._composable.replicate import replicate
from torch.nn.parallel import DistributedDataParallel


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@on_ranks(2)
def test_replicate_trains_and_compares_as_ddp_does():
    for has_run in False, True:
        ours, twin = replicate(mlp()), DistributedDataParallel(mlp())
        if has_run:
            backward(ours, 0), backward(twin, 0)
        hook, other = (gradhook.register(each, "powersgd", POWERSGD) for each in (ours, twin))
        for step in range(3):
            assert_equal(backward(ours, step), backward(twin, step))
            if step == 1:
                rows = hook.compare(lambda model=ours: backward(model, 9), ["int8"], steps=3)
                assert 0 < rows[1]["error"] < 0.05
        assert hook.state_dict().keys() == other.state_dict().keys()
        ours.set_requires_gradient_sync(False)
        backward(ours, 0)
        assert hook.stats()["steps"] == 3


@on_ranks(2)
def test_replicate_with_ignored_modules_and_on_a_part():
    model = mlp()
    hook = gradhook.register(replicate(model, ignored_modules=[model[0]]), "dense", measure_every=1)
    hook.compare(lambda: backward(model, 9), [], steps=3)
    expected = exact_mean(0) | {k: g for k, g in backward(mlp(), 0).items() if k.startswith("0.")}
    torch.testing.assert_close(backward(model, 0), expected)
    assert list(hook.layers()) == ["2.weight", "2.bias", "4.weight", "4.bias"]

    replicate((model := mlp())[2])
    with pytest.raises(gradhook.UsageError, match="each part that is replicated, such as `2`"):
        gradhook.register(model, "dense")


@pytest.mark.skipif(not HAS_2D_ROUTE, reason="this PyTorch has only the 1-D route")
@on_ranks(2)
def test_replicate_with_fsdp_trains_as_ddp_does():
    from torch.distributed._composable import replicate_with_fsdp

    ours, twin = mlp(), DistributedDataParallel(mlp())
    for module in ours[0], ours:
        replicate_with_fsdp.replicate(module)
    gradhook.register(ours, "topk"), gradhook.register(twin, "topk")
    for step in range(3):
        ours.zero_grad()
        ours(batch(step)).square().mean().backward()
        found = {name: each.grad.to_local() for name, each in ours.named_parameters()}
        assert_equal(found, backward(twin, step))


@on_ranks(2)
def test_fabric_models_work_and_bring_their_scaler():
    import lightning

    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(GROUP_RANK="0", TORCHELASTIC_RUN_ID="0", MASTER_ADDR="127.0.0.1")
    os.environ.update(MASTER_PORT="0")
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0, growth_interval=1)
    precision = lightning.fabric.plugins.MixedPrecision("16-mixed", "cpu", scaler)
    fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2, plugins=precision)
    fabric.launch()
    for module in mlp(), torch.compile(mlp(), backend="eager"):
        model, optimizer = fabric.setup(module, torch.optim.SGD(module.parameters(), 0.0))
        hook = gradhook.register(model, "topk", optimizer=optimizer)
        twin, other = DistributedDataParallel(mlp()), torch.amp.GradScaler("cpu", 64.0)
        gradhook.register(twin, "topk", scaler=other)
        for step in range(3):
            optimizer.zero_grad(), twin.zero_grad()
            other.scale(torch.ones(()))
            other.update(scaler.get_scale())
            fabric.backward(model(batch(step)).square().mean())
            with torch.autocast("cpu", torch.float16):
                outputs = twin(batch(step).half())
            other.scale(outputs.float().square().mean()).backward()
            assert_equal([p.grad for p in module.parameters()], [p.grad for p in twin.parameters()])
            optimizer.step()
            other.step(torch.optim.SGD(twin.parameters(), 0.0))
        assert hook.stats()["steps"] == 3 and "0.weight/residual" in hook.state_dict()


@on_ranks(1)
def test_trainers_are_told_the_right_call(tmp_path):
    import accelerate
    import lightning
    import transformers

    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])

    class Own(lightning.LightningModule):
        pass

    for given, words in [
        (transformers.Trainer(mlp(), arguments), r"gradhook.transformers.register\(trainer"),
        (accelerate.Accelerator(cpu=True), r"gradhook.accelerate.register\(accelerator"),
        (lightning.Trainer(accelerator="cpu", logger=False), "gradhook.lightning.Callback"),
        (Own(), "gradhook.lightning.Callback"),
        (fabric := lightning.Fabric(accelerator="cpu"), r"fabric.setup\(model\)"),
        (fabric.setup(mlp()), 'strategy="ddp"'),
    ]:
        with pytest.raises(gradhook.UsageError, match=words):
            gradhook.register(given, "dense")
