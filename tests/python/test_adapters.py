"""Each framework calls the hook on two ranks, and resumes it from its own checkpoint."""

import os

import pytest
import torch
import torch.distributed as dist
from models import POWERSGD, mlp
from ranks import assert_same_on_all_ranks, on_ranks

DATA = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
STEPS_PER_EPOCH = 4


def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")


def assert_resumes(train):
    """`train(epochs, resumes)` returns the weights and the hook."""
    as_under_torchrun()
    unbroken, _ = train(2, resumes=False)
    train(1, resumes=False)
    resumed, hook = train(2, resumes=True)
    stats = hook.stats()
    assert stats["steps"] == 2 * STEPS_PER_EPOCH and stats["sent_bytes"] < stats["dense_bytes"] / 5
    assert_same_on_all_ranks(resumed)
    torch.testing.assert_close(resumed, unbroken, rtol=1e-5, atol=1e-7)
    return hook


@on_ranks(2)
def test_lightning(tmp_path):
    import gradhook.lightning
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def training_step(self, inputs, index):
            return self.layers(inputs).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5, momentum=0.5)

    def train(epochs, resumes, policy=("powersgd", POWERSGD)):
        module, callback = Module(), gradhook.lightning.Callback(policy[0], options=policy[1])
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=2,
            strategy="ddp",
            max_epochs=epochs,
            callbacks=[callback],
            **quiet,
        )
        file, loader = tmp_path / "last.ckpt", torch.utils.data.DataLoader(DATA, batch_size=4)
        trainer.fit(module, loader, ckpt_path=file if resumes else None)
        trainer.save_checkpoint(file)
        return module.state_dict(), callback.hook

    assert '"epoch":1' in assert_resumes(train).state_dict()["gradhook"]
    with pytest.raises(gradhook.ConfigError, match="momentum=0.5"):
        train(1, False, ("dgc", {}))


@on_ranks(2)
def test_accelerate(tmp_path):
    import accelerate
    import gradhook.accelerate

    def train(epochs, resumes):
        accelerator, model = accelerate.Accelerator(cpu=True), mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
        loader = torch.utils.data.DataLoader(DATA, batch_size=4)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        with pytest.raises(gradhook.ConfigError, match="SGD.*momentum=0.5"):
            gradhook.accelerate.register(accelerator, model, "dgc")
        hook = gradhook.accelerate.register(accelerator, model, "powersgd", options=POWERSGD)
        if resumes:
            accelerator.load_state(tmp_path)
        for _ in range(resumes, epochs):
            for inputs in loader:
                optimizer.zero_grad()
                accelerator.backward(model(inputs).square().mean())
                optimizer.step()
        accelerator.save_state(tmp_path)
        dist.barrier()
        return model.state_dict(), hook

    assert_resumes(train)


@on_ranks(2)
def test_transformers_trainer(tmp_path):
    import gradhook.transformers
    import transformers

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def forward(self, inputs):
            return {"loss": self.layers(inputs).square().mean()}

    def train(epochs, resumes):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=True,
            num_train_epochs=epochs,
            per_device_train_batch_size=4,
            optim="sgd",
            learning_rate=0.5,
            lr_scheduler_type="constant",
            save_strategy="epoch",
            disable_tqdm=True,
        )
        model = Model()
        trainer = transformers.Trainer(
            model, arguments, train_dataset=[{"inputs": x} for x in DATA]
        )
        callback = gradhook.transformers.register(trainer, "powersgd", options=POWERSGD)
        trainer.train(f"{tmp_path}/checkpoint-{STEPS_PER_EPOCH}" if resumes else None)
        dist.barrier()
        return model.state_dict(), callback.hook

    assert '"epoch":1' in assert_resumes(train).state_dict()["gradhook"]


def test_with_one_process_the_hook_is_left_out_with_a_warning(caplog):
    import accelerate
    import gradhook.accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    assert gradhook.accelerate.register(accelerator, accelerator.prepare(mlp()), "dense") is None
    assert "one process" in caplog.text
