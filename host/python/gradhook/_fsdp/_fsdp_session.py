"""The hook for FSDP2, in place of the all-reduce between a model's replicas.

FSDP2 wants each unit's result at once, which would cost round trips for every unit. So the hook takes
a copy of the shards and leaves zeros, and adds the results to the gradients when backward has ended.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from gradhook._comm._groups import ranks_of
from gradhook._common._arguments import Keywords
from gradhook._common._specs import DTYPES, BucketSpec
from gradhook._core._model_session import ModelSession
from gradhook._core._session import ModelInfo
from gradhook._errors import HookError, OutOfMemoryError, UsageError, attempt, or_raise
from gradhook._fsdp import _fsdp_mesh, _fsdp_model
from gradhook._fsdp._fsdp_mesh import Mesh
from gradhook._fsdp._muon import MuonWatch
from gradhook._tensor_parallel._copies import Copies, overflow_flag
from gradhook._torch_compat import (
    FsdpBackwardEnds,
    after_backward,
    foreach_copy_,
    fsdp_padded_shape,
    fsdp_reduction,
    fsdp_weight,
    is_in_backward,
    is_in_inner_backward,
)


class _Bucket(NamedTuple):
    """A unit's shards, end to end and without padding."""

    flat: torch.Tensor
    parts: list[torch.Tensor]
    indices: list[int]


class FsdpSession(ModelSession):
    def __init__(self, model: torch.nn.Module, keywords: Keywords, is_trial: bool = False) -> None:
        if not dist.is_initialized():
            raise UsageError("the model's process group has been destroyed; shard the model anew")
        self._module, self._is_trial = model, is_trial
        self._is_one_d = keywords.replicate_group is not None
        mesh = attempt(lambda: self._find_mesh(model, keywords.replicate_group))
        # A rank that knows no mesh can still tell the whole job why.
        known = Mesh(dist.group.WORLD, None, dist.group.WORLD, [])
        self._mesh = known if isinstance(mesh, Exception) else mesh

        def describe() -> ModelInfo:
            on = or_raise(mesh)
            described, self._shards = _fsdp_model.describe(model, self._replicated, on)
            self._places = {shard.parameter: index for index, shard in enumerate(self._shards)}
            names = (each.name for each in described.parameters)
            self._copies = Copies(
                model, names, keywords, ranks_of(on.replicas), ranks_of(on.everyone)
            )
            if not is_trial:
                self._copies.check_weights(described.device)
            _fsdp_model.check_free(self._replicated, self._is_one_d)
            _fsdp_model.check_all_averaged(model, self._units)
            return described

        super().__init__(describe, keywords, self._mesh.everyone, self._mesh.replicas)
        self._pending: list[_Bucket] = []
        self._stream: torch.cuda.Stream | None = None
        self._defers: bool | None = None
        """Whether this backward pass gets its results at its end. None between passes."""
        self.tensor_parallel_place = self._copies.place
        if self._is_one_d and not is_trial:
            self._copy_first_replicas_weights()
        if not self._is_one_d and not is_trial:
            weights = [fsdp_weight(shard.parameter) for shard in self._shards]
            self._muon = MuonWatch(weights, self._mesh.replicas)
        self._attach()
        self.workers.start()

    def _find_mesh(self, model: torch.nn.Module, replicate_group: object) -> Mesh:
        self._units = _fsdp_model.units(model)
        self._replicated = _fsdp_mesh.replicated(self._units, replicate_group)
        return _fsdp_mesh.find(self._replicated, replicate_group)

    def _attach(self) -> None:
        self._set_all_reduce(self._all_reduce)
        self._backward_ends = FsdpBackwardEnds(self._after_fsdp)
        self._handles = [
            unit.module.register_forward_pre_hook(self._before_forward) for unit in self._units
        ]

    def leave_model(self) -> None:
        self._set_all_reduce(None)
        for handle in self._handles:
            handle.remove()
        self._backward_ends.remove()

    def root_module(self) -> torch.nn.Module:
        return self._module

    def weights(self) -> list[torch.Tensor]:
        return _fsdp_model.weights(self._module, self._units)

    def check_between_steps(self) -> None:
        super().check_between_steps()
        if self._defers is not None or any(unit.is_accumulating() for unit in self._units):
            raise UsageError(
                "FSDP2 holds gradients that it has not reduced yet, which compare would lose; "
                "call it after a backward pass that has gradient sync on"
            )

    @contextlib.contextmanager
    def replaced_by(self, keywords: Keywords) -> Iterator[ModelSession]:
        with contextlib.ExitStack() as undo:
            self.leave_model()
            undo.callback(self._attach)
            trial = FsdpSession(self._module, keywords, is_trial=True)
            undo.callback(trial.leave_model)
            yield trial

    def _set_all_reduce(self, call: Callable[..., None] | None) -> None:
        for unit in self._replicated:
            unit.set_all_reduce(call, self._is_one_d)

    @torch.no_grad()
    def _copy_first_replicas_weights(self) -> None:
        """On a 1-D mesh, PyTorch doesn't know that there are others."""
        for unit in self._replicated:
            for parameter in unit.parameters:
                shard = fsdp_weight(parameter).to_local()
                sent = shard.to(self.model.device).contiguous()
                dist.broadcast(sent, group=self._mesh.replicas, group_src=0)
                shard.copy_(sent)

    @torch.no_grad()
    def _all_reduce(self, tensor: torch.Tensor, group: Any = None, op: object = None) -> None:
        parameters, later_divisor = fsdp_reduction()
        if self.gpu is not None:
            # It is the reduce-scatter stream's memory. Before PyTorch 2.15, FSDP2 may free it as
            # this call returns, and the next unit would get it while this stream still writes it.
            tensor.record_stream(torch.cuda.current_stream(self.model.device))
            if self._defers is None:
                self.gpu.order_with(
                    each for unit in self._units for each in unit.collective_streams()
                )
        replicas = group or self._mesh.replicas
        # With these, the hook sees gradients of the same size as under DDP.
        factor = (replicas.size() if op == dist.ReduceOp.SUM else 1) / later_divisor
        indices = [self._places[each] for each in parameters if each in self._places]
        dtype = DTYPES[self.model.parameters[indices[0]].dtype] if indices else tensor.dtype
        if len(indices) < len(parameters) or torch.promote_types(tensor.dtype, dtype) != dtype:
            return self._average_exactly(tensor, replicas, factor * later_divisor)
        if self._defers is None:
            reads = (unit.reads_gradients_in_backward(self._is_one_d) for unit in self._replicated)
            self._defers = is_in_backward() and not any(reads)
            self._begin_step()
        if is_in_backward():
            self._add_results_after_backward()
        known = [self._shards[index] for index in indices]
        padded = tensor.split([fsdp_padded_shape(each).numel() for each in parameters])
        shares = shards = [
            part.view(fsdp_padded_shape(shard.parameter))[shard.bounds]
            for part, shard in zip(padded, known, strict=True)
        ]
        if (shard_holders := known[0].shard_holders) is not None:
            dist.all_reduce(tensor.div_(shard_holders.size()), group=shard_holders)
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
            self._reduce_now(bucket.flat, spec, self.model.bucket_cap_bytes)
        if self.gpu is not None:
            self.gpu.hand_back()
        for shard, result in zip(shards, self._results_of([bucket]).values(), strict=True):
            torch.mul(result, later_divisor, out=shard)

    def _submit(self, bucket: _Bucket, spec: BucketSpec | Exception) -> None:
        self._pending.append(bucket)
        if self.gpu is not None:
            self._stream = torch.cuda.current_stream(self.model.device)
        self._hand_over(bucket.flat, spec)

    def _after_fsdp(self) -> None:
        self._add_results_after_backward() if is_in_backward() else self._add_results()

    def _add_results_after_backward(self) -> None:
        def unless_fsdp_has_more() -> None:
            if not is_in_inner_backward(self._units):
                self._add_results()

        # Queued from a callback, it follows all of FSDP2's.
        after_backward(lambda: after_backward(unless_fsdp_has_more))

    def _before_forward(self, module: Any, _: object) -> None:
        if self.gpu is not None:
            self.gpu.order_with([torch.cuda.current_stream(self.model.device)])
        self._backward_ends.follow(module)
        if self._defers is not None and not is_in_backward() and self._end_step():
            self.warn_once(
                "a backward pass did not end, so the gradients that it had reduced were dropped"
            )

    def _end_step(self) -> list[_Bucket]:
        pending, is_under_way = self._pending, self._defers is not None
        self._pending, self._defers = [], None
        if is_under_way:
            self._wait_for_step(None, [bucket.flat for bucket in pending])
        if self.gpu is not None:
            self.gpu.hand_back()
            self.gpu.buckets.clear()
        return pending

    @torch.no_grad()
    def _add_results(self) -> None:
        is_under_way = self._defers is not None
        if buckets := self._end_step():
            self._add(buckets)
        if is_under_way:
            self.watch.note_gradients(self._scaler, has_momentum=False)

    def _add(self, buckets: list[_Bucket]) -> None:
        if self._stream is not None:
            # FSDP2 has written the gradients on that stream, and the buckets are its memory.
            current = torch.cuda.current_stream(self.model.device)
            current.wait_stream(self._stream)
            for bucket in buckets:
                bucket.flat.record_stream(current)
        # Reentrant checkpointing may reduce a unit several times in one pass.
        for distinct in _without_repeats(buckets):
            for index, result in self._results_of(distinct).items():
                if result.numel():
                    fsdp_weight(self._shards[index].parameter).grad.to_local().add_(result)

    def _results_of(self, buckets: list[_Bucket]) -> dict[int, torch.Tensor]:
        """Each parameter's whole shard, as all ranks that hold it have it."""
        self._spread_non_finite(buckets)
        results: dict[int, torch.Tensor] = {}
        for bucket in buckets:
            results.update(zip(bucket.indices, self._join_shares(bucket), strict=True))
        if self._copies:
            self._copies.equalize(results, self.model.device)
        return results

    def _join_shares(self, bucket: _Bucket) -> list[torch.Tensor]:
        shards = [self._shards[index] for index in bucket.indices]
        if shards[0].shard_holders is None:
            return bucket.parts
        shapes = [torch.Size(each.stop for each in shard.bounds) for shard in shards]
        flat = bucket.flat.new_zeros(sum(shape.numel() for shape in shapes))
        wholes = _views(flat, shapes)
        for whole, shard, part in zip(wholes, shards, bucket.parts, strict=True):
            whole[shard.share] = part
        dist.all_reduce(flat, group=shards[0].shard_holders)
        return wholes

    def _spread_non_finite(self, buckets: list[_Bucket]) -> None:
        """So that all of a replica's ranks skip the step."""
        if self._mesh.shards is None or self._mesh.shards.size() == 1:
            return
        flag = overflow_flag(part for bucket in buckets for part in bucket.parts)
        dist.all_reduce(flag, group=self._mesh.shards)
        for bucket in buckets:
            bucket.flat[:1] += flag

    def _average_exactly(self, tensor: torch.Tensor, replicas: Any, times: float) -> None:
        self.warn_once(
            "a unit is averaged without compression, since one of its parameters is not float32, "
            "float16 or bfloat16, or was frozen at register, or has had its dtype changed since; "
            "unfreeze and convert parameters before that"
        )
        if self.gpu is not None and self.gpu.group_has_nccl:
            self.gpu.average(tensor, replicas).wait()
        else:
            dist.all_reduce(tensor.div_(replicas.size()), group=replicas)
        tensor.mul_(times)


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
    foreach_copy_(parts, shards)
    return _Bucket(flat if factor == 1 else flat.mul_(factor), parts, indices)


def _views(flat: torch.Tensor, shapes: list[torch.Size]) -> list[torch.Tensor]:
    parts = flat.split([shape.numel() for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
