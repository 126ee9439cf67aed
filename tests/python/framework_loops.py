"""One small job in each framework, with accumulation, clipping, a scheduler and a scaler.

Each loop evaluates and saves after every epoch, and takes `register`'s keywords, or None for DDP.
It returns the adapter's `sync`, or without `every` its hook.
"""

import copy
import warnings

import accelerate
import gradhook.accelerate
import gradhook.lightning
import gradhook.transformers
import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from models import mlp
from test_adapters import lightning_trainer

STEPS_PER_EPOCH, ACCUMULATED, BATCH, LIMIT = 4, 2, 4, 0.1
_INPUTS = torch.randn(64, 32, generator=torch.Generator().manual_seed(0))
# One sample overflows, so in each epoch one rank alone skips a step.
DATA = [{"inputs": x, "labels": torch.tensor(1.0)} for x in _INPUTS]
DATA[21]["labels"] = torch.tensor(torch.inf)

warnings.filterwarnings("ignore")


class Net(torch.nn.Module):
    accepts_loss_kwargs = False

    def __init__(self, before_batch=None):
        super().__init__()
        self.layers = mlp().append(torch.nn.BatchNorm1d(32))
        self.batches, self.evaluated, self.before_batch = [], [], before_batch

    def forward(self, inputs, labels, **counts):
        if self.training:
            if self.before_batch:
                self.before_batch(len(self.batches))
            self.batches.append({"inputs": inputs, "labels": labels})
        else:
            self.evaluated.append(weights(self))
        with torch.autocast("cpu", enabled=False):
            return {"loss": ((self.layers(inputs) - inputs).square().mean(1) * labels).mean()}


def weights(model):
    """Without `state_dict()`, which may synchronize."""
    named = [*model.named_parameters(), *model.named_buffers()]
    return {name: each.detach().clone() for name, each in named}


def loader(data=DATA):
    return torch.utils.data.DataLoader(data, batch_size=BATCH)


def optimizer_and_scheduler(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def give_scaler(accelerator):
    """Accelerate makes one only for a GPU."""
    accelerator.scaler = torch.amp.GradScaler("cpu")
    accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(
        accelerator._optimizers[0].optimizer
    )
    return accelerator


def make_trainer(net, folder, epochs=1, **arguments):
    defaults = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "no"}
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=epochs,
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=ACCUMULATED,
        max_grad_norm=LIMIT,
        disable_tqdm=True,
        **defaults | arguments,
    )
    trainer = transformers.Trainer(
        net, arguments, None, DATA, DATA[:8], optimizers=optimizer_and_scheduler(net)
    )
    give_scaler(trainer.accelerator)
    return trainer


def with_trainer(net, folder, keywords, resumes=False):
    trainer = make_trainer(net, folder / "resumed" if resumes else folder, epochs=2)
    callback = keywords is not None and gradhook.transformers.register(trainer, **keywords)
    trainer.train(f"{folder}/checkpoint-{STEPS_PER_EPOCH}" if resumes else None)
    return callback and (callback.sync or callback.hook)


def with_accelerate(net, folder, keywords, resumes=False):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATED)
    model, optimizer, scheduler, batches = give_scaler(accelerator).prepare(
        net, *optimizer_and_scheduler(net), loader()
    )
    sync = keywords is not None and gradhook.accelerate.register(accelerator, model, **keywords)
    if resumes:
        accelerator.load_state(folder / "0")
    for epoch in range(resumes, 2):
        model.train()
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), LIMIT)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            model(**next(iter(loader())))
        accelerator.save_state(folder / str(epoch))
    return sync


class Module(lightning.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def validation_step(self, batch):
        self.net(**batch)

    def configure_optimizers(self):
        optimizer, scheduler = optimizer_and_scheduler(self)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def with_lightning(net, folder, keywords, resumes=False):
    callbacks = [] if keywords is None else [gradhook.lightning.Callback(**keywords)]
    trainer = lightning_trainer(
        ModelCheckpoint(folder / "resumed" if resumes else folder, "{epoch}", save_top_k=-1),
        *callbacks,
        devices=torch.distributed.get_world_size(),
        enable_checkpointing=True,
        enable_model_summary=False,
        max_epochs=2,
        num_sanity_val_steps=0,
        accumulate_grad_batches=ACCUMULATED,
        gradient_clip_val=LIMIT,
        plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")),
    )
    checkpoint = folder / "epoch=0.ckpt" if resumes else None
    trainer.fit(Module(net), loader(), loader(DATA[:8]), ckpt_path=checkpoint)
    return callbacks and (callbacks[0].sync or callbacks[0].hook)


def by_hand(batches, rates, keywords, prefix=""):
    """What `LocalSGD` makes of the same batches and rates: the weights after each epoch."""
    net, scaler, rates, results = Net(), torch.amp.GradScaler("cpu"), copy.copy(rates), []
    optimizer, _ = optimizer_and_scheduler(net)
    optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=rates.pop(0)))
    sync = gradhook.LocalSGD(
        torch.nn.ModuleDict({prefix: net}) if prefix else net, optimizer, **keywords
    )
    for count, batch in enumerate(batches, 1):
        scaler.scale(net(**batch)["loss"] / ACCUMULATED).backward()
        if count % ACCUMULATED == 0:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(net.parameters(), LIMIT)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            sync.step()
        if count % (ACCUMULATED * STEPS_PER_EPOCH) == 0:
            sync.synchronize()
            results.append(weights(net))
    return results
