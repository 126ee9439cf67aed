"""Each framework calls the hook on two ranks, and resumes it from its own checkpoint."""

import copy
import csv
import os

import pytest
import torch
import torch.distributed as dist
from models import AT_ONCE, POWERSGD, backward, gradients, mean_residuals, mlp
from ranks import assert_same_on_all_ranks, on_ranks, warnings
from torch.nn.parallel import DistributedDataParallel

DATA = torch.randn(32, 32, generator=torch.Generator().manual_seed(0))
LOADER = torch.utils.data.DataLoader(DATA, batch_size=4)
STEPS_PER_EPOCH = 4


def as_under_torchrun():
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")
    os.environ.update(TORCHELASTIC_RUN_ID="test", GROUP_RANK="0")


def state_of(hook):
    """The hook's step and tensors."""
    state = hook.state_dict()
    return state | {"gradhook": hook.stats()["steps"]}


def assert_same_state(hook, expected):
    torch.testing.assert_close(state_of(hook), expected, rtol=0, atol=0)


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


def lightning_module(momentum=0.5, fails=False):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def training_step(self, inputs, index):
            if fails and index == 2:
                raise MemoryError
            return self.layers(inputs).square().mean()

        def test_step(self, inputs, index):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5, momentum=momentum)

    return Module()


def lightning_trainer(*callbacks, **keywords):
    import lightning

    as_under_torchrun()
    defaults = {
        "devices": 2,
        "strategy": "ddp",
        "logger": False,
        "enable_progress_bar": False,
        "enable_checkpointing": len(callbacks) > 1,
    }
    return lightning.Trainer(accelerator="cpu", callbacks=list(callbacks), **defaults | keywords)


@on_ranks(2)
def test_lightning(tmp_path):
    import gradhook.lightning

    def train(epochs, resumes, policy=("powersgd", POWERSGD)):
        module, callback = (
            lightning_module(),
            gradhook.lightning.Callback(policy[0], options=policy[1]),
        )
        trainer, file = lightning_trainer(callback, max_epochs=epochs), tmp_path / "last.ckpt"
        trainer.fit(module, LOADER, ckpt_path=file if resumes else None)
        trainer.save_checkpoint(file)
        return module.state_dict(), callback.hook

    assert '"epoch":1' in assert_resumes(train).state_dict()["gradhook"]
    with pytest.raises(gradhook.ConfigError, match="momentum=0.5"):
        train(1, False, ("dgc", {}))


@on_ranks(2)
def test_lightning_keeps_the_state_for_a_second_fit_and_refuses_clipping():
    import gradhook.lightning

    logged, weights = warnings(), []
    callback = gradhook.lightning.Callback("dgc", options=AT_ONCE["dgc"])
    for fits in [[2], [1, 2]]:
        module, trainer = lightning_module(0), lightning_trainer(callback)
        for epochs in fits:
            trainer.fit_loop.max_epochs = epochs
            trainer.fit(module, LOADER)
        assert callback.hook.stats()["steps"] == 2 * STEPS_PER_EPOCH
        weights.append(module.state_dict())
    torch.testing.assert_close(*weights)
    assert logged() == ""

    def assert_refused(cure, **keywords):
        with pytest.raises(gradhook.ConfigError, match=cure):
            lightning_trainer(callback, max_epochs=1, **keywords).fit(module, LOADER)
        torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)

    before = copy.deepcopy(module.state_dict())
    assert_refused("leave gradient_clip_val out", gradient_clip_val=1)
    module.configure_gradient_clipping = lambda optimizer, **_: module.clip_gradients(optimizer, 1)
    assert_refused("don't call clip_gradients")

    callback = gradhook.lightning.Callback("topk")
    lightning_trainer(callback, max_epochs=1, gradient_clip_val=1).fit(module, LOADER)
    with pytest.raises(gradhook.ConfigError, match="leave gradient_clip_val out"):
        callback.hook.swap("dgc")


@on_ranks(2)
def test_lightning_writes_its_emergency_checkpoint(tmp_path, test_hooks):
    import gradhook.lightning
    from gradhook._checkpoint import _gathered_states
    from gradhook._comm._groups import Timeout
    from lightning.pytorch.callbacks import OnExceptionCheckpoint

    def saved_after(error, module, hook, **options):
        callback = gradhook.lightning.Callback(hook, options=options)
        emergency = OnExceptionCheckpoint(tmp_path, error.__name__)
        with pytest.raises(error):
            lightning_trainer(callback, emergency, max_epochs=1).fit(module, LOADER)
        return torch.load(emergency.ckpt_path, weights_only=False), callback.hook

    logged, failing = warnings(), test_hooks / "misbehaving.wasm"
    saved, _ = saved_after(gradhook.HookError, lightning_module(), failing, fault="trap", step=2)
    assert saved["global_step"] == 2 and "gradhook" not in saved
    assert "without the hook's state" in logged()

    saved, hook = saved_after(MemoryError, lightning_module(fails=True), "topk")
    own = saved["gradhook"][dist.get_rank()]
    assert torch.equal(
        own["layers.0.weight/residual"], hook.state_dict()["layers.0.weight/residual"]
    )

    # Only rank 0 fails, while the other is busy.
    _gathered_states._EMERGENCY_PATIENCE_SECONDS = 0.2
    states = _gathered_states.GatheredStates(Timeout(dist.group.WORLD))
    if dist.get_rank() == 0:
        [own] = states.gather(hook.state_dict, 2, is_emergency=True)
        assert '"rank":0' in own["gradhook"] and "not all ranks saved" in logged()
    dist.barrier()


@on_ranks(2)
def test_accelerate_gives_each_model_a_folder_and_refuses_clipping(tmp_path):
    import accelerate
    import gradhook.accelerate

    def start(hooked):
        accelerator = accelerate.Accelerator(cpu=True)
        models = accelerator.prepare(mlp(), mlp())
        hooks = [gradhook.accelerate.register(accelerator, models[at], "dgc") for at in hooked]
        return accelerator, models, hooks

    def residuals(hooks):
        return [mean_residuals(hook) for hook in hooks]

    as_under_torchrun()
    accelerator, models, hooks = start([0, 1])
    for step, model in enumerate(models):
        backward(model, step)
        accelerator.clip_grad_norm_(model.parameters(), float("inf"))
    update = gradients(models[0])
    for clip in (accelerator.clip_grad_norm_, accelerator.clip_grad_value_):
        with pytest.raises(gradhook.ConfigError, match="don't call the accelerator's clip_grad"):
            clip(models[0].parameters(), 1e-9)
    torch.testing.assert_close(gradients(models[0]), update, rtol=0, atol=0)
    backward(other := mlp(), 0)
    assert accelerator.clip_grad_norm_(other.parameters(), max_norm=1e-9) > 0
    accelerator.save_state(tmp_path)
    dist.barrier()
    accelerator, _, resumed = start([1, 0])
    accelerator.load_state(tmp_path)
    torch.testing.assert_close(residuals(resumed), residuals(hooks)[::-1], rtol=0, atol=0)
    assert all(hook.stats()["steps"] == 1 for hook in resumed)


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


def transformers_model():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = mlp()

        def forward(self, inputs):
            return {"loss": self.layers(inputs).square().mean()}

    return Model()


def transformers_trainer(folder, model_init=None, **keywords):
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=4,
        optim="sgd",
        learning_rate=0.5,
        lr_scheduler_type="constant",
        disable_tqdm=True,
        **keywords,
    )
    model, data = None if model_init else transformers_model(), [{"inputs": x} for x in DATA]
    return transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data[:8], model_init=model_init
    )


@on_ranks(2)
def test_the_trainer_saves_on_all_ranks_when_one_is_told_to_stop_and_refuses_clipping(tmp_path):
    import gradhook.transformers

    as_under_torchrun()
    trainer = transformers_trainer(tmp_path, enable_jit_checkpoint=True, save_strategy="no")
    [jit] = [each for each in trainer.callback_handler.callbacks if hasattr(each, "jit_manager")]
    callback = gradhook.transformers.register(trainer, "dgc")

    def end_the_timer(*_):
        if dist.get_rank() == 1 and trainer.state.global_step == 1:
            jit.jit_manager._enable_checkpoint()

    with pytest.raises(gradhook.ConfigError, match="set max_grad_norm=0"):
        trainer.train()
    assert callback.hook.stats()["steps"] == 0
    trainer.args.max_grad_norm = 0
    trainer.model.layers.register_forward_hook(end_the_timer)
    trainer.train()
    dist.barrier()
    assert trainer.state.global_step == 2 and os.listdir(tmp_path) == ["checkpoint-2"]
    hook = gradhook.register(DistributedDataParallel(transformers_model()), "dgc")
    hook.load(tmp_path / "checkpoint-2/gradhook")
    assert_same_state(hook, state_of(callback.hook))


@on_ranks(2)
def test_transformers_trainer(tmp_path):
    import gradhook.transformers

    def train(epochs, resumes):
        trainer = transformers_trainer(tmp_path, num_train_epochs=epochs, save_strategy="epoch")
        callback = gradhook.transformers.register(trainer, "powersgd", options=POWERSGD)
        trainer.train(f"{tmp_path}/checkpoint-{STEPS_PER_EPOCH}" if resumes else None)
        dist.barrier()
        return trainer.model.state_dict(), callback.hook

    assert '"epoch":1' in assert_resumes(train).state_dict()["gradhook"]


@on_ranks(2)
def test_each_framework_logs_the_figures_at_its_own_pace(tmp_path):
    import accelerate
    import gradhook.accelerate
    import gradhook.lightning
    import gradhook.transformers
    from lightning.pytorch.loggers import CSVLogger

    keywords = {"options": POWERSGD, "measure_every": 1}

    def with_markup(model):
        """Noise has no low rank, so this layer has the worst error."""
        layer = torch.nn.Linear(32, 32, bias=False)
        layer.weight.register_hook(torch.randn_like)
        getattr(model, "layers", model).add_module("</td>*é\n", layer)
        return model

    def check(logged, hook, prefix=""):
        """Takes what was logged after the last step."""
        layers, recent = hook.layers(), hook.stats()["recent"]
        errors = sorted((each["error"] for each in layers.values()), reverse=True)
        own = {key[len("gradhook/") :]: float(logged[key]) for key in logged if "gradhook/" in key}
        assert own.pop("compression") == recent["compression"] > 5
        assert own.pop("wait_seconds_per_step") == recent["wait_seconds"] / recent["steps"] > 0
        assert own.pop("worst_error") == errors[0]
        assert sorted(own.values(), reverse=True) == errors[:3]
        markup = own[f"error/{prefix}_3c__2f_td_3e__2a_é_a_.weight"]
        assert markup == layers[f"{prefix}</td>*é\n.weight"]["error"]

    callback, logger = gradhook.lightning.Callback("powersgd", **keywords), CSVLogger(tmp_path)
    pace = {"max_epochs": 2, "log_every_n_steps": 2, "accumulate_grad_batches": 2}
    lightning_trainer(callback, logger=logger, **pace).fit(with_markup(lightning_module()), LOADER)
    if dist.get_rank() == 0:
        with open(f"{logger.log_dir}/metrics.csv") as file:
            rows = [{key: row[key] for key in row if row[key]} for row in csv.DictReader(file)]
        assert [row["step"] for row in rows] == ["1", "3"]
        check(rows[-1], callback.hook, "layers.")

    trainer = transformers_trainer(tmp_path, max_steps=4, logging_steps=2, save_strategy="no")
    with_markup(trainer.model)
    callback = gradhook.transformers.register(trainer, "powersgd", **keywords)
    trainer.train()
    rows = [row for row in trainer.state.log_history if "gradhook/compression" in row]
    assert [row["step"] for row in rows] == [2, 4]
    check(rows[-1], callback.hook, "layers.")

    class Tracker(accelerate.tracking.GeneralTracker):
        name, requires_logging_directory, tracker = "list", False, []

        def log(self, values, step):
            self.tracker.append(values | {"step": step})

    accelerator = accelerate.Accelerator(cpu=True, log_with=Tracker())
    model = accelerator.prepare(with_markup(mlp()))
    hook = gradhook.accelerate.register(accelerator, model, "powersgd", **keywords)
    accelerator.log({"nowhere": 0})
    accelerator.init_trackers("test")
    for step in range(2):
        backward(model, step)
    # One rank alone may log, so this must take no collective.
    if dist.get_rank() == 0:
        accelerator.log({"loss": 1}, step=7)
        accelerator.log(values={"accuracy": 1}, step=7)
        first, second = Tracker.tracker
        assert (first["loss"], first["step"], second) == (1, 7, {"accuracy": 1, "step": 7})
        check(first, hook)
    dist.barrier()


def test_with_one_process_the_hook_is_left_out_with_a_warning(caplog):
    import accelerate
    import gradhook.accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    assert gradhook.accelerate.register(accelerator, accelerator.prepare(mlp()), "dense") is None
    assert "one process" in caplog.text
