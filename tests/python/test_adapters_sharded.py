"""Each framework under FSDP2, on two replicas of two shards, resumed from its own checkpoint."""

import os

import torch
import torch.distributed as dist
from hsdp import Net, mesh, sharded
from models import CONSERVING_DGC
from ranks import assert_same_on_all_ranks, on_ranks
from test_adapters import DATA, LOADER, as_under_torchrun, assert_same_state, state_of
from test_fsdp import native

pytestmark = native

STEPS_PER_EPOCH = 2
# Its sums don't depend on the buckets, and it loses much without its state.
POLICY = {"hook": "dgc", "options": CONSERVING_DGC}


def assert_resumes(train):
    """`train(epochs, resumes)` returns the model and the hook."""

    def weights(model):
        return {name: weight.full_tensor() for name, weight in model.named_parameters()}

    as_under_torchrun()
    unbroken = weights(train(2, resumes=False)[0])
    train(1, resumes=False)
    model, hook = train(2, resumes=True)
    stats = hook.stats()
    assert stats["steps"] == 2 * STEPS_PER_EPOCH and stats["sent_bytes"] < stats["dense_bytes"] / 2
    assert_same_on_all_ranks(weights(model))
    torch.testing.assert_close(weights(model), unbroken, rtol=0, atol=0)


def as_if_on_gpus():
    """Accelerate offers FSDP only on accelerators. Its code for that runs on the CPU too."""
    import accelerate

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.PartialState(cpu=True).distributed_type = accelerate.DistributedType.MULTI_GPU
    os.environ["ACCELERATE_USE_CPU"] = "true"
    return accelerate.ParallelismConfig(dp_replicate_size=2, dp_shard_size=2)


@on_ranks(4)
def test_accelerate(tmp_path):
    import accelerate
    import gradhook.accelerate

    def train(epochs, resumes):
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2,
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=["Block"],
        )
        accelerator = accelerate.Accelerator(fsdp_plugin=plugin, parallelism_config=as_if_on_gpus())
        model = Net().requires_grad_()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer, loader = accelerator.prepare(model, optimizer, LOADER)

        def run_epoch():
            for inputs in loader:
                optimizer.zero_grad()
                accelerator.backward(model(inputs).square().mean())
                optimizer.step()

        if resumes:
            accelerator.load_state(tmp_path)
        hook = gradhook.accelerate.register(accelerator, model, **POLICY)
        if resumes:
            saved = state_of(hook)
            run_epoch()
            accelerator.load_state(tmp_path)
            assert_same_state(hook, saved)
        for _ in range(resumes, epochs):
            run_epoch()
        accelerator.save_state(tmp_path)
        dist.barrier()
        return model, hook

    assert_resumes(train)


@on_ranks(4)
def test_transformers_trainer(tmp_path):
    import gradhook.transformers
    import transformers

    class Model(Net):
        def forward(self, inputs):
            return {"loss": super().forward(inputs).square().mean()}

    def train(epochs, resumes):
        as_if_on_gpus()
        arguments = transformers.TrainingArguments(
            tmp_path,
            fsdp=True,
            fsdp_config={
                "version": 2,
                "transformer_layer_cls_to_wrap": ["Block"],
                "state_dict_type": "SHARDED_STATE_DICT",
            },
            per_device_train_batch_size=4,
            num_train_epochs=epochs,
            lr_scheduler_type="constant",
            save_strategy="epoch",
            disable_tqdm=True,
            use_cpu=True,
        )
        arguments.parallelism_config = as_if_on_gpus()
        trainer = transformers.Trainer(
            Model().requires_grad_(), arguments, train_dataset=[{"inputs": row} for row in DATA]
        )
        callback = gradhook.transformers.register(trainer, **POLICY)
        trainer.train(f"{tmp_path}/checkpoint-{STEPS_PER_EPOCH}" if resumes else None)
        dist.barrier()
        trainers.append((trainer, callback))
        return trainer.model, callback.hook

    trainers = []
    assert_resumes(train)
    (_, first_epoch), (trainer, callback) = trainers[1:]
    trainer.state.best_model_checkpoint = f"{tmp_path}/checkpoint-{STEPS_PER_EPOCH}"
    trainer._load_best_model()
    assert_same_state(callback.hook, state_of(first_epoch.hook))
    # Accelerate can't save the optimizer of a model with empty shards once it has prepared it twice.
    trainer.args.save_strategy = "no"
    trainer.train()
    assert callback.hook.stats()["steps"] == 3 * STEPS_PER_EPOCH


@on_ranks(4)
def test_lightning(tmp_path):
    import gradhook.lightning
    import lightning
    from lightning.pytorch.tuner import Tuner

    class Module(lightning.LightningModule):
        def configure_model(self):
            if not hasattr(self, "net"):
                self.net = sharded(mesh())

        def training_step(self, inputs, index):
            return self.net(inputs).square().mean()

        def configure_optimizers(self):
            # A search adds this key, and Lightning then can't load a checkpoint without it.
            return torch.optim.SGD([{"params": self.parameters(), "initial_lr": 0.1}], lr=0.1)

    def train(epochs, resumes):
        module, callback = Module(), gradhook.lightning.Callback(**POLICY)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=4,
            strategy=lightning.pytorch.strategies.ModelParallelStrategy(4, 1),
            callbacks=[callback],
            max_epochs=1,
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
            enable_checkpointing=False,
        )
        trainer.fit_loop.max_epochs = epochs if resumes else 1
        trainer.fit(module, LOADER, ckpt_path=tmp_path / "last" if resumes else None)
        if epochs == 2 and not resumes:
            trainer.fit_loop.max_epochs = 2
            # The earlier hook is still on the model, and takes the search's steps.
            Tuner(trainer).lr_find(module, LOADER, num_training=2, update_attr=False)
            trainer.fit(module, LOADER)
        trainer.save_checkpoint(tmp_path / "last")
        dist.barrier()
        return module, callback.hook

    assert_resumes(train)
