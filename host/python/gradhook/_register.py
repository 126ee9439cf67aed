"""Puts a hook on a model."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gradhook._common import _wrappers
from gradhook._common._arguments import Options, Path, Rules
from gradhook._core._session import Keywords
from gradhook._ddp import DdpHook, _ddp_tensor_parallel
from gradhook._errors import UsageError
from gradhook._fsdp import _fsdp_model
from gradhook._fsdp._fsdp_session import FsdpHook
from gradhook._hook import Hook
from gradhook._tensor_parallel._copies import Declared
from gradhook._trainer._momentum import Optimizers


def register(
    model: torch.nn.Module,
    hook: Path,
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
        hook: A built-in hook's name, or the path of a `.wasm` or `.toml` file.
        options: The hook's options, over those of the config file.
        optimizer: Checked not to apply momentum that the hook has already applied. The hook can
            read its learning rate.
        scaler: Needed only if the loss is scaled without its `scale` method.
        on_failure: `"raise"`, or `"dense"` to go on with plain averaging if the hook fails.
        exclude: Patterns for names of parameters to average exactly, unseen by the hook.
        seed: Seeds the hook's random numbers. The same on all ranks.
        transport: On GPUs, `"nccl"` gives gradhook a communicator of its own, in place of the
            model's process group.
        between: `"nodes"` averages exactly inside each node, and compresses only between them.
            That is the default for a hook that doesn't all-reduce, on several equal torchrun nodes
            of several ranks. Otherwise it is `"ranks"`.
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
    keywords = Keywords(
        options,
        optimizer,
        _wrappers.scaler_of(model) if scaler is None else scaler,
        on_failure,
        exclude,
        seed,
        transport,
        between,
        ranks_per_node,
        rules,
        measure_every,
    )
    inner, declared = _wrappers.unwrap(model), Declared(tensor_group, copies)
    registered = _hook_for(model, inner, hook, keywords, replicate_group, declared)
    registered._watch.follow_inputs(inner)
    return registered


def _hook_for(
    model: object,
    inner: torch.nn.Module,
    hook: Path,
    keywords: Keywords,
    replicate_group: object,
    declared: Declared,
) -> Hook:
    if not isinstance(inner, DistributedDataParallel) and _fsdp_model.is_sharded(inner):
        return FsdpHook(inner, hook, keywords, replicate_group, declared)
    ddp = _wrappers.ddp_of_replicated(inner) if _wrappers.is_replicated(inner) else inner
    if not isinstance(ddp, DistributedDataParallel):
        raise UsageError(
            "register needs a DistributedDataParallel or fully_shard model, and got "
            f"{type(inner).__name__}; {_wrappers.advice(model, inner)}"
        )
    if replicate_group is not None:
        raise UsageError("replicate_group is for a fully_shard model; leave it out under DDP")
    if _ddp_tensor_parallel.applies_to(ddp, declared):
        return _ddp_tensor_parallel.TensorParallelDdpHook(ddp, hook, keywords, declared)
    return DdpHook(ddp, hook, keywords)
