"""The cases of test_adapters_local_steps.py, which run one after another on the same ranks."""

import copy
import functools
import gc
import pickle
import shutil
import time
import traceback
from pathlib import Path

import accelerate
import framework_loops as loops
import gradhook
import pytest
import ranks
import torch
import torch.distributed as dist
import transformers
from framework_loops import DATA, Module, Net, loader, weights
from gradhook._adapters import _accelerate_local_steps, _local_steps
from gradhook._comm import _store_barrier
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.tuner import Tuner
from models import batch, mlp
from ranks import assert_same_on_all_ranks, gathered
from safetensors.torch import load_file, save_file
from test_adapters import as_under_torchrun, lightning_trainer
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim.optimizer import register_optimizer_step_pre_hook

LOOPS = {
    "trainer": loops.with_trainer,
    "accelerate": loops.with_accelerate,
    "lightning": loops.with_lightning,
}
RARELY = {"every": 100}
SETTINGS = [
    {"hook": "quantize", "every": 3, "overlap": 1, "lr": 0.9, "momentum": 0.5},
    {"every": 3, "stream": True},
]
SHORT_PATIENCE, LONG_PATIENCE = 0.2, 20.0

assert_equal = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def set_patience(seconds, lead=0):
    _store_barrier.PATIENCE_SECONDS, _local_steps._MOST_LEAD_SECONDS = seconds, lead


def assert_ranks_differ(model):
    first, second = gathered(next(model.parameters()).detach())
    assert not torch.equal(first, second)


def matches_a_loop_by_hand_and_resumes_exactly(folder, framework):
    for number, keywords in enumerate(SETTINGS):
        net, resumed, rates, logged = Net(), Net(), [], ranks.warnings()
        with register_optimizer_step_pre_hook(
            lambda optimizer, *_, rates=rates: rates.append(optimizer.param_groups[0]["lr"])
        ):
            sync = LOOPS[framework](net, folder / str(number), keywords)
        assert sum(gathered(len(rates))) == 2 * 2 * loops.STEPS_PER_EPOCH - 2
        prefix = "net" if framework == "lightning" else ""
        assert_equal(net.evaluated, loops.by_hand(net.batches, rates, keywords, prefix))
        assert_same_on_all_ranks(net.evaluated)
        assert sync.stats()["sent_bytes"] < sync.stats()["dense_bytes"] / 3
        LOOPS[framework](resumed, folder / str(number), keywords, resumes=True)
        assert len(resumed.batches) == len(net.batches) / 2
        assert_equal(weights(resumed), weights(net))
        assert logged() == ""


def chooses_its_rounds(folder, framework):
    net, resumed, logged = Net(), Net(), ranks.warnings()
    LOOPS[framework](net, folder, {"every": "auto"})
    sync = LOOPS[framework](resumed, folder, {"every": "auto"}, resumes=True)
    assert_same_on_all_ranks([net.evaluated, resumed.evaluated, sync.every])
    assert len(net.evaluated) == 2 and logged() == ""


def uses_auto_without_every(folder, framework):
    logged = ranks.warnings()
    for resumes in (False, True):
        net = Net()
        stats = LOOPS[framework](net, folder, {}, resumes).stats()
        assert "rung" in stats["metrics"] and stats["steps"] == 2 * loops.STEPS_PER_EPOCH
        assert_same_on_all_ranks([*net.parameters()])
    assert "checkpoint" not in logged()


def loopback_bytes():
    [line] = [each for each in Path("/proc/net/dev").read_text().splitlines() if " lo:" in each]
    return int(line.split(":")[1].split()[0])


def leaves_the_link_idle(folder, framework):
    def bytes_in_three_steps(keywords):
        readings = []

        def read(count):
            if count in (1, 7):
                dist.barrier()
                readings.append(loopback_bytes())
                dist.barrier()

        net = Net(read)
        # The Trainer then counts tokens.
        net.accepts_loss_kwargs = True
        net.register_buffer("table", torch.zeros(10_000))
        LOOPS[framework](net, folder / str(bool(keywords)), keywords)
        return readings[1] - readings[0]

    # The barriers take some, and Lightning broadcasts a flag before each batch.
    assert bytes_in_three_steps(RARELY) < (6000 if framework == "lightning" else 2000)
    assert bytes_in_three_steps(None) > 100_000


class Exporter(transformers.TrainerCallback):
    def on_train_end(self, *_, model, **__):
        assert_same_on_all_ranks(weights(model))


def the_trainer_ends_synchronized_or_with_the_best_model(folder):
    net = Net()
    trainer = loops.make_trainer(
        net, folder, eval_strategy="no", save_strategy="no", logging_strategy="epoch"
    )
    callback = gradhook.transformers.register(trainer, "quantize", every=3)
    trainer.callback_handler.callbacks.insert(0, Exporter())
    trainer.train()
    assert trainer.state.log_history[0]["gradhook/compression"] > 3
    if dist.get_rank() == 0:
        trainer.save_model(folder / "alone")
        assert_equal(load_file(folder / "alone/model.safetensors"), weights(net))
    trainer.train()
    assert callback.sync.stats()["steps"] == 4
    with pytest.raises(gradhook.UsageError, match="already takes local steps"):
        gradhook.transformers.register(trainer, "quantize")

    # The first evaluation is the best, and only rank 0's disk has its weights.
    net, scores = Net(), iter([1.0, 2.0])
    best = {"load_best_model_at_end": True, "metric_for_best_model": "loss"}
    trainer = loops.make_trainer(net, folder / str(dist.get_rank()), epochs=3, **best)
    trainer.add_callback(transformers.EarlyStoppingCallback())
    trainer.callback_handler.on_evaluate = functools.partial(
        scored, trainer.callback_handler.on_evaluate, scores
    )
    gradhook.transformers.register(trainer, **RARELY)
    trainer.train()
    assert len(net.evaluated) == 2
    assert_equal(weights(net), net.evaluated[0])


def scored(on_evaluate, scores, arguments, state, control, metrics):
    metrics["eval_loss"] = next(scores)
    return on_evaluate(arguments, state, control, metrics)


def the_trainer_exports_synchronized_weights_after_a_late_stop(folder):
    class Stopper(transformers.TrainerCallback):
        def on_epoch_end(self, arguments, state, control, **_):
            control.should_training_stop = True

    trainer = loops.make_trainer(Net(), folder, epochs=2, eval_strategy="no", save_strategy="no")
    trainer.add_callback(Exporter())
    gradhook.transformers.register(trainer, every=3, stream=True)
    trainer.add_callback(Stopper())
    assert trainer.train().global_step == loops.STEPS_PER_EPOCH


def the_trainer_resumes_exactly_within_an_epoch(folder):
    """With no evaluation, so an exchange is also under way when an epoch begins."""
    nets, logged = [Net(), Net()], ranks.warnings()
    for net, checkpoint in zip(nets, [None, f"{folder}/checkpoint-3"], strict=True):
        saving = {"eval_strategy": "no", "save_strategy": "steps", "save_steps": 3}
        trainer = loops.make_trainer(net, folder, epochs=2, **saving)
        gradhook.transformers.register(trainer, every=2, stream=True)
        trainer.train(checkpoint)
        dist.barrier()
    assert len(nets[1].batches) == 5 * loops.ACCUMULATED and logged() == ""
    assert_equal(*map(weights, nets))


def the_trainer_stops_all_ranks_after_a_signal(folder):
    def end_the_timer(count):
        if dist.get_rank() == 1 and count == 2:
            jit.jit_manager._enable_checkpoint()

    net = Net(end_the_timer)
    trainer = loops.make_trainer(
        net, folder, enable_jit_checkpoint=True, eval_strategy="no", save_strategy="no"
    )
    [jit] = [each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]
    gradhook.transformers.register(trainer, **RARELY)
    trainer.train()
    dist.barrier()
    assert_equal(load_file(folder / "checkpoint-2/model.safetensors"), weights(net))


def prepared(optimizers=1, registers=True, **keywords):
    """A job under Accelerate, whose `step` takes one with the optimizers at these places."""
    accelerator, net = accelerate.Accelerator(cpu=True), mlp()
    parameters = list(net.parameters())
    groups = [parameters[place::optimizers] for place in range(optimizers)]
    model, *own = accelerator.prepare(net, *[torch.optim.AdamW(each, 0.01) for each in groups])

    def step(number, places=range(optimizers)):
        model.zero_grad()
        accelerator.backward(model(batch(number)).square().mean())
        for place in places:
            own[place].step()

    sync = registers and gradhook.accelerate.register(accelerator, model, **RARELY | keywords)
    return accelerator, model, step, sync


def accelerate_counts_steps_of_several_optimizers(folder):
    accelerator, model, step, sync = prepared(optimizers=2, every=2)
    for number in range(4):
        step(number)
    assert sync.stats()["steps"] == 2
    assert_same_on_all_ranks(weights(model))
    # One that never steps holds up no round.
    for number in range(6):
        step(number, places=[0])
    assert sync.stats()["steps"] == 4
    assert_ranks_differ(model)
    with accelerator.join_uneven_inputs([model]):
        for number in range(1 + 4 * dist.get_rank()):
            step(number)
    assert_same_on_all_ranks(weights(model))


def accelerate_stops_a_wrapper_that_the_collector_has_frozen(folder):
    accelerator, model, step, _ = prepared(registers=False)
    gc.freeze()
    try:
        gradhook.accelerate.register(accelerator, model, **RARELY)
    finally:
        gc.unfreeze()
    step(0)
    assert_ranks_differ(model)


def accelerate_exports_synchronized_weights(folder):
    (accelerator, model, step, _), logged = prepared(), ranks.warnings()
    exports = [
        lambda: accelerator.get_state_dict(model),
        lambda: accelerator.unwrap_model(model).state_dict(),
        lambda: accelerator.save_model(model, folder),
        accelerator.wait_for_everyone,
        accelerator.free_memory,
    ]
    for export in exports:
        step(0)
        # Neither a look at the model nor the use of a copy may end the round.
        net = accelerator.unwrap_model(model)
        for other in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
            assert other.eval().state_dict() and net.training and not other.training
        assert_ranks_differ(model)
        export()
        assert_same_on_all_ranks(weights(model))
    assert logged() == ""
    for _ in range(5):
        step(0)
        accelerator.wait_for_everyone()
    assert "after each of the last 10 steps" in logged()


def accelerate_waits_for_a_rank_that_has_fallen_behind(folder):
    (_, model, step, sync), logged = prepared(), ranks.warnings()
    set_patience(0, lead=LONG_PATIENCE)
    sync._round_began -= LONG_PATIENCE
    step(0)
    time.sleep(SHORT_PATIENCE * dist.get_rank())
    model.eval()
    assert_same_on_all_ranks(weights(model))
    assert logged() == ""


def accelerate_saves_the_weights_after_a_failed_round(folder):
    (accelerator, model, step, _), logged = prepared(every=1), ranks.warnings()
    next(model.parameters()).requires_grad_(False)
    with pytest.raises(gradhook.Error, match="frozen"):
        step(0)
    accelerator.save_state(folder)
    assert "goes without this rank's state" in logged()
    if accelerator.is_main_process:
        assert_equal(load_file(folder / "model.safetensors"), weights(model.module))


def accelerates_main_process_saves_alone(folder):
    (accelerator, model, step, _), logged = prepared(every=3), ranks.warnings()
    step(0)
    if accelerator.is_main_process:
        accelerator.save_state(folder / "met")
    accelerator.wait_for_everyone()
    dist.barrier()
    assert_equal(load_file(folder / "met/model.safetensors"), weights(model.module))
    assert logged() == ""

    set_patience(0)
    for number in range(3):
        step(number)
        if number == 1 and accelerator.is_main_process:
            accelerator.save_state(folder / "alone")
            assert "its own weights" in logged()
    assert_same_on_all_ranks(weights(model))
    set_patience(LONG_PATIENCE)
    accelerator.load_state(folder / "alone")
    assert "lacks rank 1's state" in logged()
    assert_equal(load_file(folder / "alone/model.safetensors"), weights(model.module))


def accelerate_resumes_exactly_when_ranks_are_late(folder):
    accelerator, unbroken, step, _ = prepared(every=3, stream=True)
    step(0)
    set_patience(0)

    def in_turn(call):
        for rank in range(2):
            if rank == dist.get_rank():
                call()
            dist.barrier()

    in_turn(lambda: accelerator.save_state(folder))
    assert_ranks_differ(unbroken)
    for number in range(1, 5):
        step(number)
    for is_registered_first in (True, False):
        accelerator, model, step, _ = prepared(registers=is_registered_first, every=3, stream=True)
        in_turn(functools.partial(accelerator.load_state, folder))
        if not is_registered_first:
            gradhook.accelerate.register(accelerator, model, every=3, stream=True)
        for number in range(1, 5):
            step(number)
        assert_equal(weights(model), weights(unbroken))

    accelerator, model, step, _ = prepared()
    _accelerate_local_steps._LOAD_PATIENCE_SECONDS = SHORT_PATIENCE
    if accelerator.is_main_process:
        accelerator.load_state(folder)
        with torch.no_grad():
            model(batch(0))
        with pytest.raises(gradhook.UsageError, match="call load_state on all processes"):
            step(0)


def goes_on_from_the_weights_if_the_states_do_not_fit(folder):
    accelerator, model, step, _ = prepared()
    step(0)
    accelerator.save_state(folder)
    dist.barrier()

    def assert_goes_on(warning, change):
        if dist.get_rank() == 0:
            change()
        dist.barrier()
        logged = ranks.warnings()
        step(1)
        accelerator.load_state(folder)
        assert warning in logged()
        assert_equal(weights(model.module), load_file(folder / "model.safetensors"))
        dist.barrier()

    accelerator, model, step, _ = prepared(every=2, stream=True)
    assert_goes_on("the state's rounds don't stream", lambda: None)
    assert_goes_on("other weights", lambda: save_file(weights(mlp()), folder / "model.safetensors"))
    assert_goes_on(
        "no state of local steps", lambda: shutil.rmtree(folder / "gradhook_local_steps")
    )


def refuses_what_it_can_not_honour(folder):
    accelerator, model, step, _ = prepared(registers=False)

    def assert_refused(cause, *arguments, error=gradhook.UsageError, **keywords):
        with pytest.raises(error, match=cause):
            gradhook.accelerate.register(accelerator, model, *arguments, **keywords)

    for name in ("stream", "overlap", "lr", "momentum", "offload"):
        assert_refused(f"{name} is for local steps", "quantize", **{name: 1})
    assert_refused("transport has no use", transport="nccl", **RARELY)
    assert_refused("leave out group", group=dist.group.WORLD, **RARELY)
    assert_refused("prepared optimizers", optimizer=torch.optim.SGD(model.parameters()), **RARELY)
    assert_refused("every must be", "quantize", every=0)
    accelerator.state.distributed_type, kind = (
        accelerate.DistributedType.FSDP,
        accelerator.distributed_type,
    )
    assert_refused("can't shard a model within each site", **RARELY)
    accelerator.state.distributed_type = kind
    # After a refusal, DDP still averages.
    step(0)
    assert_same_on_all_ranks(weights(model))
    gradhook.accelerate.register(accelerator, model, "quantize")
    assert_refused("DDP has the communication hook", **RARELY)

    accelerator, model, step, _ = prepared()
    assert_refused("already takes local steps", "quantize")
    assert_refused("already takes local steps", **RARELY)


def lightning_takes_manual_steps_and_a_second_fit(folder):
    class Manual(Module):
        def training_step(self, batch):
            self.manual_backward(self.net(**batch)["loss"])
            for optimizer in self.optimizers():
                optimizer.step()
                optimizer.zero_grad()

        def on_train_batch_end(self, outputs, batch, index):
            assert_same_on_all_ranks(weights(self)) if index == 2 else assert_ranks_differ(self)

        def configure_optimizers(self):
            return [torch.optim.SGD(each.parameters(), 0.1) for each in self.net.layers[:3:2]]

    module, callback = Manual(Net()), gradhook.lightning.Callback("quantize", every=3)
    module.automatic_optimization = False
    trainer = lightning_trainer(callback, limit_val_batches=0)
    for epochs in (1, 2):
        trainer.fit_loop.max_epochs = epochs
        trainer.fit(module, loader(DATA[32:]))
        assert_same_on_all_ranks(weights(module))
        assert callback.sync.stats()["steps"] == 2 * epochs


def lightning_saves_again_once_a_late_rank_has_come(folder):
    class Saving(Module):
        def on_train_batch_end(self, outputs, batch, index):
            if index in (0, 1):
                file = folder / str(index)
                while dist.get_rank() == 1 and not file.exists():
                    time.sleep(0.01)
                self.trainer.save_checkpoint(file, weights_only=index == 0)
                assert_equal(torch.load(file)["state_dict"], weights(self))

    set_patience(0)
    logged = ranks.warnings()
    module, callback = Saving(Net()), gradhook.lightning.Callback(**RARELY)
    trainer = lightning_trainer(callback, max_epochs=1, limit_val_batches=0)
    trainer.fit(module, loader(DATA[32:]))
    assert len(torch.load(folder / "1")["gradhook_local_steps"]) == 2 and logged() == ""


def lightning_ends_with_the_same_averaged_weights(folder):
    module, averaging = Module(Net()), WeightAveraging()
    callbacks = averaging, gradhook.lightning.Callback(every=3)
    trainer = lightning_trainer(
        *callbacks, max_epochs=1, limit_val_batches=0, enable_checkpointing=False
    )
    trainer.fit(module, loader(DATA[32:]))
    first, second = gathered([*averaging._average_model.module.parameters()])
    means = [one + (other - one) / 2 for one, other in zip(first, second, strict=True)]
    assert_equal([*module.parameters()], means)


def lightning_searches_for_a_rate(folder):
    results = []
    for searches in (False, True):
        module, callback = Module(Net()), gradhook.lightning.Callback("quantize", every=3)
        trainer = lightning_trainer(
            callback, max_epochs=1, limit_val_batches=0, default_root_dir=folder
        )
        if searches:
            Tuner(trainer).lr_find(module, loader(DATA[32:]), num_training=2, update_attr=False)
        trainer.fit(module, loader(DATA[32:]))
        assert trainer.global_step == 4
        results.append(weights(module))
    assert_equal(*results)


def lightning_resumes_a_sharded_model(folder):
    class Sharded(Module):
        def configure_model(self):
            sites = (2, dist.get_world_size() // 2)
            mesh = init_device_mesh("cpu", sites, mesh_dim_names=("site", "shard"))
            fully_shard(self.net, mesh=mesh["shard"])

    def train(epochs, checkpoint=None):
        size, module = dist.get_world_size(), Sharded(Net())
        del module.net.layers[-1]
        trainer = lightning_trainer(
            ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
            gradhook.lightning.Callback("quantize", every=3),
            strategy=ModelParallelStrategy(size, 1),
            devices=size,
            max_epochs=epochs,
            limit_val_batches=0,
        )
        trainer.fit(module, loader(DATA[32:]), ckpt_path=checkpoint)
        return {name: each.full_tensor() for name, each in module.named_parameters()}

    logged, unbroken = ranks.warnings(), train(2)
    assert_same_on_all_ranks(unbroken)
    assert_equal(train(2, folder / "epoch=0.ckpt"), unbroken)
    assert logged() == ""


def resume_on_more_ranks(folder):
    """From the checkpoints of `matches_a_loop_by_hand_and_resumes_exactly`."""
    for framework, loop in LOOPS.items():
        net, logged = Net(), ranks.warnings()
        loop(
            net,
            folder.parent / f"matches_a_loop_by_hand_and_resumes_exactly-{framework}/0",
            SETTINGS[0],
            resumes=True,
        )
        assert "is from 2 ranks, and this job has 3" in logged() and net.batches
        assert_same_on_all_ranks(weights(net))


def run_cases(folder, names):
    """Each one's traceback, or None, up to the first failure."""
    as_under_torchrun()
    # The frameworks collect garbage often, which is slow with all that they have imported.
    gc.freeze()
    outcomes = {}
    for name in names:
        function, *arguments = name.split("-")
        set_patience(LONG_PATIENCE)
        try:
            globals()[function](folder / name, *arguments)
            dist.barrier()
        except BaseException:
            return outcomes | {name: traceback.format_exc()}
        outcomes[name] = None
    return outcomes
