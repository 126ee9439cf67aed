"""`LocalSGD` with weights on an emulated GPU, beside the same rounds on the CPU."""

import emulated_gpu
import gradhook
import pytest
import torch
import torch.distributed as dist
from emulated_weights import mirror
from local_steps import NESTEROV, assert_identical, network
from models import batch
from ranks import assert_same_on_all_ranks, on_ranks


class Mover(torch.optim.Optimizer):
    """Stands for training."""

    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.model = model

    def step(self, number):
        for weight in self.model.state_dict().values():
            if weight.is_floating_point():
                values = weight.read() if isinstance(weight, emulated_gpu.Tensor) else weight
                weight.copy_(values + 0.01 * batch(number, *weight.shape))


def move(model, step):
    Mover(model).step(step)


def read(model):
    return {name: weight.read() for name, weight in model.state_dict().items()}


def start(model, hook="int8", outer=NESTEROV, **settings):
    return gradhook.LocalSGD(model, Mover(model), hook, every=2, **outer, **settings)


@pytest.mark.parametrize("group_has_nccl", [True, False])
@on_ranks(2)
def test_rounds_match_the_cpu_and_offloading_leaves_nothing_on_the_gpu(standin, group_has_nccl):
    gpu = emulated_gpu.install(standin, dist.get_rank(), group_has_nccl)
    for overlap, offload, hook, outer in [
        (1, True, "topk", {}),
        (0, False, "topk", {}),
        (1, False, "dense", NESTEROV),
    ]:
        on_cpu = network(dist.get_rank(), has_norm=True)[:2]
        on_gpu = mirror(on_cpu)
        gpu.peak = models_bytes = emulated_gpu.bytes_in_use()
        reference = start(on_cpu, hook, outer, overlap=overlap)
        sync = start(on_gpu, hook, outer, overlap=overlap, offload=offload)
        for step in range(5):
            for model, rounds in [(on_cpu, reference), (on_gpu, sync)]:
                move(model, step)
                rounds.step()
            if step == 3:
                state, sync = (
                    sync.state_dict(),
                    start(on_gpu, hook, outer, overlap=overlap, offload=offload),
                )
                sync.load_state_dict(state)
        reference.synchronize()
        sync.synchronize()
        # Samples of the weights pass through, and take 404 of the model's 4,760 bytes.
        is_bare = gpu.peak < models_bytes + 512
        assert is_bare == offload == (sync.stats()["kernels"] == "cpu")
        assert_same_on_all_ranks(read(on_gpu))
        torch.testing.assert_close(read(on_gpu), read(mirror(on_cpu)))


@pytest.mark.parametrize("group_has_nccl", [True, False])
@on_ranks(2)
def test_streamed_rounds_match_the_cpu(standin, group_has_nccl):
    emulated_gpu.install(standin, dist.get_rank(), group_has_nccl)
    for dtype, offload in [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]:
        on_cpu = network(has_norm=True)[:2].to(dtype)
        on_gpu = mirror(on_cpu)
        reference = start(on_cpu, "dense", stream=True)
        sync = start(on_gpu, "dense", stream=True, offload=offload)
        for model, rounds in [(on_cpu, reference), (on_gpu, sync)]:
            for step in range(5):
                move(model, step)
                rounds.step()
            rounds.synchronize()
        assert_identical(read(on_gpu), read(mirror(on_cpu)))

    sync = gradhook.LocalSGD(on_gpu, Mover(on_gpu), "dense", every="auto")
    for step in range(8):
        move(on_gpu, step)
        sync.step()
    assert sync._rounds._pacer._choice.chosen_on.transfer > 0
    assert_same_on_all_ranks(sync.every)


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


@pytest.mark.parametrize("group_has_nccl", [True, False])
@on_ranks(2)
def test_loads_placeholders_and_uneven_steps_on_a_gpu(standin, group_has_nccl):
    emulated_gpu.install(standin, dist.get_rank(), group_has_nccl)
    for overlap, offload in [(1, True), (0, False), (2, False)]:
        model = mirror(network(has_norm=True)[:2])
        sync = start(model, "topk", {}, overlap=overlap, offload=offload)
        getattr(model, "1_running_var").copy_(torch.full([33], [1, torch.inf][dist.get_rank()]))
        for step in range(3 + 4 * dist.get_rank()):
            move(model, step)
            sync.step()
        sync.synchronize()
        assert_same_on_all_ranks(read(model))
        assert (read(model)["1_running_var"] - 1).abs().max() < 0.1

        for step in range(3):
            move(model, step)
            sync.step()
        wanted = read(mirror(network(5, has_norm=True)[:2]))
        if dist.get_rank() == 1:
            for name, weight in model.state_dict(keep_vars=True).items():
                weight.data.copy_(wanted[name])
        sync.synchronize()
        assert_identical(read(model), wanted)


@on_ranks(2)
def test_a_newcomer_joins_streamed_rounds(standin):
    # The emulated NCCL joins only threads, so tests/cuda/rejoin.rs has that route.
    emulated_gpu.install(standin, dist.get_rank(), group_has_nccl=False)
    results = []
    for place in [mirror, lambda model: model]:
        model = place(network())
        sync = start(model, "topk", {}, stream=True)
        for step in range(8):
            if step == 3:
                if dist.get_rank() == 0:
                    model = place(network(1))
                    sync = start(model, "topk", {}, stream=True, elastic=True)
                assert sync.rejoin().behind == [0]
            move(model, step)
            sync.step()
        sync.synchronize()
        results.append(read(model if place is mirror else mirror(model)))
    assert_same_on_all_ranks(results[0])
    torch.testing.assert_close(*results)
