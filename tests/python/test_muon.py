"""Muon's own traffic stays inside each replica."""

import layouts
import pytest
import torch
import torch.distributed as dist
from hsdp import HAS_2D_ROUTE
from layouts import Layout, Net, local
from ranks import on_ranks, warnings
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.skipif(not HAS_2D_ROUTE, reason="this PyTorch has only the 1-D route")


class Count(TorchDispatchMode):
    def __init__(self, group):
        super().__init__()
        self.ranks, self.bytes = set(dist.get_process_group_ranks(group)), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        named = [getattr(each, "group_name", each) for each in args[1:]]
        for group, ranks in dist.distributed_c10d._world.pg_group_ranks.items():
            if (
                "c10d" in str(op)
                and getattr(group, "group_name", "") in named
                and self.ranks <= set(ranks)
            ):
                self.bytes += args[0].nbytes
        return op(*args, **(kwargs or {}))


def train(layout, kind=None):
    """Returns the bytes between replicas, and each matrix's change."""
    matrices = {name: each for name, each in layout.weights.items() if each.ndim == 2}
    start = {name: local(each).detach().clone() for name, each in matrices.items()}
    optimizer, count = (kind or torch.optim.Muon)(matrices.values()), Count(layout.replicas)
    for step in range(2):
        layout.backward(step)
        with count:
            optimizer.step()
    for weight in matrices.values():
        assert optimizer.state[weight]["momentum_buffer"].placements == weight.placements
    return count.bytes, torch.cat([(local(matrices[k]) - start[k]).flatten() for k in start])


def replicated():
    from torch.distributed._composable.replicate_with_fsdp import replicate

    model = replicate(Net())
    return Layout(model, dict(model.named_parameters()), dist.get_rank(), dist.group.WORLD)


@on_ranks(4)
def test_it_takes_the_same_steps_and_sends_nothing_between_replicas():
    logged = warnings()
    for make in layouts.hsdp, layouts.hsdp_tensor, replicated:
        (ours := make()).register("dense")
        (sent, change), (stock_sent, stock_change) = train(ours), train(make())
        assert sent == 0 and (stock_sent > 0 or make is replicated)
        # It works in bfloat16, whose sums now come in another order.
        assert (change - stock_change).norm() < 0.1 * stock_change.norm()
        ours.assert_equal_where_held_twice(ours.weights)
    assert not logged()


@on_ranks(4)
def test_another_muon_is_told_what_to_do_and_that_works():
    class OwnMuon(torch.optim.Muon):
        pass

    logged = warnings()
    for make, sends in (layouts.ONE_D["hsdp_1d"], False), (layouts.hsdp, True):
        (layout := make()).register("quantize")
        assert (train(layout, OwnMuon)[0] > 0) == ("OwnMuon may send" in logged()) == sends
        layout.assert_equal_where_held_twice(layout.weights)
