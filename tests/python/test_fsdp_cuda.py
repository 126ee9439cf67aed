"""HSDP with the hook on an emulated GPU, whose allocator gives freed blocks out again."""

import emulated_fsdp
import emulated_gpu
import gradhook
import hsdp
import pytest
import torch
import torch.distributed as dist
from models import mlp
from ranks import on_ranks
from torch.distributed.fsdp import fully_shard


def sharded(mesh, reads_early=False):
    """Its units are all of one size, so each can get the last one's block."""
    model = mlp()
    for layer in model[::2]:
        fully_shard(layer, mesh=mesh["shard"])
    fully_shard(model, mesh=mesh["shard"])
    if reads_early:
        model[0].bias.register_post_accumulate_grad_hook(lambda _: None)
    return model


@pytest.mark.parametrize("reads_early", [False, True])
@on_ranks(2)
def test_a_late_write_never_lands_in_the_next_units_buffer(standin, reads_early):
    emulated_gpu.install(standin, dist.get_rank()).is_caching = True
    mesh = hsdp.mesh()
    replicas = mesh.get_group("replicate")
    on_cpu, on_gpu = sharded(mesh, reads_early), sharded(mesh, reads_early)
    gradhook.register(on_cpu, "dense", replicate_group=replicas)
    expected = [hsdp.backward(on_cpu, step) for step in range(2)]
    _, end_backward = emulated_fsdp.register(on_gpu, "dense", replicate_group=replicas)
    for step in range(2):
        hsdp.backward(on_gpu, step)
        end_backward()
        torch.testing.assert_close(hsdp.shards(on_gpu), expected[step])


@on_ranks(2)
def test_the_hook_knows_the_streams_of_fsdps_collectives(standin):
    """`test_launch_order.py` shows what it does with them."""
    gpu, mesh = emulated_gpu.install(standin, dist.get_rank()), hsdp.mesh()
    model = sharded(mesh)
    hook, _ = emulated_fsdp.register(model, "dense", replicate_group=mesh.get_group("replicate"))
    hsdp.backward(model, 0)
    context = model._get_fsdp_state()._comm_ctx
    streams = {context.all_gather_stream, context.reduce_scatter_stream, gpu.stream}
    assert streams <= hook._session.gpu._other_streams
