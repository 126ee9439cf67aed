"""DDP as people use it. Each scenario returns the gradients of five steps, with fixed weights."""

import torch
import torch.distributed as dist
from models import MANY_BUCKETS, batch, gradients, mlp
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS = 5
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def wrap(module, attach, **keywords):
    model = DistributedDataParallel(module, **{"bucket_cap_mb": MANY_BUCKETS} | keywords)
    attach(model)
    return model


def run(model, loss=None, steps=STEPS, set_to_none=True):
    results = []
    for step in range(steps):
        model.zero_grad(set_to_none)
        (loss(step) if loss else model(batch(step)).abs().square().mean()).backward()
        results.append(gradients(model))
    return results


@scenario
def one_bucket(attach):
    return run(wrap(mlp(), attach, bucket_cap_mb=25))


@scenario
def many_buckets(attach):
    return run(wrap(mlp(12), attach))


@scenario
def gradient_as_bucket_view(attach):
    return run(wrap(mlp(), attach, gradient_as_bucket_view=True), set_to_none=False)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.branches = mlp(), nn.ModuleList(nn.Linear(32, 32) for _ in range(3))

    def forward(self, inputs, branch):
        return self.branches[branch](self.trunk(inputs)).square().mean()


def branches(attach, choose, set_to_none=True, **keywords):
    model = wrap(Branches(), attach, **keywords)
    return run(model, lambda step: model(batch(step), choose(step)), set_to_none=set_to_none)


def unevenly(step):
    """Each branch has steps in which all ranks, one rank and no rank use it."""
    return [0, dist.get_rank() % 2, 1, 2, 0][step]


@scenario
def find_unused_parameters(attach):
    return branches(attach, unevenly, find_unused_parameters=True)


@scenario
def unused_parameters_in_bucket_views(attach):
    keywords = {"gradient_as_bucket_view": True, "bucket_cap_mb": 25}
    return branches(attach, unevenly, False, find_unused_parameters=True, **keywords)


@scenario
def an_output_left_out_of_the_loss(attach):
    module = Branches()
    module.forward = lambda inputs: [head(module.trunk(inputs)) for head in module.branches]
    model = wrap(module, attach, find_unused_parameters=True)
    return run(model, lambda step: model(batch(step))[unevenly(step)].square().mean())


@scenario
def skip_all_reduce_unused_params(attach):
    keywords = {"find_unused_parameters": True, "skip_all_reduce_unused_params": True}
    return branches(attach, lambda step: step % 3, **keywords)


@scenario
def static_graph(attach):
    return branches(attach, lambda step: 1, static_graph=True)


@scenario
def no_sync(attach):
    model = wrap(Branches(), attach, find_unused_parameters=True)

    def loss(step):
        with model.no_sync():
            model(batch(100 + step), step % 3).backward()
        return model(batch(step), 0)

    return run(model, loss)


@scenario
def join(attach):
    model = wrap(mlp(), attach)
    with model.join():
        results = run(model, steps=STEPS - 2 * dist.get_rank())
    # A rank that has joined sees no gradients, so all report those of rank 0.
    shared = [results]
    dist.broadcast_object_list(shared)
    return shared[0]


class SumInBackward(torch.autograd.Function):
    """A collective on the model's group between buckets, as in SyncBatchNorm."""

    @staticmethod
    def forward(context, inputs):
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        statistics = gradient.mean(0)
        dist.all_reduce(statistics)
        return gradient - 0.1 * statistics


@scenario
def collectives_during_backward(attach):
    module = mlp(6)
    for layer in module[1::2]:
        layer.register_forward_hook(lambda _, inputs, output: SumInBackward.apply(output))
    return run(wrap(module, attach))


@scenario
def activation_checkpointing(attach):
    module = mlp(4)
    module.forward = lambda inputs: torch.utils.checkpoint.checkpoint_sequential(
        list(module), 3, inputs.requires_grad_(), use_reentrant=True
    )
    return run(wrap(module, attach))


@scenario
def channels_last(attach):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(5, 16, 3), nn.Tanh(), nn.Conv2d(16, 24, (1, 2)))
    model = wrap(module.to(memory_format=torch.channels_last), attach)
    return run(model, lambda step: model(batch(step, 2, 5, 6, 6)).square().mean())


@scenario
def compiled(attach):
    torch.compiler.reset()
    # Dynamo splits the graph at buckets, which must be of a mebibyte or more.
    model = DistributedDataParallel(mlp(4, width=512), bucket_cap_mb=1)
    fast = torch.compile(model, backend="aot_eager")
    attach(fast)
    return run(model, lambda step: fast(batch(step, 8, 512)).square().mean())


class Oddities(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(4)
        self.layers[0].requires_grad_(False)
        self.layers[4].weight = self.layers[2].weight
        self.scalar, self.empty = nn.Parameter(torch.tensor(2.0)), nn.Parameter(torch.ones(0, 3))
        self.transposed = nn.Parameter(torch.randn(24, 32).t())
        self.with_gaps = nn.Parameter(torch.randn(20, 48)[:, ::2].t())

    def forward(self, inputs):
        outputs = self.layers(inputs) @ self.transposed @ self.with_gaps
        return 0.05 * outputs * self.scalar + self.empty.sum()


@scenario
def frozen_tied_scalar_empty_and_strided(attach):
    return run(wrap(Oddities(), attach))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.precise = mlp(), nn.Linear(32, 32, dtype=torch.float64)
        self.table = nn.Embedding(50, 32, sparse=True)

    def forward(self, inputs):
        rows = self.table((inputs[:, 0].abs() * 10).long() % 50)
        return self.precise(self.layers(inputs + rows).double())


@scenario
def sparse_and_float64(attach):
    return run(wrap(Mixed(), attach))


@scenario
def complex_parameters(attach):
    torch.manual_seed(0)
    model = wrap(nn.Linear(32, 32, dtype=torch.complex64), attach)
    return run(model, lambda step: model(batch(step) * (1 + 2j)).abs().square().mean())


def halves(attach, dtype):
    model = wrap(mlp().to(dtype), attach)
    return run(model, lambda step: model(batch(step).to(dtype)).float().square().sum())


@scenario
def float16(attach):
    return halves(attach, torch.float16)


@scenario
def bfloat16(attach):
    return halves(attach, torch.bfloat16)


@scenario
def two_models(attach):
    first, second = wrap(mlp(), lambda _: None), wrap(mlp(), attach)
    return run(second, lambda step: second(first(batch(step))).square().mean())
