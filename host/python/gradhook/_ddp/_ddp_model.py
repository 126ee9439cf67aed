"""Reads what a hook needs to know from a DDP model, and refuses what can't work.

DDP has no public way to much of this.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from gradhook._comm import _groups
from gradhook._common import _names
from gradhook._common._specs import GRADIENT_DTYPES, ParameterSpec
from gradhook._core._session import Model
from gradhook._errors import UsageError
from gradhook._fsdp import _fsdp_model
from gradhook._tensor_parallel import _splits


def describe(ddp: Any) -> Model:
    if _fsdp_model.is_sharded(ddp.module):
        raise UsageError(
            "the model is under both DDP and FSDP; for replicas of a sharded model, use "
            "fully_shard alone, on a (replicate, shard) mesh"
        )
    _refuse_settings(ddp)
    sparse = {
        id(module.weight)
        for module in ddp.module.modules()
        if isinstance(module, torch.nn.Embedding | torch.nn.EmbeddingBag) and module.sparse
    }
    reduced = {id(parameter) for parameter in ddp._module_parameters} - sparse
    parameters: list[ParameterSpec] = []
    indices, devices = {}, set()
    for name, aliases, parameter in _names.parameters(ddp.module):
        if id(parameter) in reduced and parameter.requires_grad:
            devices.add(parameter.device)
            if spec := _describe_parameter(name, parameter):
                indices[id(parameter)] = len(parameters)
                part = _splits.in_words(splits(ddp, parameter) or [])
                parameters.append(spec._replace(aliases=aliases, tensor_part=part))
    if len(devices) > 1:
        listed = " and ".join(sorted(map(str, devices)))
        raise UsageError(f"the model is on {listed}; give each rank's model one device")
    cap = min(ddp.bucket_bytes_cap, sys.maxsize)
    return Model(parameters, devices.pop() if devices else ddp.device, indices, cap)


def splits(ddp: Any, parameter: torch.Tensor) -> list[_splits.Split] | None:
    """None unless it was a DTensor, which PyTorch has made a plain tensor of for DDP."""
    spec = getattr(parameter, "_st_info", None)
    return None if spec is None else _splits.of(spec, _groups.ranks_of(ddp.process_group))


def put_back_split_parameters(ddp: Any) -> None:
    """A forward pass leaves DTensors in their place, which are no parameters. The next does so again."""
    split = [each for each in ddp._module_parameters if hasattr(each, "_st_info")]
    by_memory = {(each.data_ptr(), each.shape): each for each in split}
    for module in ddp.module.modules():
        for name, value in list(vars(module).items()):
            local = getattr(value, "_local_tensor", None) if torch.is_tensor(value) else None
            if local is not None and (key := (local.data_ptr(), local.shape)) in by_memory:
                delattr(module, name)
                setattr(module, name, by_memory[key])


@contextlib.contextmanager
def new_reducer(ddp: Any) -> Iterator[None]:
    """Has DDP start over on the module's present parameters, with no communication hook.

    It only rebinds attributes, which the caller puts back. A step may then fail halfway, and DDP's
    own buckets are not rebuilt before their time.
    """
    named = ddp.module.named_parameters()
    ddp._module_parameters = [each for name, each in named if name not in ddp.parameters_to_ignore]
    ddp._comm_hooks, ddp._forward_pre_hooks = [], ddp._forward_pre_hooks.copy()
    ddp.require_backward_grad_sync = True
    parameters, are_sparse = ddp._build_params_for_reducer()
    names = ddp._build_debug_param_to_name_mapping(parameters)
    ddp._ddp_init_helper(parameters, are_sparse, names, ddp.static_graph)
    try:
        if ddp.static_graph:
            ddp._static_graph_delay_allreduce_enqueued = False
            ddp.reducer._set_static_graph()
        if getattr(ddp, "require_manual_backward_finalization", False):
            ddp.require_manual_backward_finalization = True
        yield
    finally:
        ddp.reducer._remove_autograd_hooks()


def _describe_parameter(name: str, parameter: torch.Tensor) -> ParameterSpec | None:
    layout = torch.empty_like(parameter, device="meta")
    # DDP keeps a parameter's memory order in its bucket, unless that has gaps.
    if layout.stride() != parameter.stride():
        layout = layout.contiguous()
    if layout.is_complex():
        layout = torch.view_as_real(layout)
    if layout.dtype not in GRADIENT_DTYPES:
        return None
    dtype = GRADIENT_DTYPES[layout.dtype]
    return ParameterSpec(name, tuple(layout.shape), dtype, layout.stride())


def _refuse_settings(ddp: Any) -> None:
    if getattr(ddp, "_use_python_reducer", False):
        raise UsageError(
            'with optimize_ddp="python_reducer", DDP ignores what a hook returns; '
            'set torch._dynamo.config.optimize_ddp to "ddp_optimizer" before wrapping the model'
        )
    if ddp.mixed_precision is not None:
        raise UsageError(
            "DDP's mixed_precision takes the model's one communication hook; use torch.autocast"
        )
    if ddp._delay_all_reduce_all_params:
        raise UsageError(
            "delay_all_reduce_named_params holds every parameter, so DDP calls no hook; "
            "leave it out"
        )
    if existing := ddp._get_ddp_logging_data().get("comm_hook"):
        raise UsageError(
            f"the model already has a communication hook, {existing}, and DDP allows one; "
            "to change gradhook's policy, call swap on what register returned"
        )
