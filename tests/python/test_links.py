"""A link that has failed gives back its threads and descriptors, without a garbage collection."""

import gc
import threading
from operator import le

import pytest
import torch
import torch.distributed as dist
from gradhook import TransportError
from gradhook._comm import _link
from gradhook._comm._groups import Timeout
from ranks import on_ranks
from replicas import threads_and_descriptors, wait_until


@pytest.mark.parametrize("failure", ["the peer leaves", "it is interrupted"])
@on_ranks(2)
def test_neither_a_closed_link_nor_its_error_keeps_a_failed_collective(failure):
    gc.disable()
    before, data = threads_and_descriptors(), torch.zeros(8)
    link = _link.connect(dist.group.WORLD, Timeout(dist.group.WORLD))
    dist.barrier()
    if dist.get_rank() == 0:
        if failure == "it is interrupted":
            threading.Timer(0.5, link.interrupt).start()
        with pytest.raises(TransportError) as _kept:
            link.all_reduce((data.data_ptr(), data.nbytes), "f32", False)
    elif failure == "the peer leaves":
        link.abort()
    dist.barrier()
    link.close()
    wait_until(lambda: all(map(le, threads_and_descriptors(), before)), "all is given back", 10)
