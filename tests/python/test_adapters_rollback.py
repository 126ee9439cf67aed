"""Whenever a framework takes the weights back or keeps them, the hook's state goes with them."""

import copy
import shutil
import time

import gradhook
import pytest
import torch
import torch.distributed as dist
from models import batch, mlp
from ranks import on_ranks, warnings
from test_adapters import (
    STEPS_PER_EPOCH,
    as_under_torchrun,
    assert_same_state,
    lightning_module,
    lightning_trainer,
    state_of,
    transformers_model,
    transformers_trainer,
)

# Its sums don't depend on the buckets, and it loses much without its state.
HOOK = "topk"
NO_STATE = {"gradhook": 0}


def accelerate_job():
    import accelerate

    as_under_torchrun()
    accelerator, model = accelerate.Accelerator(cpu=True), mlp()
    # Plain SGD has no state that would show a load.
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.5))

    def train(*steps):
        for step in steps:
            optimizer.zero_grad()
            accelerator.backward(model(batch(step)).square().mean())
            optimizer.step()
        return copy.deepcopy(model.state_dict())

    return accelerator, model, train


def save(accelerator, folder):
    accelerator.save_state(folder)
    dist.barrier()


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@on_ranks(2)
def test_accelerate_loads_before_register_and_in_mid_run(tmp_path):
    accelerator, model, train = accelerate_job()
    save(accelerator, plain := tmp_path / "plain")
    early, early_model, _ = accelerate_job()
    early.load_state(plain)
    from gradhook._comm import _store_barrier
    from gradhook.accelerate import register

    with pytest.raises(gradhook.UsageError, match="import gradhook.accelerate before"):
        register(early, early_model, HOOK)

    logged, hook = warnings(), register(accelerator, model, HOOK)
    first = train(0, 1)
    save(accelerator, folder := tmp_path / "hooked")
    saved, unbroken = state_of(hook), train(2, 3)
    accelerator.load_state(folder)
    assert_same_state(hook, saved)
    assert_equal(train(2, 3), unbroken)

    # Each rank gives up waiting for the other, and the folder is gone by the next step.
    _store_barrier.PATIENCE_SECONDS, patience = 0, _store_barrier.PATIENCE_SECONDS
    for rank in range(2):
        if dist.get_rank() == rank:
            shutil.copytree(folder, tmp_path / "copy")
            accelerator.load_state(tmp_path / "copy")
            shutil.rmtree(tmp_path / "copy")
        dist.barrier()
    hook.set_epoch(7)
    save(accelerator, tmp_path / "again")
    assert_equal(train(2, 3), unbroken)
    assert '"epoch":7' in hook.state_dict()["gradhook"] and logged() == ""
    _store_barrier.PATIENCE_SECONDS = patience

    accelerator.load_state(plain)
    assert_same_state(hook, NO_STATE)
    assert_equal(train(0, 1), first)
    assert logged() == "the checkpoint has no gradhook state, so the hook starts at its step 0"

    accelerator, model, train = accelerate_job()
    accelerator.load_state(tmp_path / "again")
    assert_same_state(register(accelerator, model, HOOK), saved)
    assert_equal(train(2, 3), unbroken)

    # By then the checkpoint's residual is that of other weights.
    accelerator, model, train = accelerate_job()
    accelerator.load_state(folder)
    train(2)
    assert_same_state(register(accelerator, model, HOOK), NO_STATE)


@on_ranks(2)
def test_lightning_searches_tests_and_fits_again(tmp_path):
    import gradhook.lightning
    from gradhook._comm import _store_barrier
    from lightning.pytorch.callbacks import LearningRateFinder
    from lightning.pytorch.tuner import Tuner

    batches = torch.utils.data.DataLoader(list(map(batch, range(STEPS_PER_EPOCH))), batch_size=None)
    search = {"num_training_steps": 3, "early_stop_threshold": None, "update_attr": False}

    class SearchInMidRun(LearningRateFinder):
        def on_fit_start(self, *_):
            pass

        def on_train_epoch_start(self, trainer, module):
            if trainer.current_epoch == 1:
                self.lr_find(trainer, module)

    def start(*others):
        callback, module = gradhook.lightning.Callback(HOOK), lightning_module(0)
        keywords = {"enable_checkpointing": False, "use_distributed_sampler": False}
        trainer = lightning_trainer(callback, *others, default_root_dir=tmp_path, **keywords)

        def fit(epochs, module=module, **keywords):
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(module, batches, **keywords)
            return copy.deepcopy(module.state_dict()), state_of(callback.hook)

        return trainer, module, fit

    logged, (trainer, module, fit) = warnings(), start()
    fit(1)
    trainer.save_checkpoint(tmp_path / "weights.ckpt", weights_only=True)
    # A rank that is late costs a second write, and not its residual.
    _store_barrier.PATIENCE_SECONDS = 0.1
    time.sleep(0.5 * dist.get_rank())
    trainer.save_checkpoint(file := tmp_path / "first.ckpt")
    unbroken = fit(2)
    assert unbroken[1]["gradhook"] == 2 * STEPS_PER_EPOCH
    assert_equal(fit(2, ckpt_path=file), unbroken)

    # The weights go back to the first epoch's, while the trainer counts on.
    trainer.test(module, batches, ckpt_path=file)
    assert_equal(fit(3), unbroken)

    # Lightning ends the epoch that a search interrupts, with or without a hook.
    searched = start(SearchInMidRun(**search))[2](3)
    assert_equal(searched, start()[2](searched[1]["gradhook"] // STEPS_PER_EPOCH))
    assert_equal(start(LearningRateFinder(**search))[2](2), unbroken)
    tuned, tuned_module, fit_tuned = start()
    fit_tuned(1)
    tuned.fit_loop.max_epochs = 2
    Tuner(tuned).lr_find(tuned_module, batches, num_training=3, update_attr=False)
    assert_equal(fit_tuned(2), unbroken)

    assert fit_tuned(3, lightning_module(0))[1]["gradhook"] == STEPS_PER_EPOCH
    assert logged() == ""
    trainer.test(module, batches, ckpt_path=tmp_path / "weights.ckpt")
    assert fit(4)[1]["gradhook"] == STEPS_PER_EPOCH and "no gradhook state" in logged()


@on_ranks(2)
def test_the_trainer_trains_again(tmp_path):
    import gradhook.transformers
    import transformers
    from gradhook._comm import _store_barrier

    def start(name, **keywords):
        trainer = transformers_trainer(tmp_path / name, num_train_epochs=2, **keywords)
        callback, starts = gradhook.transformers.register(trainer, HOOK), []

        class Watch(transformers.TrainerCallback):
            def on_train_begin(self, *_, **__):
                starts.append(state_of(callback.hook))

            def on_save(self, *_, **__):
                saves.append(state_of(callback.hook))

        trainer.add_callback(Watch())
        return trainer, callback, starts

    as_under_torchrun()
    logged, saves = warnings(), []
    best = {"load_best_model_at_end": True, "metric_for_best_model": "runtime"}
    trainer, callback, starts = start("best", save_strategy="epoch", eval_strategy="epoch", **best)
    # The first epoch's is the best.
    trainer.evaluate = lambda **_: {"eval_runtime": -trainer.state.global_step}
    trainer.train()
    assert saves[0]["gradhook"] == STEPS_PER_EPOCH
    assert_same_state(callback.hook, saves[0])
    # From here on the ranks miss each other, and load the best state when they train again.
    _store_barrier.PATIENCE_SECONDS = 0
    trainer.train()
    assert_equal(starts[1], saves[0])
    trainer.train(f"{tmp_path}/best/checkpoint-{STEPS_PER_EPOCH}")
    assert_equal(starts[2], saves[2])

    trainer.optimizer, trainer.args.learning_rate = None, 0.125
    trainer.train()
    assert_equal(starts[3], saves[2])
    assert '"lr":"0.125"' in callback.hook.state_dict()["gradhook"]

    trainer, callback, starts = start("retry", save_strategy="no", auto_find_batch_size=True)

    def run_out_of_memory(*_):
        if len(starts) == 1 and trainer.state.global_step == 2:
            saves.append(state_of(callback.hook))
            raise RuntimeError("CUDA out of memory.")

    trainer.model.layers.register_forward_hook(run_out_of_memory)
    trainer.train()
    assert saves[-1]["gradhook"] == 2
    assert_equal(starts[1], saves[-1])

    # As in `hyperparameter_search`.
    trainer, callback, starts = start("search", save_strategy="no", model_init=transformers_model)
    trials = [trainer.train() and state_of(callback.hook) for _ in range(2)]
    assert_equal(starts, [NO_STATE, NO_STATE])
    assert_equal(*trials)
    assert logged() == ""

    trainer, callback, starts = start("weights", save_strategy="epoch", save_only_model=True)
    trainer.train()
    dist.barrier()
    trainer.train(f"{tmp_path}/weights/checkpoint-{STEPS_PER_EPOCH}")
    assert_equal(starts[1], NO_STATE)
    assert "no gradhook state" in logged()
