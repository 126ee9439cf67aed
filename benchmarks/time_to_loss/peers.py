"""The methods that are not gradhook's. A function's keywords are the options of its method."""

import importlib
import inspect
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from gradhook._quality._methods import Exchange, Method, data_parallel
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging import averagers, utils

from ..links import Network
from ..peers import powersgd_state

# Each run has a network namespace to itself, so no port is taken.
LIGHTHOUSE_PORT, FIRST_STORE_PORT = 29510, 29520
# On a slow link, a heartbeat waits behind a whole exchange.
PATIENCE = timedelta(minutes=5)


@dataclass(frozen=True)
class Replica:
    model: torch.nn.Module
    last_optimizer: torch.optim.Optimizer
    network: Network

    def average(self) -> None:
        utils.average_parameters(self.model.parameters(), dist.group.WORLD)


def ddp(replica: Replica) -> Exchange:
    return Exchange(data_parallel(replica.model))


def fp16(replica: Replica) -> Exchange:
    model = data_parallel(replica.model)
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return Exchange(model)


def powersgd(replica: Replica, *, rank: int) -> Exchange:
    # With more than one bucket it can hang on Gloo.
    model = data_parallel(replica.model, bucket_cap_mb=1000)
    model.register_comm_hook(powersgd_state(rank), powerSGD_hook.powerSGD_hook)
    return Exchange(model)


def averaging(replica: Replica, *, every: int) -> Exchange:
    # It would otherwise average after the first step of each round.
    averager = averagers.PeriodicModelAverager(every, warmup_steps=every - 1)

    def finish() -> None:
        if averager.step % every:
            replica.average()

    parameters = list(replica.model.parameters())
    return Exchange(replica.model, lambda: averager.average_parameters(parameters), finish)


def diloco(
    replica: Replica,
    *,
    every: int,
    lr: float = 1.0,
    momentum: float = 0.0,
    fragments: int = 1,
    delay: int = 0,
    alpha: float = 0.0,
) -> Exchange:
    """torchft's, with a replica for each rank. Its servers listen on every interface."""
    import torchft
    from torchft.coordination import LighthouseServer
    from torchft.local_sgd import DiLoCo

    rank, ranks, address_of = dist.get_rank(), dist.get_world_size(), replica.network.address_of
    lighthouse, store_port = f"{address_of(0)}:{LIGHTHOUSE_PORT}", FIRST_STORE_PORT + rank
    servers = [dist.TCPStore(address_of(rank), store_port, is_master=True, wait_for_workers=False)]
    if rank == 0:
        patience = round(1e3 * PATIENCE.total_seconds())
        servers.append(LighthouseServer(lighthouse, ranks, heartbeat_timeout_ms=patience))
    replica.network.barrier.wait()
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(PATIENCE),
        load_state_dict=None,
        state_dict=None,
        min_replica_size=ranks,
        use_async_quorum=False,
        timeout=PATIENCE,
        rank=0,
        world_size=1,
        store_addr=address_of(rank),
        store_port=store_port,
        lighthouse_addr=f"http://{lighthouse}",
        replica_id=f"replica{rank}",
        hostname=address_of(rank),
        # Its default of 100 ms would take a share of the slowest link.
        heartbeat_interval=timedelta(seconds=1),
        init_sync=False,
    )
    # The first quorum connects the replicas, which is no part of a round.
    manager.start_quorum()
    parts = split_evenly(list(replica.model.parameters()), fragments)
    outer = [torch.optim.SGD(part, lr, momentum, nesterov=momentum > 0) for part in parts]
    # It takes its turn after each step of the optimizer that it is given.
    DiLoCo(
        manager,
        [torch.nn.ParameterList(part) for part in parts],
        replica.last_optimizer,
        outer,
        every,
        use_bucketization=True,
        fragment_sync_delay=delay,
        fragment_update_alpha=alpha,
    ).__enter__()
    counter = itertools.count()

    def finish() -> None:
        steps = next(counter)
        # torchft goes on after a failed exchange, which would count as a quick one.
        if manager.current_step() != steps // (every // fragments):
            raise RuntimeError(f"torchft committed {manager.current_step()} exchanges, too few")
        if steps % every or fragments > 1 or alpha:
            replica.average()
        manager.shutdown(wait=False)
        servers.clear()

    return Exchange(replica.model, lambda: next(counter), finish)


def split_evenly(parameters: list[torch.Tensor], count: int) -> list[list[torch.Tensor]]:
    parts: list[list[torch.Tensor]] = [[] for _ in range(count)]
    for parameter in sorted(parameters, key=torch.numel, reverse=True):
        min(parts, key=lambda part: sum(map(torch.numel, part))).append(parameter)
    return parts


PEERS: dict[str, Callable[..., Exchange]] = {
    "ddp": ddp,
    "pytorch-fp16": fp16,
    "pytorch-powersgd": powersgd,
    "pytorch-averaging": averaging,
    "torchft": diloco,
}


def preload(method: Method) -> None:
    """Before ranks are forked, so that no run pays for the import."""
    if method.name == "torchft":
        os.environ.setdefault("RUST_LOG", "error")
        importlib.import_module("torchft.local_sgd")


def keywords(method: Method) -> dict[str, float]:
    """Raises `ValueError` unless the peer takes these options."""
    signature, given = inspect.signature(PEERS[method.name]), method.options | method.local
    try:
        signature.bind(None, **given)
    except TypeError as error:
        known = ", ".join(list(signature.parameters)[1:]) or "no options"
        raise ValueError(f"{method.name} takes {known}: {error}") from None
    return {key: signature.parameters[key].annotation(value) for key, value in given.items()}
