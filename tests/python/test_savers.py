"""A checkpoint that saves also restores, whoever writes it and whenever."""

import signal

import gradhook
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from models import POWERSGD, backward, batch, ddp_mlp, mean_residuals
from ranks import on_ranks, run

SHAPES = {"w": (32, 32)}


def stepped(seed=0, **keywords):
    reducer = gradhook.Reducer(SHAPES, "topk", **keywords)
    reducer.reduce(batch(seed, 1024))
    return reducer


def tensors(hook):
    return {key: value for key, value in hook.state_dict().items() if key != "gradhook"}


class App:
    """As in PyTorch's tutorial."""

    def __init__(self, hook):
        self.hook = hook

    def state_dict(self):
        return {"hook": self.hook.state_dict()}

    def load_state_dict(self, state):
        self.hook.load_state_dict(state["hook"])


def through_dcp(folder, loads):
    results = []
    for at, wrap in enumerate([lambda hook: hook, App, gradhook.DistributedState]):
        model = ddp_mlp()
        hook = gradhook.register(model, "powersgd", POWERSGD)
        state, place = {"model": model, "hook": wrap(hook)}, folder / str(at)
        if loads:
            dcp.load(state, checkpoint_id=place)
        else:
            for step in range(3):
                backward(model, step)
            saving = (dcp.async_save if at == 1 else dcp.save)(state, checkpoint_id=place)
            if at == 1:
                saving.result()
        results.append((tensors(hook), hook.stats()["steps"], mean_residuals(hook)))
    return results


def resize(folder):
    hook = gradhook.register(ddp_mlp(), "powersgd", POWERSGD)
    dcp.load({"hook": hook}, checkpoint_id=folder / "0")
    directly = mean_residuals(hook)
    # Asked before DCP is, the hook can't see how many ranks saved.
    early = gradhook.DistributedState(hook).state_dict()
    with pytest.raises((gradhook.CheckpointError, dcp.CheckpointException), match="rank"):
        dcp.load({"hook": early}, checkpoint_id=folder / "0")
        hook.load_state_dict(early)
    early = gradhook.DistributedState(hook, saved_world_size=2).state_dict()
    dcp.load({"hook": early}, checkpoint_id=folder / "0")
    hook.load_state_dict(early)
    torch.testing.assert_close(mean_residuals(hook), directly, rtol=0, atol=0)
    state = {"hook": gradhook.DistributedState(hook, saved_world_size=2)}
    with pytest.raises(dcp.CheckpointException, match="is for loading"):
        dcp.save(state, checkpoint_id=folder / "early")
    dcp.load(state, checkpoint_id=folder / "0")
    dcp.save(state, checkpoint_id=folder / "resized")
    return mean_residuals(hook)


def test_torch_distributed_checkpoint_restores_every_rank_in_new_processes(tmp_path):
    saved = run(2, through_dcp, tmp_path, False)
    torch.testing.assert_close(run(2, through_dcp, tmp_path, True), saved, rtol=0, atol=0)
    for ranks in (1, 3):
        torch.testing.assert_close(run(ranks, resize, tmp_path)[0], saved[0][0][2])


@on_ranks(2)
def test_a_dcp_checkpoint_that_only_rank_0_saved_loads(tmp_path):
    saved, resumed = stepped(), gradhook.Reducer(SHAPES, "topk")
    if dist.get_rank() == 0:
        dcp.save({"hook": saved}, checkpoint_id=tmp_path, no_dist=True)
    dist.barrier()
    dcp.load({"hook": resumed}, checkpoint_id=tmp_path)
    assert resumed.stats()["steps"] == 1
    expected = tensors(saved)["w/residual"] * (dist.get_rank() == 0)
    assert torch.equal(tensors(resumed)["w/residual"], expected)


@on_ranks(2)
def test_groups_share_a_dcp_key_but_not_a_folder(tmp_path):
    group = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    reducer, again = stepped(group=group), stepped(1, group=group)
    dcp.save({"hook": reducer}, checkpoint_id=tmp_path / "dcp")
    dcp.load({"hook": again}, checkpoint_id=tmp_path / "dcp")
    torch.testing.assert_close(tensors(again), tensors(reducer), rtol=0, atol=0)

    if dist.get_rank() == 0:
        reducer.save(tmp_path / "own")
    dist.barrier()
    if dist.get_rank() == 1:
        with pytest.raises(gradhook.CheckpointError, match="another group"):
            reducer.save(tmp_path / "own")


def test_a_second_hook_is_refused_the_folder_until_the_first_is_dropped(tmp_path):
    first = stepped()
    first.save(tmp_path)
    with pytest.raises(gradhook.CheckpointError, match="another hook in this process"):
        stepped(1).save(tmp_path)
    first.cycle = first
    del first
    stepped(1).save(tmp_path)


def start_and_save(folder):
    stepped().save(folder)


def test_a_restarted_job_saves_where_it_did(tmp_path):
    for ranks in (2, 1):
        run(ranks, start_and_save, tmp_path)


@pytest.mark.parametrize("is_at_one_moment", [True, False])
@on_ranks(2)
def test_a_signal_in_mid_step_leaves_the_last_checkpoint(tmp_path, is_at_one_moment):
    model, errors = ddp_mlp(6), []
    hook = gradhook.register(model, "topk")
    for step in range(3):
        backward(model, step)
    hook.save(tmp_path)
    saved = tensors(hook)

    def save(*_):
        with pytest.raises(gradhook.Error) as raised:
            hook.save(tmp_path)
        errors.append(raised.type)

    signal.signal(signal.SIGUSR1, save)
    is_in_mid_step = is_at_one_moment or dist.get_rank() == 0
    parameter = model.module[2].weight if is_in_mid_step else model.module[-1].bias
    parameter.register_hook(lambda _: signal.raise_signal(signal.SIGUSR1))
    if is_at_one_moment:
        backward(model, 3)
    else:
        with pytest.raises(gradhook.MismatchError, match="a save"):
            backward(model, 3)
    assert errors == [gradhook.UsageError if is_in_mid_step else gradhook.MismatchError]
    resumed = gradhook.register(ddp_mlp(6), "topk")
    resumed.load(tmp_path)
    torch.testing.assert_close(tensors(resumed), saved, rtol=0, atol=0)
