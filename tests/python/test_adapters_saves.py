"""What the adapters make of checkpoints that some ranks, several groups or earlier releases saved."""

import gc
import os
import re
import shutil
import time

import gradhook
import pytest
import torch
import torch.distributed as dist
from models import backward, mean_residuals, mlp
from ranks import gathered, on_ranks, run, warnings
from safetensors.torch import load_file
from test_adapters import (
    LOADER,
    STEPS_PER_EPOCH,
    as_under_torchrun,
    assert_same_state,
    lightning_module,
    lightning_trainer,
    state_of,
    transformers_trainer,
)
from test_adapters_rollback import HOOK, accelerate_job, assert_equal, save
from test_fsdp import native
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def assert_only_rank_0_has(hook, saved):
    """The other rank has the step, and no residual."""
    state = state_of(hook)
    if dist.get_rank() == 0:
        return assert_equal(state, saved)
    assert state.pop("gradhook") == saved["gradhook"]
    assert not any(tensor.any() for tensor in state.values())


def on_rank_0(call, *arguments):
    if dist.get_rank() == 0:
        call(*arguments)
    dist.barrier()


@on_ranks(2)
def test_accelerate_saves_and_loads_on_any_process(tmp_path):
    from gradhook._comm import _store_barrier
    from gradhook.accelerate import register

    # A hook with no state of each rank's own loses nothing if only the main process saves.
    logged, (accelerator, model, train) = warnings(), accelerate_job()
    hook = register(accelerator, model, "quantize")
    train(0, 1)
    on_rank_0(accelerator.save_state, tmp_path / "stateless")
    unbroken = train(2)
    accelerator.load_state(tmp_path / "stateless")
    assert_equal(train(2), unbroken)
    assert hook.stats()["steps"] == 3

    accelerator, model, train = accelerate_job()
    hook, own = register(accelerator, model, HOOK), tmp_path / f"machine-{dist.get_rank()}"
    train(0, 1)
    save(accelerator, folder := tmp_path / "shared")
    saved, unbroken = state_of(hook), train(2)

    def load_seeing_only(rank):
        """As on machines that share no file system."""
        shutil.rmtree(own, ignore_errors=True)
        shutil.copytree(folder, own, ignore=shutil.ignore_patterns("rank-*"))
        if rank is not None:
            shutil.copy(folder / f"gradhook/rank-{rank}.pt", own / "gradhook")
        accelerator.load_state(own)

    load_seeing_only(dist.get_rank())
    assert_same_state(hook, saved)
    assert_equal(train(2), unbroken)

    file = own / f"gradhook/rank-{dist.get_rank()}.pt"
    if dist.get_rank() == 1:
        data = bytearray(file.read_bytes())
        data[data.index(saved["0.weight/residual"].numpy().tobytes())] ^= 1
        file.write_bytes(data)
    with pytest.raises(gradhook.CheckpointError, match="rank-1.pt is truncated or damaged"):
        accelerator.load_state(own)

    load_seeing_only(1 - dist.get_rank())
    assert_same_state(hook, saved)
    assert logged() == ""

    # Rank 1's file is now from an earlier save.
    train(2)
    on_rank_0(accelerator.save_state, folder)
    saved = state_of(hook)
    train(3)
    accelerator.load_state(folder)
    assert_only_rank_0_has(hook, saved)
    assert "rank 1" in logged()
    train(3)
    load_seeing_only(0 if dist.get_rank() == 0 else None)
    assert_only_rank_0_has(hook, saved)

    _store_barrier.PATIENCE_SECONDS = 0.1
    on_rank_0(accelerator.load_state, folder)
    with pytest.raises(gradhook.MismatchError) as caught:
        train(4)
    assert dist.get_rank() == 1 or "load it on all processes" in str(caught.value)


@on_ranks(2)
def test_lightning_and_the_trainer_save_on_rank_0_alone(tmp_path):
    import gradhook.lightning
    import gradhook.transformers
    from gradhook._comm import _store_barrier

    _store_barrier.PATIENCE_SECONDS, logged = 0.1, warnings()
    callback, module = gradhook.lightning.Callback(HOOK), lightning_module()
    trainer = lightning_trainer(callback, max_epochs=1)
    trainer.fit(module, LOADER)
    saved = state_of(callback.hook)
    # Lightning's own save ends with a barrier.
    trainer.save_checkpoint(tmp_path / "last.ckpt") if dist.get_rank() == 0 else dist.barrier()
    assert ("not all ranks saved" in logged()) == (dist.get_rank() == 0)

    trainer = transformers_trainer(tmp_path, max_steps=2, save_strategy="no")
    others = gradhook.transformers.register(trainer, HOOK)
    trainer.train()
    saved_by_trainer = state_of(others.hook)
    trainer.store_flos = lambda: None  # It is the one collective in the Trainer's own save.
    on_rank_0(trainer._save_checkpoint, trainer.model, None)
    trainer.args.max_steps = 3
    trainer.model.layers.register_forward_pre_hook(
        lambda *_: assert_only_rank_0_has(others.hook, saved_by_trainer)
    )
    trainer.train(True)
    assert others.hook.stats()["steps"] == 3

    module.on_train_start = lambda: assert_only_rank_0_has(callback.hook, saved)
    lightning_trainer(callback, max_epochs=2).fit(module, LOADER, ckpt_path=tmp_path / "last.ckpt")
    assert callback.hook.stats()["steps"] == 2 * STEPS_PER_EPOCH


def resize(folder, loads):
    from gradhook.accelerate import register

    logged, (accelerator, model, train) = warnings(), accelerate_job()
    hook = register(accelerator, model, HOOK)
    accelerator.load_state(folder) if loads else train(0, 1)
    save(accelerator, folder)
    assert len(os.listdir(folder / "gradhook")) == dist.get_world_size() and logged() == ""
    return {name: residual.tolist() for name, residual in mean_residuals(hook).items()}


def test_another_number_of_ranks_keeps_the_mean_residual(tmp_path):
    saved, loaded = run(3, resize, tmp_path, False)[0], run(2, resize, tmp_path, True)[0]
    torch.testing.assert_close(loaded, saved, rtol=1e-5, atol=1e-9)
    assert saved


@on_ranks(2)
def test_checkpoints_of_the_first_adapters(tmp_path, repository):
    import accelerate
    import gradhook.accelerate
    import gradhook.lightning

    as_under_torchrun()
    logged, frozen, rank = warnings(), repository / "tests/frozen/adapters-1", dist.get_rank()

    def saved_in(name, steps):
        state = load_file(frozen / name / f"gradhook-1-rank-{rank}.safetensors")
        return state | {"gradhook": steps}

    def load(hooked, names):
        accelerator, folder = accelerate.Accelerator(cpu=True), tmp_path / str(len(names))
        models = accelerator.prepare(*(nn.Linear(8, 8, bias=False) for _ in range(2)))
        save(accelerator, folder)
        for name in names:
            on_rank_0(shutil.copytree, frozen / name, folder / name)
        hooks = [gradhook.accelerate.register(accelerator, models[at], HOOK) for at in hooked]
        accelerator.load_state(folder)
        loaded = list(map(state_of, hooks))
        save(accelerator, folder)
        accelerator.load_state(folder)
        assert_equal(list(map(state_of, hooks)), loaded)
        return loaded

    expected = [saved_in("gradhook", 2), saved_in("gradhook_1", 3)]
    assert_equal(load([0, 1], ["gradhook", "gradhook_1"]), expected)
    assert not list(tmp_path.glob("2/gradhook*/*.safetensors"))
    # At first, the only hook had this folder, whichever its model.
    assert_equal(load([1], ["gradhook"]), expected[:1])

    callback, module = gradhook.lightning.Callback(HOOK), lightning_module(0)
    module.layers, file = nn.Linear(8, 8, bias=False), frozen / "lightning.ckpt"
    saved = torch.load(file)["gradhook"][rank] | {"gradhook": 2}
    module.on_train_start = lambda: assert_same_state(callback.hook, saved)
    loader = torch.utils.data.DataLoader(torch.ones(16, 8), batch_size=4)
    lightning_trainer(callback, max_epochs=2).fit(module, loader, ckpt_path=file)
    assert callback.hook.stats()["steps"] == 4
    # The hook has been built again since, and there is nothing else to say.
    assert re.fullmatch(
        "(the checkpoint is resumed with another build[^;]*; [^;]* swap ?)*", logged()
    )


@on_ranks(2)
def test_ranks_may_race_to_mark_a_checkpoint_after_a_signal_complete(tmp_path):
    import gradhook.transformers

    def remove_when_all_have_looked(path, remove=os.remove):
        if os.path.basename(path) == "checkpoint-is-incomplete.txt":
            dist.barrier()
        remove(path)

    as_under_torchrun()
    os.remove = remove_when_all_have_looked
    trainer = transformers_trainer(tmp_path, max_steps=9, enable_jit_checkpoint=True)
    gradhook.transformers.register(trainer, HOOK)
    [jit] = [each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]
    jit.jit_manager.is_checkpoint_requested = True
    trainer.train()
    saved = os.listdir(tmp_path / "checkpoint-1")
    assert trainer.state.global_step == 1 and "checkpoint-is-incomplete.txt" not in saved


@on_ranks(4)
def test_each_group_of_ranks_gets_its_own_state(tmp_path):
    """The groups' models have the same shapes, as the parts of a tensor-parallel one do."""
    import accelerate
    import gradhook.accelerate
    import gradhook.transformers

    as_under_torchrun()
    logged, (group, _) = warnings(), dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    accelerator = accelerate.Accelerator(cpu=True)
    model = DistributedDataParallel(mlp(), process_group=group)
    hook = gradhook.accelerate.register(accelerator, model, HOOK)
    backward(model, 0)
    save(accelerator, tmp_path / "accelerate")
    saved = state_of(hook)
    backward(model, 1)
    accelerator.load_state(tmp_path / "accelerate")
    assert_same_state(hook, saved)

    trainer = transformers_trainer(tmp_path, max_steps=9, enable_jit_checkpoint=True)
    trainer.model_wrapped = DistributedDataParallel(trainer.model, process_group=group)
    callback = gradhook.transformers.register(trainer, HOOK)
    [jit] = [each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]
    jit.jit_manager.is_checkpoint_requested = dist.get_rank() == 3
    trainer.train()
    assert gathered(trainer.state.global_step) == [1] * 4
    saved, folder = state_of(callback.hook), tmp_path / "checkpoint-1"

    trainer.args.max_steps, states = 3, []
    trainer.get_batch_samples = lambda *arguments, get=trainer.get_batch_samples: (
        states.append(state_of(callback.hook)) or get(*arguments)
    )

    def resumed():
        states.clear()
        trainer.train(str(folder))
        return states[0]

    # The first resume moves the state on.
    resumed()
    assert_equal(resumed(), saved)
    assert logged() == ""

    # The first adapters kept one group's state for all, and the others must not take it.
    on_rank_0(shutil.rmtree, folder / "gradhook")
    if dist.get_rank() % 2 == 0:
        callback.hook.save(folder / "gradhook")
    dist.barrier()
    saved = state_of(callback.hook)
    assert_equal(resumed(), {"gradhook": 3} if dist.get_rank() % 2 else saved)
    assert ("no gradhook state of this group" in logged()) == bool(dist.get_rank() % 2)


@native
@on_ranks(4)
def test_lightning_with_tensor_parallelism(tmp_path):
    import gradhook.lightning
    import lightning
    from gradhook._checkpoint._rank_files import Folder
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import parallel

    as_under_torchrun()
    mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("replicate", "shard", "tensor"))
    inputs = torch.randn(16, 32, generator=torch.Generator().manual_seed(dist.get_rank() // 2))

    class Module(lightning.LightningModule):
        def configure_model(self):
            plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
            net = parallel.parallelize_module(mlp(2), mesh["tensor"], plan)
            self.net = fully_shard(net, mesh=mesh["replicate", "shard"])

        def training_step(self, *_):
            return (self.net(inputs) - inputs).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.5)

    def fit(epochs, start=None, is_distributed=True):
        module, callback = Module(), gradhook.lightning.Callback(HOOK)
        strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 2, is_distributed)
        trainer = lightning_trainer(callback, devices=4, strategy=strategy, max_epochs=epochs)
        trainer.fit(module, LOADER, ckpt_path=start)
        weights = [weight.to_local() for weight in module.parameters()]
        return trainer, (weights, state_of(callback.hook))

    logged, (trainer, unbroken) = warnings(), fit(2)
    # The folder that the other adapters write, read by ranks that have no process group.
    [hook] = [each.hook for each in trainer.callbacks if hasattr(each, "hook")]
    Folder(tmp_path / "folder").write(hook.state_dict())
    hook.load(tmp_path / "folder")
    assert_same_state(hook, unbroken[1])
    for is_distributed in (True, False):
        path = tmp_path / str(is_distributed)
        fit(1, None, is_distributed)[0].save_checkpoint(path)
        assert_equal(fit(2, path)[1], unbroken)
    assert logged() == ""

    # The first adapters kept only the first group's states.
    checkpoint = torch.load(path)
    checkpoint["gradhook"] = checkpoint["gradhook"][::2]
    torch.save(checkpoint, old := tmp_path / f"old-{dist.get_rank()}")
    dist.barrier()
    assert fit(2, old)[1][1]["gradhook"] == unbroken[1]["gradhook"]
    assert ("no gradhook state of this group" in logged()) == bool(dist.get_rank() % 2)
    assert "another group" not in logged()


@on_ranks(2)
def test_lightning_writes_at_most_twice_for_a_rank_that_is_always_late(tmp_path):
    import gradhook.lightning
    import lightning
    from gradhook._comm import _store_barrier

    saves = []

    class Slow(lightning.Callback):
        def on_save_checkpoint(self, *_):
            saves.append(time.sleep(dist.get_rank()))
            assert len(saves) <= 2

    _store_barrier.PATIENCE_SECONDS = 0.1
    callback = gradhook.lightning.Callback(HOOK)
    trainer = lightning_trainer(Slow(), callback, max_epochs=1, enable_checkpointing=False)
    trainer.fit(lightning_module(), LOADER)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert len(torch.load(tmp_path / "last.ckpt")["gradhook"]) == 2


@on_ranks(2)
def test_accelerate_loads_on_one_process_once_the_wrapper_is_gone(tmp_path):
    from gradhook._comm import _store_barrier
    from gradhook.accelerate import register

    accelerator, model, train = accelerate_job()
    register(accelerator, model, HOOK)
    best = {name.removeprefix("module."): each for name, each in train(0).items()}
    save(accelerator, tmp_path)
    train(1)
    model, train = accelerator.unwrap_model(model), None
    gc.collect()
    _store_barrier.PATIENCE_SECONDS = 0
    if dist.get_rank() == 0:
        accelerator.load_state(tmp_path)
        assert_equal(model.state_dict(), best)
    dist.barrier()
    accelerator.load_state(tmp_path)
