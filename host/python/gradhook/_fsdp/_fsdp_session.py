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

from gradhook import _native
from gradhook._checkpoint._group_folders import GroupFolders
from gradhook._comm._groups import ranks_of
from gradhook._common._arguments import Path
from gradhook._common._specs import DTYPES, BucketSpec
from gradhook._core._session import Keywords, Model
from gradhook._errors import HookError, OutOfMemoryError, UsageError, attempt
from gradhook._fsdp import _fsdp_mesh, _fsdp_model
from gradhook._fsdp._fsdp_mesh import Mesh, Unit
from gradhook._fsdp._muon import MuonWatch
from gradhook._hook import Hook
from gradhook._tensor_parallel._copies import Copies, Declared, Held
from gradhook._torch_compat import after_backward, is_in_backward

# The methods of FSDP2's state in which it reduces a backward pass's last units.
_ENDS_OF_BACKWARD = ["_root_post_backward_final_callback", "finalize_backward"]


class _Bucket(NamedTuple):
    """A unit's shards, end to end and without padding."""

    flat: torch.Tensor
    parts: list[torch.Tensor]
    indices: list[int]


class FsdpHook(GroupFolders):
    def __init__(
        self,
        model: torch.nn.Module,
        hook: Path | _native.Policy,
        keywords: Keywords,
        replicate_group: object,
        declared: Declared,
        is_trial: bool = False,
    ) -> None:
        if not dist.is_initialized():
            raise UsageError("the model's process group has been destroyed; shard the model anew")
        self._module, self._replicate_group, self._is_trial = model, replicate_group, is_trial
        self._is_one_d, self._declared = replicate_group is not None, declared
        mesh = attempt(lambda: self._find_mesh(model, replicate_group))
        # A rank that knows no mesh can still tell the whole job why.
        known = Mesh(dist.group.WORLD, None, dist.group.WORLD, [])
        self._mesh = known if isinstance(mesh, Exception) else mesh

        def describe() -> Model:
            if isinstance(mesh, Exception):
                raise mesh
            described, self._shards = _fsdp_model.describe(model, self._replicated, mesh)
            self._places = {shard.parameter: index for index, shard in enumerate(self._shards)}
            self._copies = self._find_copies(described)
            _fsdp_model.check_free(self._replicated, self._is_one_d)
            _fsdp_model.check_all_averaged(model, self._units)
            return described

        super().__init__(describe, hook, keywords, self._mesh.everyone, self._mesh.replicas)
        self._pending: list[_Bucket] = []
        self._stream: torch.cuda.Stream | None = None
        self._defers: bool | None = None
        """Whether this backward pass gets its results at its end. None between passes."""
        self._followed: dict[int, Any] = {}
        if self._is_one_d and not is_trial:
            self._copy_first_replicas_weights()
        if not self._is_one_d and not is_trial:
            weights = [shard.parameter.sharded_param for shard in self._shards]
            self._muon = MuonWatch(weights, self._mesh.replicas)
        self._attach()
        self._watch_model()
        self._workers.start()

    def _find_mesh(self, model: torch.nn.Module, replicate_group: object) -> Mesh:
        self._units = _fsdp_model.units(model)
        self._replicated = _fsdp_mesh.replicated(self._units, replicate_group)
        return _fsdp_mesh.find(self._replicated, replicate_group)

    def _find_copies(self, model: Model) -> Copies:
        held = [
            Held(
                (spec.name, *spec.aliases),
                shard.parameter.sharded_param._local_tensor,
                shard.splits,
                shard.data_parallel,
            )
            for spec, shard in zip(model.parameters, self._shards, strict=True)
        ]
        copies = Copies(held, self._declared, ranks_of(self._mesh.everyone))
        if not self._is_trial:
            copies.check_weights(model.device)
        return copies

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
            layout = self._replicate_group, self._declared
            trial = FsdpHook(self._module, policy, keywords, *layout, is_trial=True)
            undo.callback(trial._leave_model)
            yield trial

    def _set_all_reduce(self, call: Callable[..., None] | None) -> None:
        """FSDP2's own setters refuse a module whose parameters are on several meshes."""
        for _, _, group in self._replicated:
            if self._is_one_d:
                group._all_reduce_hook = call
            else:
                group._all_reduce_comm = call or _fsdp_model.default_all_reduce()

    @torch.no_grad()
    def _copy_first_replicas_weights(self) -> None:
        """On a 1-D mesh, PyTorch doesn't know that there are others."""
        for unit in self._replicated:
            for parameter in unit.parameters.fsdp_params:
                shard = parameter.sharded_param.to_local()
                sent = shard.to(self._model.device).contiguous()
                dist.broadcast(sent, group=self._mesh.replicas, group_src=0)
                shard.copy_(sent)

    @torch.no_grad()
    def _all_reduce(self, tensor: torch.Tensor, group: Any = None, op: object = None) -> None:
        parameters, later_divisor = _ask_caller()
        if self._gpu is not None:
            # It is the reduce-scatter stream's memory. Before PyTorch 2.15, FSDP2 may free it as
            # this call returns, and the next unit would get it while this stream still writes it.
            tensor.record_stream(torch.cuda.current_stream(self._model.device))
            if self._defers is None:
                self._gpu.order_with(_collective_streams(self._units))
        replicas = group or self._mesh.replicas
        # With these, the hook sees gradients of the same size as under DDP.
        factor = (replicas.size() if op == dist.ReduceOp.SUM else 1) / later_divisor
        indices = [self._places[each] for each in parameters if each in self._places]
        dtype = DTYPES[self._model.parameters[indices[0]].dtype] if indices else tensor.dtype
        if len(indices) < len(parameters) or torch.promote_types(tensor.dtype, dtype) != dtype:
            return self._average_exactly(tensor, replicas, factor * later_divisor)
        if self._defers is None:
            self._defers = is_in_backward() and not self._reads_gradients_early()
            self._begin_step()
        if is_in_backward():
            self._add_results_after_backward()
        known = [self._shards[index] for index in indices]
        padded = tensor.split([each.padded_sharded_param_size.numel() for each in parameters])
        shares = shards = [
            part.view(shard.parameter.padded_sharded_param_size)[shard.bounds]
            for part, shard in zip(padded, known, strict=True)
        ]
        if (twins := known[0].twins) is not None:
            dist.all_reduce(tensor.div_(twins.size()), group=twins)
            shares = [whole[shard.share] for whole, shard in zip(shards, known, strict=True)]
        bucket = _pack(shares, indices, dtype, factor)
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
        for shard, result in zip(shards, self._results_of([bucket]).values(), strict=True):
            torch.mul(result, later_divisor, out=shard)

    def _reads_gradients_early(self) -> bool:
        """Whether something takes a unit's gradients during backward."""
        return any(
            (group._all_reduce_hook is not None and not self._is_one_d)
            or any(
                each.offload_to_cpu or each.sharded_param._post_accumulate_grad_hooks
                for each in group.fsdp_params
            )
            for _, _, group in self._replicated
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
        # Reentrant checkpointing may reduce a unit several times in one pass.
        for distinct in _without_repeats(buckets):
            for index, result in self._results_of(distinct).items():
                if result.numel():
                    self._shards[index].parameter.sharded_param.grad.to_local().add_(result)

    def _results_of(self, buckets: list[_Bucket]) -> dict[int, torch.Tensor]:
        """Each parameter's whole shard, as all ranks that hold it have it."""
        self._spread_non_finite(buckets)
        results: dict[int, torch.Tensor] = {}
        for bucket in buckets:
            results.update(zip(bucket.indices, self._join_shares(bucket), strict=True))
        if self._copies:
            self._copies.equalize(results, self._model.device)
        return results

    def _join_shares(self, bucket: _Bucket) -> list[torch.Tensor]:
        shards = [self._shards[index] for index in bucket.indices]
        if shards[0].twins is None:
            return bucket.parts
        shapes = [torch.Size(each.stop for each in shard.bounds) for shard in shards]
        flat = bucket.flat.new_zeros(sum(shape.numel() for shape in shapes))
        wholes = _views(flat, shapes)
        for whole, shard, part in zip(wholes, shards, bucket.parts, strict=True):
            whole[shard.share] = part
        dist.all_reduce(flat, group=shards[0].twins)
        return wholes

    def _spread_non_finite(self, buckets: list[_Bucket]) -> None:
        """So that all of a replica's ranks skip the step. A void result is NaN from its start."""
        if self._mesh.shards is None or self._mesh.shards.size() == 1:
            return
        starts = [part.view(-1)[:1] for bucket in buckets for part in bucket.parts]
        zero_or_nan = torch.cat(starts).float().mul(0).sum(0, keepdim=True)
        dist.all_reduce(zero_or_nan, group=self._mesh.shards)
        for bucket in buckets:
            bucket.flat[:1] += zero_or_nan

    def _average_exactly(self, tensor: torch.Tensor, replicas: Any, times: float) -> None:
        self._momentum.warn_once(
            "a unit is averaged without compression, since one of its parameters is not float32, "
            "float16 or bfloat16, or was frozen at register, or has had its dtype changed since; "
            "unfreeze and convert parameters before that"
        )
        if self._gpu is not None and self._gpu.group_has_nccl:
            self._gpu.average(tensor, replicas).wait()
        else:
            dist.all_reduce(tensor.div_(replicas.size()), group=replicas)
        tensor.mul_(times)


def _collective_streams(units: list[Unit]) -> set[torch.cuda.Stream]:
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


def _without_repeats(buckets: list[_Bucket]) -> Iterator[list[_Bucket]]:
    """Runs of them, in none of which a parameter comes twice."""
    run: list[_Bucket] = []
    seen: set[int] = set()
    for bucket in buckets:
        if not seen.isdisjoint(bucket.indices):
            yield run
            run, seen = [], set()
        run.append(bucket)
        seen.update(bucket.indices)
    yield run


def _pack(
    shards: list[torch.Tensor], indices: list[int], dtype: torch.dtype, factor: float
) -> _Bucket:
    flat = torch.empty(sum(shard.numel() for shard in shards), dtype=dtype, device=shards[0].device)
    parts = _views(flat, [shard.shape for shard in shards])
    torch._foreach_copy_(parts, shards)
    return _Bucket(flat if factor == 1 else flat.mul_(factor), parts, indices)


def _views(flat: torch.Tensor, shapes: list[torch.Size]) -> list[torch.Tensor]:
    parts = flat.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
