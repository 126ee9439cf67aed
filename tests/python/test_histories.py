"""Whatever a trainer does, in whatever order, ranks that hold the same weight keep it bit-equal."""

import random

import layouts
import pytest
import torch
import torch.distributed as dist
from hsdp import HAS_2D_ROUTE
from layouts import local
from models import AT_ONCE
from ranks import run

EVENTS = ["step", "clip", "overflow", "discard", "throw away", "swap", "save", "load", "lose"]
# Each has state. The first two tie parameters together.
HOOKS = ["powersgd-batched", "powersgd-adaptive", "powersgd", "topk", "powersgd-quantized"]


def live(name, seed, folder):
    layout, draw = layouts.ALL[name](), random.Random(f"{name} {seed}")
    weights = list(layout.weights.values())
    optimizer = torch.optim.SGD(weights, 0.2, foreach=False)
    # A node's ranks can't divide the state of a whole bucket or model.
    hooks = HOOKS[2:] if name == "nodes" else HOOKS
    hook = layout.register(hooks[0], AT_ONCE[hooks[0]], optimizer=optimizer)
    start = [local(each).detach().clone() for each in weights]
    history = ["step", "save", *draw.sample(EVENTS * 3, 3 * len(EVENTS))]
    for step, event in enumerate(history):
        if event == "swap":
            chosen = draw.choice([*hooks, "quantize"])
            hook.swap(chosen, AT_ONCE[chosen], spread_over=draw.choice([None, 1, 3]))
        elif event == "save":
            hook.save(folder)
        elif event == "load":
            hook.load(folder)
        elif event == "lose":
            hook.save(folder)
            # Another tensor-parallel group may still be replacing its files.
            dist.barrier()
            lost = draw.randrange(2)
            for file in folder.rglob(f"*-rank-{lost}.safetensors") if dist.get_rank() == 0 else ():
                file.unlink()
            dist.barrier()
            hook.load(folder)
        is_odd_one = draw.randrange(dist.get_world_size()) == dist.get_rank()
        factor = {"overflow": torch.inf, "discard": 1e4, "clip": 100.0}.get(event, 1.0)
        # Tensor-parallel ranks share their loss.
        is_odd_one = is_odd_one if layout.tensor is None else layout.data_rank == step % 2
        gradients = layout.backward(step, factor if is_odd_one else 1.0)
        is_finite = all(each.isfinite().all() for each in gradients.values())
        assert is_finite == (event != "overflow"), history[: step + 1]
        if event == "clip":
            square = sum(each.square().sum() for each in gradients.values())
            dist.all_reduce(square)
            for weight in weights:
                weight.grad.mul_(min(1.0, 0.1 / float(square.sqrt())))
        if event == "discard":
            hook.discard_step()
        elif is_finite and event != "throw away":
            optimizer.step()
        layout.assert_equal_where_held_twice(layout.weights)
    assert all(not local(now).equal(then) for now, then in zip(weights, start, strict=True))


@pytest.mark.parametrize("name", layouts.ALL)
def test_replicas_and_copies_stay_equal(name, tmp_path):
    if name in layouts.TWO_D and not HAS_2D_ROUTE:
        pytest.skip("this PyTorch has only the 1-D route")
    run(4, live, name, 0, tmp_path)
