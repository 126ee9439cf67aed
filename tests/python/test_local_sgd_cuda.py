"""`LocalSGD` with weights on an emulated GPU, beside the same rounds on the CPU."""

import emulated_gpu
import gradhook
import pytest
import torch
import torch.distributed as dist
from emulated_weights import mirror
from local_steps import NESTEROV, adamw, network
from models import batch
from ranks import assert_same_on_all_ranks, on_ranks


def move(model, step):
    """Stands for a step of training."""
    for weight in model.state_dict().values():
        if weight.is_floating_point():
            values = weight.read() if isinstance(weight, emulated_gpu.Tensor) else weight
            weight.copy_(values + 0.01 * batch(step, *weight.shape))


def read(model):
    return {name: weight.read() for name, weight in model.state_dict().items()}


def start(model, **settings):
    return gradhook.LocalSGD(model, adamw(model), "topk", every=2, **NESTEROV, **settings)


@pytest.mark.parametrize("group_has_nccl", [True, False])
@on_ranks(2)
def test_rounds_match_the_cpu_and_offloading_leaves_nothing_on_the_gpu(standin, group_has_nccl):
    gpu = emulated_gpu.install(standin, dist.get_rank(), group_has_nccl)
    for overlap, offload in [(1, True), (0, False), (1, False)]:
        on_cpu = network(dist.get_rank(), has_norm=True)[:2]
        on_gpu = mirror(on_cpu)
        gpu.peak = models_bytes = emulated_gpu.bytes_in_use()
        reference = start(on_cpu, overlap=overlap)
        sync = start(on_gpu, overlap=overlap, offload=offload)
        for step in range(5):
            for model, rounds in [(on_cpu, reference), (on_gpu, sync)]:
                move(model, step)
                rounds.step()
            if step == 3:
                state, sync = sync.state_dict(), start(on_gpu, overlap=overlap, offload=offload)
                sync.load_state_dict(state)
        reference.synchronize()
        sync.synchronize()
        assert (gpu.peak == models_bytes) == offload == (sync.stats()["kernels"] == "cpu")
        assert_same_on_all_ranks(read(on_gpu))
        torch.testing.assert_close(read(on_gpu), read(mirror(on_cpu)))


@on_ranks(2)
def test_a_round_over_gloo_starts_before_the_other_rank_comes(standin):
    emulated_gpu.install(standin, dist.get_rank(), group_has_nccl=False)
    sync = start(model := mirror(network()), overlap=1)
    move(model, 0)
    sync.step()
    # Rank 1 gets past the barrier only once rank 0 has returned from the start of the round.
    for turn in range(2):
        if turn == dist.get_rank():
            sync.step()
        dist.barrier()
    sync.synchronize()
    assert_same_on_all_ranks(read(model))
