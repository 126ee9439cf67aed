"""One rank's part in a job: the native engine, and what it needs of PyTorch."""

import functools
import gc
import json
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, SupportsFloat

import torch

from gradhook import _native
from gradhook._comm import _cuda, _groups, _launch_order, _link
from gradhook._common import _arguments
from gradhook._common._arguments import Keywords, Path
from gradhook._common._optimizers import has_stepped, live_optimizers
from gradhook._common._specs import (
    GRADIENT_DTYPES,
    BucketSpec,
    LocationSpec,
    ParameterSpec,
    SettingsSpec,
)
from gradhook._common._tensors import is_aligned
from gradhook._core import _dcp_layout, _state
from gradhook._core._waiting import WaitClock
from gradhook._core._workers import Workers
from gradhook._errors import T, UsageError, attempt, log, or_raise
from gradhook._trainer import _optimizer_kind, _scalers
from gradhook._trainer._momentum import MomentumGuard
from gradhook._trainer._watch import Watch


class ModelInfo(NamedTuple):
    parameters: list[ParameterSpec]
    device: torch.device
    indices: dict[int, int] | None = None
    """Each parameter's place in `parameters`, by the `id` of its tensor, if it has one."""
    bucket_cap_bytes: int = 0
    """The size at which DDP ends a bucket, once it has rebuilt them."""
    mesh: LocationSpec | None = None


class Session:
    model: ModelInfo
    policy: _native.Policy
    _must_overlap = False
    """Its exchanges are meant to run beside whole training steps."""
    _lanes = 0
    """With none of their own, buckets share the link that agreements take."""

    def __init__(
        self,
        describe: Callable[[], ModelInfo],
        keywords: Keywords,
        group: Any,
        replicas: Any = None,
        commits: bool = False,
    ) -> None:
        """`replicas` is the group that gradients are averaged over, if not the whole `group`.

        If its caller `commits`, the engine keeps what it needs to undo a step until then.
        """
        self.keywords, self.group, self.replicas = keywords, group, replicas or group
        self.gpu: _cuda.Gpu | None = None
        self.rank_info = _groups.rank_info(group)
        self.values: dict[str, float] = {}
        """Those that the trainer has set."""
        self.warn_once: Callable[[str], None] = functools.cache(log.warning)
        self.may_warn_of_late_start = True
        self._has_saved = False
        self._scaler = keywords.scaler
        """The one that this step's gradients are scaled by."""
        _scalers.follow()
        # A rank that fails here still connects, to tell the others.
        self._settings = SettingsSpec(
            torch.get_num_threads(), self.rank_info.group, self._lanes
        )._replace(is_elastic=bool(keywords.elastic), commits=commits)
        prepared = attempt(lambda: self._prepare(describe()))
        is_ready, link = not isinstance(prepared, Exception), None
        if self.rank_info.world_size > 1:
            timeout = self.policy.timeout_seconds if is_ready else None
            link = _link.connect(group, _groups.Timeout(self.replicas, timeout))
            obstacle = self._obstacle_to_nodes() if is_ready else None
            prefers_nodes = _native.prefers_nodes(prepared, link, self._settings, obstacle)
            self._settings = self._settings._replace(prefers_nodes=prefers_nodes)
        if is_ready and (failure := attempt(self._open_gpu)):
            prepared = failure
        self.engine = _native.Engine(prepared, link, self._settings, self.gpu)
        self.workers = Workers(self.engine, link.family if link else [], self.gpu)
        self._clock, self.watch = WaitClock(self.engine, self.gpu), Watch(self.engine)
        weakref.finalize(self, self.workers.close)
        self._note_claims()
        self.agree("its start", self.momentum.check)

    def stats(self) -> dict[str, Any]:
        self._clock.read()
        return parse_stats(*self.engine.stats())

    def layers(self) -> dict[str, dict[str, Any]]:
        return {layer.pop("name"): layer for layer in json.loads(self.engine.layers())}

    def claims(self) -> Any:
        return json.loads(self.engine.claims())

    def set_value(self, name: str, value: SupportsFloat) -> None:
        try:
            self.engine.set_value(name, float(value))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"set_value takes a name and a number, and got {name!r} and {value!r}"
            ) from error
        self.values[name] = float(value)

    def state_dict(self) -> dict[str, Any]:
        with self.watch.as_applied():
            return _state.take(self.engine)

    def load_state_dict(self, given: object) -> None:
        self.agree("a load", self.momentum.check)
        states = attempt(lambda: _dcp_layout.unpack(given, self.rank_info.world_size))
        self.in_stream_order(lambda: _state.restore(self.engine, states))
        self.watch.forget()

    def save(self, directory: Path) -> None:
        if not self._has_saved:
            self._has_saved = True
            # A hook that has been dropped must not pass for a live one that owns the directory.
            gc.collect()
        self.agree("a save", lambda: _arguments.path("the directory", directory))
        with self.watch.as_applied():
            self.engine.save(directory)

    def load(self, directory: Path) -> None:
        self.agree("a load", lambda: _arguments.path("the directory", directory))
        self.agree("a load", self.momentum.check)
        self.in_stream_order(lambda: self.engine.load(directory))
        self.watch.forget()

    def in_stream_order(self, call: Callable[[], object], bucket: object = None) -> None:
        """For a call that may average tensors, which on a GPU takes the side stream."""
        self.gpu.run(bucket, call) if self.gpu else call()

    def agree(self, doing: str, work: Callable[[], T]) -> T:
        """Called on all ranks, which all fail if `work` does on any."""
        outcome = attempt(work)
        self.engine.all_succeed(doing, outcome if isinstance(outcome, Exception) else None)
        return or_raise(outcome)

    def change_hook(self, change: Callable[[Any, Any], None], request: T | Exception) -> T:
        """`change` is the engine's method, which fails on all ranks if the `request` has on any."""
        self.watch.conclude()
        self.in_stream_order(lambda: change(request, [*self.momentum.conflicts()]))
        self._note_claims()
        return or_raise(request)

    def _prepare(self, model: ModelInfo) -> tuple[_native.Policy, list[ParameterSpec]]:
        given = self.keywords
        if not isinstance(given.scaler, torch.amp.GradScaler | None):
            kind = type(given.scaler).__name__
            raise UsageError(f"scaler must be a torch.amp.GradScaler, not {kind}")
        self.model = model
        seed = _arguments.count("the seed", given.seed)
        self.momentum = MomentumGuard(given.optimizer, model.indices, self.warn_once)
        policy = _arguments.policy(given)
        if model.mesh and (policy.between == "ranks" or given.ranks_per_node is not None):
            raise UsageError(
                "a sharded model is compressed between its replicas, which its mesh gives; "
                'leave out between="ranks" and ranks_per_node'
            )
        if given.ranks_per_node is not None and policy.between != "nodes":
            raise UsageError('ranks_per_node is for between="nodes"; add that, or leave it out')
        self.policy, self.chosen_between = policy, policy.between
        location = model.mesh or _groups.locate(self.group, given.ranks_per_node)
        self._settings = self._settings._replace(
            seed=seed, location=location, bucket_bytes=model.bucket_cap_bytes
        )
        return policy, model.parameters

    def _obstacle_to_nodes(self) -> str | None:
        """Over NCCL, they take communicators of gradhook's own."""
        if self.model.device.type != "cuda" or not _cuda.has_nccl(self.replicas):
            return None
        if self._must_overlap and not _launch_order.is_implicit():
            return f"exchanges there can't overlap without {_launch_order.SETTING}=1"
        return _native.nccl_problem()

    def _open_gpu(self) -> None:
        is_chosen = self.chosen_between == "nodes" and not self.model.mesh
        self.is_between_nodes = self._settings.prefers_nodes or is_chosen
        transport, seconds = self.keywords.transport, self.policy.timeout_seconds
        self.gpu = _cuda.open_gpu(
            self.model.device, self.replicas, transport, seconds, self.is_between_nodes
        )

    def _warn_of_lost_overlap(self, who_waits: str) -> None:
        if self.gpu is not None and self.rank_info.rank == 0 and self.gpu.holds_up_caller():
            self.warn_once(
                f'with transport="nccl" or between nodes, {who_waits}, since two NCCL '
                "communicators could otherwise deadlock; to overlap them, start every rank with "
                f"{_launch_order.SETTING}=1 (NCCL 2.26 or later)"
            )

    def _reduce_now(self, flat: torch.Tensor, spec: BucketSpec | Exception, cap: int) -> None:
        """On this thread, in buckets that end once they have `cap` bytes."""

        def reduce() -> None:
            with self.workers.using(flat):
                self.engine.reduce(spec, cap)

        self.in_stream_order(reduce, flat)

    def _note_claims(self) -> None:
        self.momentum.adopt(self.engine.applies_momentum(), self.engine.momentum_parameters())
        self._reads_timings = self.claims()["reads_timings"]

    def _warn_of_late_start(self) -> None:
        """As after a resume that left the hook out. Only the first step, which makes state, counts."""
        is_due, self.may_warn_of_late_start = self.may_warn_of_late_start, False
        if not is_due or self.stats()["steps"] != 1:
            return
        has_warm_up = self.claims()["first_compressed_step"] > 0
        step_matters = has_warm_up or self.engine.has_state()
        if step_matters and any(map(has_stepped, self._known_optimizers())):
            log.warning(
                "the optimizer has already taken steps, but the hook starts at its step 0, with %s. "
                "If this run resumes one that had the hook, restore the hook too, with load or "
                "load_state_dict. If the hook is new to this run, all is well.",
                "its warm-up ahead" if has_warm_up else "no residual or other state",
            )

    def _known_optimizers(self) -> list[Any]:
        if (given := self.momentum.optimizers()) or not self.model.indices:
            return given
        alive = live_optimizers()
        return [each for each in alive if self.momentum.indices_of(vars(each).get("state", ()))]

    def _begin_step(self) -> None:
        """Passes on what the trainer may have changed since the last one."""
        self.watch.begin_step()
        self._scaler = self.keywords.scaler or self._find_scaler()
        if self.gpu is not None and self.gpu.route == "nccl":
            self.engine.set_nccl_timeout(self.gpu.timeout_seconds)
        if self._reads_timings and _optimizer_kind.VALUE_NAME not in self.values:
            kind = _optimizer_kind.code_of(self.momentum.optimizers())
            self.engine.set_value(_optimizer_kind.VALUE_NAME, kind)
        rates: list[Any] = [] if "lr" in self.values else self.momentum.learning_rates()
        if any(torch.is_tensor(rate) and rate.device.type != "cpu" for rate in rates):
            if self.engine.reads_values():
                self.warn_once(
                    "the optimizer's learning rate is on the GPU, where reading it would wait, so "
                    'the hook doesn\'t get it; if it needs it, call set_value("lr", ...) at each step'
                )
        elif rates:
            self.engine.set_value("lr", max(map(float, rates)))

    def _find_scaler(self) -> torch.amp.GradScaler | None:
        return _scalers.of_last_backward(self.momentum.optimizers())

    def _describe_bucket(self, gradients: torch.Tensor, parameters: list[int]) -> BucketSpec:
        if gradients.dtype not in GRADIENT_DTYPES:
            raise UsageError(
                f"the gradients are {gradients.dtype}; use float32, float16 or bfloat16"
            )
        if gradients.device != self.model.device:
            raise UsageError(
                f"the gradients are on {gradients.device}, and the hook's state is on "
                f"{self.model.device}; keep them on one device, which Reducer takes as device="
            )
        if gradients.layout != torch.strided or not gradients.is_contiguous():
            raise UsageError("the gradients are reduced in place; give a dense, contiguous tensor")
        if not is_aligned(gradients):
            raise UsageError(
                "the tensor's address is not aligned for its dtype; give a clone() of it"
            )
        self.momentum.check()
        address, dtype = gradients.data_ptr(), GRADIENT_DTYPES[gradients.dtype]
        return BucketSpec(parameters, address, dtype, gradients.numel(), *self._loss_scale())

    def _loss_scale(self) -> tuple[float | None, int | None]:
        """Its value, or else its address on the GPU."""
        scaler = self._scaler
        if scaler is None or not scaler.is_enabled():
            return None, None
        address = self.gpu.scale_address(scaler) if self.gpu else None
        return (None, address) if address else (scaler.get_scale(), None)


def parse_stats(counts: str, metrics: dict[str, float]) -> dict[str, Any]:
    return {**json.loads(counts), "metrics": dict(metrics)}
