"""The hook for FSDP2, in place of the all-reduce between a model's replicas.

FSDP2 wants each unit's result at once, which would cost round trips for every unit. So the hook takes
a copy of the shards and leaves zeros, and adds the results to the gradients when backward has ended.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradhook import _fsdp_model, _native
from gradhook._arguments import Path
from gradhook._autograd import after_backward, is_in_backward
from gradhook._errors import HookError, OutOfMemoryError, UsageError, attempt
from gradhook._hook import Hook
from gradhook._job import Keywords, Model
from gradhook._specs import DTYPES, BucketSpec

# The methods of FSDP2's state in which it reduces a backward pass's last units.
_ENDS_OF_BACKWARD = ["_root_post_backward_final_callback", "finalize_backward"]


class _Bucket(NamedTuple):
    """A unit's shards, end to end and without padding."""

    flat: torch.Tensor
    parts: list[torch.Tensor]
    parameters: list[Any]


class FsdpHook(Hook):
    def __init__(
        self,
        model: torch.nn.Module,
        hook: Path | _native.Policy,
        keywords: Keywords,
        replicate_group: object,
        is_trial: bool = False,
    ) -> None:
        if not dist.is_initialized():
            raise UsageError("the model's process group has been destroyed; shard the model anew")
        self._module, self._replicate_group, self._is_trial = model, replicate_group, is_trial
        self._is_one_d = replicate_group is not None
        mesh = attempt(lambda: self._find_mesh(model, replicate_group))
        # A rank that knows no mesh can still tell the whole job why.
        known = _fsdp_model.Mesh(dist.group.WORLD, None, dist.group.WORLD)
        self._mesh = known if isinstance(mesh, Exception) else mesh

        def describe() -> Model:
            if isinstance(mesh, Exception):
                raise mesh
            _fsdp_model.check_free(self._units, self._is_one_d)
            described, parameters = _fsdp_model.describe(model, self._units, mesh)
            self._places = {parameter: index for index, parameter in enumerate(parameters)}
            return described

        super().__init__(describe, hook, keywords, self._mesh.everyone, self._mesh.replicas)
        self._pending: list[_Bucket] = []
        self._stream: torch.cuda.Stream | None = None
        self._defers: bool | None = None
        """Whether this backward pass gets its results at its end. None between passes."""
        self._followed: dict[int, Any] = {}
        if self._is_one_d and not is_trial:
            self._copy_first_replicas_weights()
        self._attach()
        self._watch_model()
        self._workers.start()

    def _find_mesh(self, model: torch.nn.Module, replicate_group: object) -> _fsdp_model.Mesh:
        self._units = _fsdp_model.units(model)
        return _fsdp_model.mesh(self._units, replicate_group)

    def _attach(self) -> None:
        self._set_all_reduce(self._all_reduce)
        self._handles = [
            unit.module.register_forward_pre_hook(self._before_forward) for unit in self._units
        ]

    def _follow(self, state: Any) -> None:
        self._followed[id(state)] = state
        for name in _ENDS_OF_BACKWARD:
            if hasattr(state, name):
                setattr(state, name, functools.partial(self._after_fsdp, getattr(state, name)))

    def _leave_model(self) -> None:
        self._set_all_reduce(None)
        for handle in self._handles:
            handle.remove()
        for state in self._followed.values():
            for name in _ENDS_OF_BACKWARD:
                ours = getattr(state, name, None)
                if isinstance(ours, functools.partial) and ours.func == self._after_fsdp:
                    setattr(state, name, ours.args[0])
        self._followed.clear()

    def _root(self) -> torch.nn.Module:
        return self._module

    def _weights(self) -> list[torch.Tensor]:
        return _fsdp_model.weights(self._module, self._units)

    def _check_between_steps(self) -> None:
        super()._check_between_steps()
        if self._defers is not None or _fsdp_model.is_accumulating(self._units):
            raise UsageError(
                "FSDP2 holds gradients that it has not reduced yet, which compare would lose; "
                "call it after a backward pass that has gradient sync on"
            )

    @contextlib.contextmanager
    def _replaced_by(self, policy: _native.Policy, keywords: Keywords) -> Iterator[Hook]:
        with contextlib.ExitStack() as undo:
            self._leave_model()
            undo.callback(self._attach)
            trial = FsdpHook(self._module, policy, keywords, self._replicate_group, is_trial=True)
            undo.callback(trial._leave_model)
            yield trial

    def _set_all_reduce(self, call: Callable[..., None] | None) -> None:
        for module, _, _ in self._units:
            (module.set_all_reduce_hook if self._is_one_d else module.set_custom_all_reduce)(call)

    @torch.no_grad()
    def _copy_first_replicas_weights(self) -> None:
        """On a 1-D mesh, PyTorch doesn't know that there are others."""
        for unit in self._units:
            for parameter in unit.parameters.fsdp_params:
                shard = parameter.sharded_param.to_local()
                sent = shard.to(self._model.device).contiguous()
                dist.broadcast(sent, group=self._mesh.replicas, group_src=0)
                shard.copy_(sent)

    @torch.no_grad()
    def _all_reduce(self, tensor: torch.Tensor, group: object = None, op: object = None) -> None:
        parameters, later_divisor = _ask_caller()
        if self._gpu is not None:
            # It is the reduce-scatter stream's memory. Before PyTorch 2.15, FSDP2 may free it as
            # this call returns, and the next unit would get it while this stream still writes it.
            tensor.record_stream(torch.cuda.current_stream(self._model.device))
            if self._defers is None:
                self._gpu.order_with(_collective_streams(self._units))
        replicas = self._mesh.replicas
        # With these, the hook sees gradients of the same size as under DDP.
        factor = (replicas.size() if op == dist.ReduceOp.SUM else 1) / later_divisor
        if not all(parameter in self._places for parameter in parameters):
            return self._average_exactly(tensor, factor * later_divisor)
        if self._defers is None:
            self._defers = is_in_backward() and not self._reads_gradients_early()
            self._begin_step()
        if is_in_backward():
            self._add_results_after_backward()
        indices = [self._places[parameter] for parameter in parameters]
        specs = [self._model.parameters[index] for index in indices]
        padded = tensor.split([each.padded_sharded_param_size.numel() for each in parameters])
        shards = [
            part.view(parameter.padded_sharded_param_size)[tuple(map(slice, spec.shape))]
            for part, parameter, spec in zip(padded, parameters, specs, strict=True)
        ]
        bucket = _pack(shards, parameters, DTYPES[specs[0].dtype], factor)
        # Replicas may leave out different parameters, so they agree on every group of buckets.
        spec = attempt(
            lambda: self._describe_bucket(bucket.flat, indices)._replace(may_be_skipped=True)
        )
        if self._defers:
            self._submit(bucket, spec)
            tensor.zero_()
            return
        # The job goes on after a trial, so FSDP2 must end its pass. The step's end fails again.
        with contextlib.suppress(*[HookError, OutOfMemoryError] if self._is_trial else []):
            self._reduce_now(bucket.flat, spec, self._model.bucket_cap_bytes)
        if self._gpu is not None:
            self._gpu.hand_back()
        self._spread_non_finite([bucket])
        for shard, part in zip(shards, bucket.parts, strict=True):
            torch.mul(part, later_divisor, out=shard)

    def _reads_gradients_early(self) -> bool:
        """Whether something takes a unit's gradients during backward."""
        return any(
            (group._all_reduce_hook is not None and not self._is_one_d)
            or any(
                each.offload_to_cpu or each.sharded_param._post_accumulate_grad_hooks
                for each in group.fsdp_params
            )
            for _, _, group in self._units
        )

    def _submit(self, bucket: _Bucket, spec: BucketSpec | Exception) -> None:
        self._pending.append(bucket)
        if self._gpu is not None:
            self._stream = torch.cuda.current_stream(self._model.device)
        self._hand_over(bucket.flat, spec)

    def _after_fsdp(self, method: Callable[..., None], **keywords: object) -> None:
        method(**keywords)
        self._add_results_after_backward() if is_in_backward() else self._add_results()

    def _add_results_after_backward(self) -> None:
        def unless_fsdp_has_more() -> None:
            # Reentrant checkpointing runs a backward pass inside a node of another.
            is_inner = torch._C._current_autograd_node() is not None
            contexts = (unit.state._state_ctx for unit in self._units)
            if not (
                is_inner and any(each.post_backward_final_callback_queued for each in contexts)
            ):
                self._add_results()

        # Queued from a callback, it follows all of FSDP2's.
        after_backward(lambda: after_backward(unless_fsdp_has_more))

    def _before_forward(self, module: Any, _: object) -> None:
        if self._gpu is not None:
            self._gpu.order_with([torch.cuda.current_stream(self._model.device)])
        # Only now is it known which other units share its root.
        if id(state := module._get_fsdp_state()) not in self._followed:
            for other in [state, *state._state_ctx.all_states]:
                if id(other) not in self._followed:
                    self._follow(other)
        if self._defers is not None and not is_in_backward() and self._end_step():
            self._momentum.warn_once(
                "a backward pass did not end, so the gradients that it had reduced were dropped"
            )

    def _end_step(self) -> list[_Bucket]:
        pending, is_under_way = self._pending, self._defers is not None
        self._pending, self._defers = [], None
        if is_under_way:
            self._wait_for_step(None, [bucket.flat for bucket in pending])
        if self._gpu is not None:
            self._gpu.hand_back()
            self._gpu.buckets.clear()
        return pending

    @torch.no_grad()
    def _add_results(self) -> None:
        is_under_way = self._defers is not None
        if buckets := self._end_step():
            self._add(buckets)
        if is_under_way:
            self._note_results()

    def _add(self, buckets: list[_Bucket]) -> None:
        if self._stream is not None:
            # FSDP2 has written the gradients on that stream, and the buckets are its memory.
            current = torch.cuda.current_stream(self._model.device)
            current.wait_stream(self._stream)
            for bucket in buckets:
                bucket.flat.record_stream(current)
        self._spread_non_finite(buckets)
        for bucket in buckets:
            pairs = zip(bucket.parameters, bucket.parts, strict=True)
            for parameter, part in pairs:
                if part.numel():
                    parameter.sharded_param.grad.to_local().add_(part)

    def _spread_non_finite(self, buckets: list[_Bucket]) -> None:
        """So that all of a replica's ranks skip the step. A void result is NaN from its start."""
        if self._mesh.shards is None or self._mesh.shards.size() == 1:
            return
        starts = [part.view(-1)[:1] for bucket in buckets for part in bucket.parts]
        zero_or_nan = torch.cat(starts).float().mul(0).sum(0, keepdim=True)
        dist.all_reduce(zero_or_nan, group=self._mesh.shards)
        for bucket in buckets:
            bucket.flat[:1] += zero_or_nan

    def _average_exactly(self, tensor: torch.Tensor, times: float) -> None:
        self._momentum.warn_once(
            "a unit is averaged without compression, since one of its parameters is not float32, "
            "float16 or bfloat16, or was frozen at register; unfreeze parameters before that"
        )
        replicas = self._mesh.replicas
        if self._gpu is not None and self._gpu.group_has_nccl:
            self._gpu.average(tensor, replicas).wait()
        else:
            dist.all_reduce(tensor.div_(replicas.size()), group=replicas)
        tensor.mul_(times)


def _collective_streams(units: list[_fsdp_model.Unit]) -> set[torch.cuda.Stream]:
    """Those that FSDP2 has made so far. It calls the hook on yet another."""
    contexts = {unit.state._comm_ctx for unit in units}
    names = ["all_gather_stream", "reduce_scatter_stream"]
    return {getattr(each, name) for each in contexts for name in names if hasattr(each, name)}


def _ask_caller() -> tuple[list[Any], float]:
    """The parameters in the tensor, and what FSDP2 will divide it by. It passes on neither."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "foreach_reduce":
        frame = frame.f_back
    known = frame.f_locals if frame is not None else {}
    if not {"fsdp_params", "postdivide_factor"} <= known.keys():
        raise UsageError(
            f"gradhook doesn't know how FSDP2 lays out gradients in PyTorch {torch.__version__}; "
            "upgrade gradhook"
        )
    return list(known["fsdp_params"]), known["postdivide_factor"] or 1


def _pack(
    shards: list[torch.Tensor], parameters: list[Any], dtype: torch.dtype, factor: float
) -> _Bucket:
    sizes = [shard.numel() for shard in shards]
    flat = torch.empty(sum(sizes), dtype=dtype, device=shards[0].device)
    parts = [part.view(shard.shape) for part, shard in zip(flat.split(sizes), shards, strict=True)]
    torch._foreach_copy_(parts, shards)
    return _Bucket(flat if factor == 1 else flat.mul_(factor), parts, parameters)
