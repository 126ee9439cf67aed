"""Runs transport="nccl" with ranks as threads, since the NCCL stand-in spans one process."""

import ctypes
import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

RANKS = 3
SHAPES = {"fc.weight": (10, 64), "fc.bias": (10,)}
OPTIONS = {"start_powerSGD_iter": 0}


def load_nccl(standin):
    """gradhook gets the first library of this name, and PyTorch needs its own one's symbols."""
    ctypes.CDLL(str(standin / "libnccl.so.2"))
    spec = importlib.util.find_spec("nvidia")
    for root in spec.submodule_search_locations if spec else []:
        for real in Path(root).glob("nccl/lib/libnccl.so.2"):
            ctypes.CDLL(str(real), ctypes.RTLD_GLOBAL)


def main(standin):
    load_nccl(standin)
    sys.path.insert(0, str(Path(__file__).parents[1]))
    import emulated_gpu
    import gradhook
    import torch
    import torch.distributed as dist

    store, reducer_type = dist.HashStore(), gradhook.Reducer

    def one_rank(rank):
        gpu = emulated_gpu.install(standin, rank, group_has_nccl=False)
        group = emulated_gpu.thread_group(store, rank, RANKS)
        on_gpu = reducer_type(SHAPES, "powersgd", OPTIONS, group, device="cuda", transport="nccl")
        on_cpu = reducer_type(SHAPES, "powersgd", OPTIONS, group)
        for step in range(3):
            expected = torch.randn(650, generator=torch.Generator().manual_seed(10 * step + rank))
            flat = emulated_gpu.upload(expected)
            on_gpu.reduce(flat)
            result = flat.read()
            on_cpu.reduce(expected)
            torch.testing.assert_close(result, expected)
        assert emulated_gpu.counters()["collectives"] == on_gpu.stats()["messages"] > 0
        assert not gpu.collectives
        return result

    with ThreadPoolExecutor(RANKS) as pool:
        first, *others = pool.map(one_rank, range(RANKS))
    print(1 + sum(map(first.equal, others)), "ranks agree")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
