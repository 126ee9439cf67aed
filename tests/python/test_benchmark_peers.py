"""A ratio to a peer only means something if both compute the same."""

import math
import sys

import gradhook
import torch
from ranks import on_ranks

SHAPES = {"small": (30, 40), "bias": (30,), "large": (300, 400)}
LENGTHS = [math.prod(shape) for shape in SHAPES.values()]


def load_peers(repository):
    sys.path.append(str(repository))
    from benchmarks import peers

    return peers


@on_ranks(1)
def test_dgc_in_pytorch_ops_matches_the_hook(repository):
    peer, reducer = load_peers(repository).Dgc(SHAPES), gradhook.Reducer(SHAPES, "dgc")
    torch.manual_seed(0)
    for step in range(4):
        given = torch.randn(sum(LENGTHS))
        theirs, ours = given.clone(), given.clone()
        peer(theirs)
        reducer.reduce(ours)
        # The large tensor's threshold comes from a random sample, so the two part ways there.
        torch.testing.assert_close(theirs[: -LENGTHS[2]], ours[: -LENGTHS[2]])
        if step == 0:
            given, sent = given[-LENGTHS[2] :], theirs[-LENGTHS[2] :]
            chosen = sent != 0
            assert 96 <= chosen.sum() <= 120
            assert torch.equal(sent[chosen], given[chosen])
            assert sent[chosen].abs().min() >= given.abs().topk(156).values.min()


@on_ranks(1)
def test_pytorchs_hooks_reach_every_bucket(repository):
    peers = load_peers(repository)
    peers.BUCKET_BYTES = 4000
    given = torch.randn(sum(LENGTHS))
    result = given.clone()
    peers.PyTorch(SHAPES, "bf16", {})(result)
    assert torch.equal(result, given.bfloat16().float())

    reduce = peers.PyTorch(SHAPES, "powersgd", {"matrix_approximation_rank": 4})
    for _ in range(3):
        reduce(result.copy_(given))
    small, _, large = result.split(LENGTHS)
    for matrix in small.view(30, 40), large.view(300, 400):
        assert torch.linalg.matrix_rank(matrix, rtol=1e-4) == 4
