"""FSDP2 runs on the CPU, and the hook gets each unit's gradients on the emulated GPU.

Streams and lifetimes are those of `foreach_reduce` in PyTorch 2.8 to 2.14, with a cast to the
gradients' dtype: the buffer is from the reduce-scatter stream, and is freed as the call returns.
"""

import emulated_gpu
import emulated_weights
import gradhook
import torch
from emulated_gpu import Overlay, Stream, on_stream, thread
from gradhook._comm import _cuda
from gradhook._fsdp import _fsdp_model, _fsdp_session


class Tensor(emulated_weights.Tensor):
    # The hook adds its results to gradients, which here are in main memory.
    MAY_MIX_DEVICES = {"add_", "copy_"}


def empty(shape, dtype, device):
    return emulated_gpu.empty(shape, dtype, device, Tensor)


def _describe(*arguments):
    model, parameters = _fsdp_model.describe(*arguments)
    return model._replace(device=thread.device), parameters


def _foreach_copy(targets, sources):
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def register(model, *arguments, **keywords):
    """Returns the hook, and what to call after each backward pass. Replicas must start alike."""
    _fsdp_session.torch = Overlay(torch, cuda=_cuda.torch.cuda, empty=empty)
    _fsdp_session.foreach_copy_ = _foreach_copy
    _fsdp_session._fsdp_model = Overlay(_fsdp_model, describe=_describe)
    _fsdp_session.FsdpSession._copy_first_replicas_weights = lambda _: None
    hook = gradhook.register(model, *arguments, **keywords)
    reduce_scatter, all_reduce, results = Stream(), Stream(), []

    def on_gpu(gradients):
        with on_stream(reduce_scatter):
            buffer = empty(gradients.shape, gradients.dtype, thread.device).write(gradients)
        # A reduce-scatter inside the node is over long before the last unit's exchange.
        reduce_scatter.synchronize()
        with on_stream(all_reduce):
            hook._session._all_reduce(buffer)
            results.append((gradients.zero_(), buffer.clone()))

    def end_backward():
        thread.stream.wait_stream(all_reduce)
        while results:
            gradients, result = results.pop()
            gradients.add_(result.read())

    hook._session._set_all_reduce(on_gpu)
    return hook, end_backward
