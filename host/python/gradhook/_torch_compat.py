"""What autograd's engine tells only by private names."""

from collections.abc import Callable

import torch


def backward_id() -> int:
    """Another for each backward pass, and -1 outside of one."""
    return torch._C._current_graph_task_id()


def is_in_backward() -> bool:
    return backward_id() != -1


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
