"""Prints, for each node, the bytes that its link has counted over those of its ranks' `stats()`."""

import os
import sys

import gradhook
import torch
import torch.distributed as dist

from benchmarks.namespaces import sent_bytes

dist.init_process_group("gloo")
reducer = gradhook.Reducer({"a": (1000, 2000), "b": (2000, 1000)}, "int8", between="nodes")
before = sent_bytes()
dist.barrier()
for _ in range(3):
    reducer.reduce(torch.randn(4_000_000))
dist.all_reduce(in_both_nodes := torch.tensor(reducer.stats()["link_bytes"]))
if os.environ["LOCAL_RANK"] == "0":
    ratio = 2 * (sent_bytes() - before) / in_both_nodes.item()
    sys.stdout.write(f"ratio {ratio}\n")
dist.destroy_process_group()
