"""Puts a hook on a model."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradhook._common import _wrappers
from gradhook._common._arguments import Keywords, Options, Path, Rules
from gradhook._common._optimizers import Optimizers
from gradhook._core._model_session import ModelSession
from gradhook._ddp import DdpSession, _ddp_tensor_parallel
from gradhook._errors import UsageError
from gradhook._fsdp import _fsdp_model
from gradhook._fsdp._fsdp_session import FsdpSession
from gradhook._hook import Hook
from gradhook._torch_compat import ddp_of_replicated, is_replicated


def register(
    model: torch.nn.Module,
    hook: Path = "auto",
    options: Options | None = None,
    *,
    optimizer: Optimizers | None = None,
    scaler: torch.amp.GradScaler | None = None,
    on_failure: str | None = None,
    exclude: Sequence[str] = (),
    seed: int = 0,
    transport: str = "torch",
    between: str | None = None,
    ranks_per_node: int | None = None,
    replicate_group: dist.ProcessGroup | None = None,
    rules: Rules | None = None,
    measure_every: int | None = None,
    tensor_group: dist.ProcessGroup | None = None,
    copies: Sequence[str] | None = None,
) -> Hook:
    """Has a model average its gradients through a hook. Called on all of its ranks.

    Args:
        model: A `DistributedDataParallel` or `replicate()` model, or a `fully_shard` one on a
            (replicate, shard) mesh. It may be compiled, tensor-parallel, or set up by Fabric.
        hook: A built-in's name, or the path of a `.wasm`, `.py` or `.toml` file. A hook's name
            may end in `#sha256=...`, and then be `hf://owner/repo@revision/file`. `"auto"` measures
            the link, and compresses as far as that pays.
        options: The hook's options, over those of the config file.
        optimizer: Checked not to apply momentum that the hook has already applied. The hook can
            read its kind and its learning rate.
        scaler: Needed only if the loss is scaled without its `scale` method.
        on_failure: `"raise"`, or `"dense"` to go on with plain averaging if the hook fails.
        exclude: Patterns for names of parameters to average exactly, unseen by the hook.
        seed: Seeds the hook's random numbers. The same on all ranks.
        transport: On GPUs, `"nccl"` gives gradhook a communicator of its own, in place of the
            model's process group.
        between: `"nodes"` averages exactly inside each node, and compresses only between them.
            That is the default for a hook that doesn't all-reduce, on several torchrun nodes, if
            any has several ranks. Otherwise it is `"ranks"`.
        ranks_per_node: How many ranks in a row make a node, in place of what torchrun says.
        replicate_group: For a model that is sharded on a 1-D mesh, the ranks that have the same
            shard as this one.
        rules: Other hooks or options for some parameters, in place of the config file's rules. Each
            is a dict with `"match"`, a list of patterns, and with `"use"` or `"options"` or both.
        measure_every: Steps between the measurements that `layers()` gives. The default is 100,
            and 0 turns them off.
        tensor_group: For layers that are split by hand, and not as DTensors, the ranks that hold
            their other parts. It needs `copies`.
        copies: Patterns for the plain tensors that each tensor-parallel rank holds whole, which are
            kept equal. Among DTensors, the default is all of them.
    """
    scaler = _wrappers.scaler_of(model) if scaler is None else scaler
    keywords, inner = Keywords.from_arguments(locals()), _wrappers.unwrap(model)
    session = _session_for(model, inner, keywords)
    session.watch_trainer(inner)
    return Hook(session)


def _session_for(model: object, inner: torch.nn.Module, keywords: Keywords) -> ModelSession:
    if not isinstance(inner, DistributedDataParallel) and _fsdp_model.is_sharded(inner):
        return FsdpSession(inner, keywords)
    ddp = ddp_of_replicated(inner) if is_replicated(inner) else inner
    if not isinstance(ddp, DistributedDataParallel):
        raise UsageError(
            "register needs a DistributedDataParallel or fully_shard model, and got "
            f"{type(inner).__name__}; {_wrappers.advice(model, inner)}"
        )
    if keywords.replicate_group is not None:
        raise UsageError("replicate_group is for a fully_shard model; leave it out under DDP")
    if _ddp_tensor_parallel.applies_to(ddp, keywords):
        return _ddp_tensor_parallel.TensorParallelDdpSession(ddp, keywords)
    return DdpSession(ddp, keywords)
