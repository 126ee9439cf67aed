"""One of two ranks of a job that ends in the way that its argument names."""

import os
import signal
import sys
import threading
import time

import gradhook
import torch
import torch.distributed as dist

# A job that a shell starts in the background inherits an order to ignore Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)
ending, rank, store = sys.argv[1], int(sys.argv[2]), sys.argv[3]
dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(6)))
model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.1)
gradhook.register(model, "dense")


def in_backward(action):
    layers[1].weight.register_hook(lambda gradient: action())


def stay_away():
    time.sleep(3)
    sys.exit(0)


for step in range(4):
    match step, ending, rank:
        case 3, "killed_peer", 1:
            in_backward(lambda: os.kill(os.getpid(), signal.SIGKILL))
        case 3, "interrupted_waiting", 0:
            in_backward(threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start)
        case 3, "interrupted_waiting", 1:
            in_backward(lambda: time.sleep(3))
        case 3, "interrupted_computing", _:
            in_backward(lambda: signal.raise_signal(signal.SIGINT))
        case 3, "exit_in_backward", 0:
            in_backward(lambda: sys.exit(3))
        case 3, "exit_in_backward", 1:
            stay_away()
    model(torch.ones(4, 256)).sum().backward()
