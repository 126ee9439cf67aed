"""`LocalSGD` on two sites, each of two tensor-parallel ranks."""

import gradhook
import torch
from layouts import Layout, mesh, tensor_parallel
from models import AT_ONCE
from ranks import on_ranks
from torch.distributed.fsdp import fully_shard


@on_ranks(4)
def test_copies_stay_equal_under_a_hook_that_ties_parameters_together():
    on, name = mesh(site=2, shard=1, tensor=2), "powersgd-batched"
    for is_sharded, settings in (False, {}), (True, {"overlap": 1}), (True, {"stream": True}):
        model = tensor_parallel(on["tensor"])
        if is_sharded:
            fully_shard(model, mesh=on["shard"])
        groups = on.get_group("site"), on.get_group("tensor")
        layout = Layout(model, dict(model.named_parameters()), on.get_local_rank("site"), *groups)
        optimizer = torch.optim.SGD(model.parameters(), 0.2, foreach=False)
        sync = gradhook.LocalSGD(model, optimizer, name, AT_ONCE[name], every=2, **settings)
        for step in range(7):
            layout.backward(step)
            optimizer.step()
            sync.step()
        sync.synchronize()
        layout.assert_equal_where_held_twice(layout.weights)
