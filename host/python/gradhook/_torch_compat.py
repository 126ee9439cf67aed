"""Every private name of PyTorch's that gradhook uses, from 2.8 to 2.16.

tests/python/test_torch_compat.py looks each one up, and so says which a new PyTorch has changed.
"""

import contextlib
import datetime
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.utils

from gradhook._errors import UsageError

_REPLICATE = "torch.distributed._composable.replicate"
_FSDP_COLLECTIVES = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
_DCP_CALLERS = {f"torch.distributed.checkpoint.state_dict_{role}" for role in ("saver", "loader")}
# The methods of FSDP2's state in which it reduces a backward pass's last units.
_ENDS_OF_BACKWARD = ["_root_post_backward_final_callback", "finalize_backward"]

# Tensors, modules and optimizers

COMPILED_MODULE = "_orig_mod"
WRAPPED_MODULES = {COMPILED_MODULE, "_checkpoint_wrapped_module"}
"""The levels that `torch.compile` and activation checkpointing add to a name."""

foreach_add_, foreach_mul_ = torch._foreach_add_, torch._foreach_mul_
foreach_copy_ = torch._foreach_copy_
make_subclass = torch.Tensor._make_subclass
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
own_buffers, own_parameters = attrgetter("_buffers"), attrgetter("_parameters")
own_children = attrgetter("_modules")
unscaled_optimizers = attrgetter("_per_optimizer_states")


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part. `DTensor.to_local` is too slow for every step."""
    return getattr(tensor, "_local_tensor", tensor)


def dtensor_spec(tensor: torch.Tensor) -> Any:
    return getattr(tensor, "_spec", None)


def loss_scale(scaler: object) -> Any:
    """Its tensor, if it has made one. Reading that through `get_scale` would wait for the GPU."""
    return getattr(scaler, "_scale", None)


def runs_step_hooks(optimizer: Any) -> bool:
    """A wrapper that skips the base's constructor doesn't."""
    return getattr(type(optimizer).step, "hooked", False)


def takes_step_hooks(optimizer: Any) -> bool:
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def wrap_init_group(muon: Any, wrapper: Callable[..., Any]) -> None:
    """That method fills lists with the weights, gradients and momenta that a step works on."""
    muon._init_group = functools.partial(wrapper, muon._init_group)


# Autograd

backward_id: Callable[[], int] = torch._C._current_graph_task_id
"""Another for each backward pass, and -1 outside of one."""
after_backward: Callable[[Callable[[], None]], None]
after_backward = torch.autograd.Variable._execution_engine.queue_callback


def is_in_backward() -> bool:
    return backward_id() != -1


# Process groups

timeout_of: Callable[[Any], datetime.timedelta] = attrgetter("_timeout")


def all_groups() -> dict[Any, Any]:
    return dist.distributed_c10d._world.pg_map


def global_ranks() -> dict[Any, dict[int, int]]:
    """By group. One that was built by hand, or destroyed, is not among them."""
    return dist.distributed_c10d._world.pg_group_ranks


def backend_of(group: Any, device: torch.device) -> Any:
    return group._get_backend(device)


def backend_options(group: Any) -> list[Any]:
    """Those that `timeout_of` can read."""
    kinds = getattr(group, "_device_types", [])
    options = [getattr(backend_of(group, kind), "options", None) for kind in kinds]
    return [each for each in options if hasattr(each, "_timeout")]


def set_timeout(gloo: Any, timeout: datetime.timedelta) -> None:
    gloo._set_default_timeout(timeout)


def store_of(group: Any) -> Any:
    if hasattr(group, "get_group_store"):
        return group.get_group_store()
    try:
        return dist.distributed_c10d._get_process_group_store(group)
    except KeyError:
        raise UsageError(
            f"PyTorch {torch.__version__} doesn't give the store of a process group that was built "
            "by hand, or destroyed; make the group with torch.distributed.new_group"
        ) from None


# DDP and replicate()

ddp_parameters: Callable[[Any], list[torch.Tensor]] = attrgetter("_module_parameters")
is_under_join: Callable[[Any], bool] = attrgetter("_join_config.enable")
delays_all_parameters: Callable[[Any], bool] = attrgetter("_delay_all_reduce_all_params")


def divides_by_initial_world_size(ddp: Any) -> bool:
    return getattr(ddp, "_divide_by_initial_world_size", True)


def has_python_reducer(ddp: Any) -> bool:
    return getattr(ddp, "_use_python_reducer", False)


def comm_hook_name(ddp: Any) -> object:
    return ddp._get_ddp_logging_data().get("comm_hook")


def spec_before_ddp(parameter: torch.Tensor) -> Any:
    """None unless it was a DTensor, which PyTorch has made a plain tensor of for DDP."""
    return getattr(parameter, "_st_info", None)


@contextlib.contextmanager
def new_ddp_reducer(ddp: Any) -> Iterator[None]:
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


def bypass_ddp(ddp: Any) -> None:
    """From now on it only moves inputs to its device, and sends neither gradients nor buffers."""
    ddp.reducer._remove_autograd_hooks()
    ddp.forward = functools.partial(_forward_without_ddp, ddp)


def _forward_without_ddp(ddp: Any, /, *inputs: Any, **keywords: Any) -> Any:
    # Frameworks turn it back on, and the reducer that `torch.compile` may use goes by it.
    ddp.require_backward_grad_sync = False
    if ddp.device_ids:
        device = torch.device(ddp.device_type, ddp.device_ids[0])
        moved: Any = torch.distributed.utils._to_kwargs(
            inputs, keywords, device, ddp.use_side_stream_for_tensor_copies
        )
        (inputs,), (keywords,) = moved
    return ddp.module(*inputs, **keywords)


def is_replicated(model: object) -> bool:
    """Whether the composable `replicate()`, which is DDP inside, was called on it."""
    composable = sys.modules.get(_REPLICATE)
    return composable is not None and isinstance(model, composable.DDP)


def ddp_of_replicated(module: Any) -> Any:
    """Called on all ranks, since `replicate()` makes its DDP only at the first forward pass."""
    state = sys.modules[_REPLICATE].replicate.state(module)
    if not state.has_initialized:
        state.lazy_init()
    ddp = state._ddp
    if ddp.module is not module:
        # It wraps a bare list of parameters, and is never called. A hook needs names and forwards.
        own = set(map(id, ddp._module_parameters))
        named = module.named_parameters()
        ddp.parameters_to_ignore = {name for name, each in named if id(each) not in own}
        ddp.module = module
        module.register_forward_pre_hook(_RunPreHooks(ddp), prepend=True, with_kwargs=True)
    return ddp


def will_replicate_on_all_ranks(module: torch.nn.Module) -> bool:
    """Whether `replicate()` has yet to make its DDP, and was given no group for it."""
    state = sys.modules[_REPLICATE].replicate.state(module) if is_replicated(module) else None
    if state is None or not state._init_args:
        return False
    return all(state._init_kwargs.get(key) is None for key in ("process_group", "device_mesh"))


class _RunPreHooks:
    def __init__(self, ddp: Any) -> None:
        self._ddp = ddp

    def __call__(self, _: object, arguments: object, keywords: object) -> None:
        for key, hook in list(self._ddp._forward_pre_hooks.items()):
            wants_keywords = key in self._ddp._forward_pre_hooks_with_kwargs
            hook(self._ddp, arguments, *[keywords] if wants_keywords else [])


# FSDP2, whose objects for a parameter only these functions look into

fsdp_weight, fsdp_shard_axis = attrgetter("sharded_param"), attrgetter("fsdp_placement.dim")
fsdp_shape, fsdp_padded_shape = attrgetter("_orig_size"), attrgetter("padded_sharded_param_size")


def _unsharded_weight(parameter: Any) -> Any:
    return getattr(parameter, "_unsharded_param", None)


def spec_before_fsdp(parameter: Any) -> Any:
    """None unless `fully_shard` was given a DTensor. Older PyTorch has the second name."""
    return getattr(parameter, "_unsharded_dtensor_spec", getattr(parameter, "_tp_spec", None))


@dataclass(frozen=True, eq=False)
class FsdpUnit:
    """Parameters that `fully_shard` reduces together."""

    module: Any
    state: Any
    group: Any
    parameters: list[Any]
    device: torch.device
    mesh: Any
    ranks: frozenset[int]
    shards: Any
    replicas: Any
    """These two are process groups, or None."""

    def custom_all_reduce(self, is_one_d: bool) -> object:
        """On a 1-D mesh, it is the hook that runs where HSDP's all-reduce would have ended."""
        present = self.group._all_reduce_hook if is_one_d else self.group._all_reduce_comm
        return None if type(present).__name__ == "DefaultAllReduce" else present

    def set_all_reduce(self, call: Callable[..., None] | None, is_one_d: bool) -> None:
        """FSDP2's own setters refuse a module whose parameters are on several meshes."""
        if is_one_d:
            self.group._all_reduce_hook = call
        else:
            collectives = importlib.import_module(_FSDP_COLLECTIVES)
            self.group._all_reduce_comm = call or collectives.DefaultAllReduce()

    def reads_gradients_in_backward(self, is_one_d: bool) -> bool:
        return (self.group._all_reduce_hook is not None and not is_one_d) or any(
            each.offload_to_cpu or each.sharded_param._post_accumulate_grad_hooks
            for each in self.parameters
        )

    def is_accumulating(self) -> bool:
        """Whether it holds gradients back for a later reduction."""
        return self.group._partial_reduce_output is not None or any(
            getattr(each, "unsharded_accumulated_grad", None) is not None
            or getattr(_unsharded_weight(each), "grad", None) is not None
            for each in self.parameters
        )

    def collective_streams(self) -> list[torch.cuda.Stream]:
        """Those that FSDP2 has made so far. It calls a custom all-reduce on yet another."""
        context, names = self.state._comm_ctx, ["all_gather_stream", "reduce_scatter_stream"]
        return [getattr(context, name) for name in names if hasattr(context, name)]

    def reduce_dtype(self) -> torch.dtype:
        """The widest that its gradients are reduced in. FSDP2 settles that only in backward."""
        trained = [each for each in self.parameters if each.sharded_param.requires_grad]
        dtypes = [_gradient_dtype(each, self.state._mp_policy) for each in trained]
        return functools.reduce(torch.promote_types, dtypes) if dtypes else torch.float32


def _gradient_dtype(parameter: Any, units_policy: Any) -> torch.dtype:
    policy, weight = getattr(parameter, "mp_policy", units_policy), parameter.sharded_param
    dtype: torch.dtype
    if hasattr(type(parameter), "unsharded_grad_dtype"):
        # With `grad_dtype=None`, a gradient stays as it was computed.
        asked = weight.grad_dtype or torch.promote_types(weight.dtype, torch.float32)
        dtype = policy.reduce_dtype or asked
    else:
        # Older PyTorch reduces in the dtype that it computes in.
        dtype = policy.reduce_dtype or policy.param_dtype or weight.dtype
    return dtype


def fsdp_units(model: torch.nn.Module) -> Iterator[FsdpUnit]:
    modules: list[Any] = [each for each in model.modules() if hasattr(each, "_get_fsdp_state")]
    # `fully_shard` of a list gives several modules one state.
    for state, module in {each._get_fsdp_state(): each for each in modules}.items():
        # Older PyTorch has one group, or None.
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        for group in filter(None, groups):
            info, mesh = group.mesh_info, group.mesh_info.mesh.mesh
            shards = getattr(info, "shard_process_group", None)
            replicas = getattr(info, "replicate_process_group", None)
            layout = mesh, frozenset(mesh.flatten().tolist()), shards, replicas
            yield FsdpUnit(module, state, group, group.fsdp_params, group.device, *layout)


def fsdp_parameters(units: Iterable[FsdpUnit]) -> dict[int, tuple[Any, FsdpUnit]]:
    """FSDP2's object for a parameter, by the `id` of whichever tensor its module has now."""
    return {
        id(tensor): (each, unit)
        for unit in units
        for each in unit.parameters
        for tensor in (each.sharded_param, _unsharded_weight(each))
        if tensor is not None
    }


def is_in_inner_backward(units: Iterable[FsdpUnit]) -> bool:
    """Whether FSDP2 has yet to end an outer pass. Reentrant checkpointing runs one in a node."""
    return torch._C._current_autograd_node() is not None and any(
        unit.state._state_ctx.post_backward_final_callback_queued for unit in units
    )


class FsdpBackwardEnds:
    """Calls back whenever FSDP2 has reduced the last units of a backward pass."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._states: set[Any] = set()

    def follow(self, module: Any) -> None:
        """Call it before a forward pass. Only then is it known which units share the root."""
        if (own := module._get_fsdp_state()) in self._states:
            return
        for state in {own, *own._state_ctx.all_states} - self._states:
            self._states.add(state)
            for name in filter(functools.partial(hasattr, state), _ENDS_OF_BACKWARD):
                setattr(state, name, functools.partial(self._end, getattr(state, name)))

    def remove(self) -> None:
        for state in self._states:
            for name in _ENDS_OF_BACKWARD:
                ours = getattr(state, name, None)
                if isinstance(ours, functools.partial) and ours.func == self._end:
                    setattr(state, name, ours.args[0])

    def _end(self, method: Callable[..., None], **keywords: object) -> None:
        method(**keywords)
        self._callback()


# What only the locals of PyTorch's stack frames tell


def fsdp_reduction() -> tuple[list[Any], float]:
    """In a custom all-reduce: the parameters in its tensor, and what FSDP2 will divide that by."""
    frame = _caller(lambda frame: frame.f_code.co_name == "foreach_reduce")
    known = frame.f_locals if frame is not None else {}
    if not {"fsdp_params", "postdivide_factor"} <= known.keys():
        raise UsageError(
            f"gradhook doesn't know how FSDP2 lays out gradients in PyTorch {torch.__version__}; "
            "upgrade gradhook"
        )
    return list(known["fsdp_params"]), known["postdivide_factor"] or 1


def is_dcp_calling() -> bool:
    """Whether `torch.distributed.checkpoint` is asking for a state, perhaps through another's."""
    return _caller(_is_dcp) is not None


def dcp_reader() -> Any:
    """That of the checkpoint which is being loaded. DCP doesn't show it to a `Stateful`."""
    frame = _caller(_is_dcp)
    return frame.f_locals.get("storage_reader") if frame else None


def _is_dcp(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in _DCP_CALLERS


def _caller(is_it: Callable[[FrameType], bool]) -> FrameType | None:
    frame = inspect.currentframe()
    while frame is not None and not is_it(frame):
        frame = frame.f_back
    return frame
