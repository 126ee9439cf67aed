"""Reads what a hook needs to know from a DDP model, and refuses what can't work."""

import sys
from typing import Any

import torch

from gradhook import _torch_compat
from gradhook._comm import _groups
from gradhook._common import _names
from gradhook._common._specs import GRADIENT_DTYPES, ParameterSpec
from gradhook._core._session import ModelInfo
from gradhook._errors import UsageError
from gradhook._fsdp import _fsdp_model
from gradhook._tensor_parallel import _splits


def describe(ddp: Any) -> ModelInfo:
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
    reduced = {id(parameter) for parameter in _torch_compat.ddp_parameters(ddp)} - sparse
    parameters: list[ParameterSpec] = []
    indices, devices = {}, set()
    for name, aliases, parameter in _names.parameters(ddp.module):
        if id(parameter) in reduced and parameter.requires_grad:
            devices.add(parameter.device)
            if spec := _describe_parameter(name, parameter):
                indices[id(parameter)] = len(parameters)
                part = _splits.in_words(splits(ddp, parameter))
                parameters.append(spec._replace(aliases=aliases, tensor_part=part))
    if len(devices) > 1:
        listed = " and ".join(sorted(map(str, devices)))
        raise UsageError(f"the model is on {listed}; give each rank's model one device")
    cap = min(ddp.bucket_bytes_cap, sys.maxsize)
    return ModelInfo(parameters, devices.pop() if devices else ddp.device, indices, cap)


def splits(ddp: Any, parameter: torch.Tensor) -> list[_splits.Split]:
    spec = _torch_compat.spec_before_ddp(parameter)
    return [] if spec is None else _splits.of(spec, _groups.ranks_of(ddp.process_group))


def put_back_split_parameters(ddp: Any) -> None:
    """A forward pass leaves DTensors in their place, which are no parameters. The next does so again."""
    split = [
        each for each in _torch_compat.ddp_parameters(ddp) if _torch_compat.spec_before_ddp(each)
    ]
    by_memory = {(each.data_ptr(), each.shape): each for each in split}
    for module in ddp.module.modules():
        for name, value in list(vars(module).items()):
            local = _torch_compat.local(value) if torch.is_tensor(value) else value
            if local is not value and (key := (local.data_ptr(), local.shape)) in by_memory:
                delattr(module, name)
                setattr(module, name, by_memory[key])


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
    if _torch_compat.has_python_reducer(ddp):
        raise UsageError(
            'with optimize_ddp="python_reducer", DDP ignores what a hook returns; '
            'set torch._dynamo.config.optimize_ddp to "ddp_optimizer" before wrapping the model'
        )
    if ddp.mixed_precision is not None:
        raise UsageError(
            "DDP's mixed_precision takes the model's one communication hook; use torch.autocast"
        )
    if _torch_compat.delays_all_parameters(ddp):
        raise UsageError(
            "delay_all_reduce_named_params holds every parameter, so DDP calls no hook; "
            "leave it out"
        )
    if any(kind.__module__.startswith("torchft.") for kind in type(ddp).__mro__):
        raise UsageError(
            "torchft's DistributedDataParallel averages through its Manager; give that and the "
            "bare model to gradhook.torchft.DataParallel"
        )
    if existing := _torch_compat.comm_hook_name(ddp):
        raise UsageError(
            f"the model already has a communication hook, {existing}, and DDP allows one; "
            "to change gradhook's policy, call swap on what register returned"
        )
