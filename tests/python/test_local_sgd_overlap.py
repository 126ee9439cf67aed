"""A late result must not make training swing, whatever the overlap."""

import itertools

import gradhook
import pytest
import torch
import torch.distributed as dist
from gradhook._optimizer import LateShares, OuterSGD
from local_steps import NESTEROV
from ranks import on_ranks
from torch import nn


@pytest.mark.parametrize("momentum", [0.0, 0.5, 0.9, 0.95, 0.99])
def test_a_ranks_difference_from_the_others_dies_out_at_every_curvature(momentum):
    # A step of SGD on a parabola, as a matrix on the weight and its velocity.
    curvature = torch.linspace(1e-3, 1.5 * (1 + momentum), 2000, dtype=torch.float64)
    carried = torch.full_like(curvature, momentum)
    step = torch.stack([1 - curvature, carried, -curvature, carried], 1).view(-1, 2, 2)
    for every in [1, 2, 3, 5, 10, 20, 50, 200]:
        for overlap in {1, (every + 3) // 4, (every + 1) // 2, max(every - 1, 1), every}:
            pull = LateShares.of(every, overlap, OuterSGD(1, 0), momentum).pull
            pulled = step.matrix_power(overlap) - torch.diag(torch.tensor([pull, 0]))
            whole = step.matrix_power(every - overlap) @ pulled
            assert pull > 0 and torch.linalg.eigvals(whole).abs().max() < 1, (every, overlap)


def final_loss(hook, every, overlap, outer):
    """On parabolas of many curvatures, with noisy gradients."""
    curvature, noise = torch.logspace(-2, 0, 64), torch.Generator().manual_seed(dist.get_rank())
    model = nn.ParameterList([torch.ones(64)])
    optimizer = torch.optim.SGD(model.parameters(), 0.3, 0.9)
    sync = gradhook.LocalSGD(model, optimizer, hook, every=every, overlap=overlap, **outer)
    losses = []
    for _ in range(70 * every):
        model[0].grad = curvature * model[0].detach() + 0.01 * torch.randn(64, generator=noise)
        optimizer.step()
        sync.step()
        losses.append((curvature * model[0].detach().square()).mean())
    return torch.stack(losses[-10 * every :]).mean()


@on_ranks(2)
def test_any_overlap_ends_near_the_loss_without_it():
    for hook, (every, outer) in itertools.product(["dense", "int8"], [(4, {}), (12, NESTEROV)]):
        without, *others = (final_loss(hook, every, n * every // 4, outer) for n in (0, 2, 3, 4))
        assert without < 0.01 and max(others) < 2 * without, (every, without, others)
