"""One rank's part in a job: all that `Hook` and `Reducer` have in common."""

import gc
import json
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsFloat

import torch

from gradhook import _dcp, _native
from gradhook._comm import _cuda, _groups, _launch_order, _link
from gradhook._common import _arguments
from gradhook._common._arguments import Options, Path, Rules
from gradhook._common._specs import (
    GRADIENT_DTYPES,
    BucketSpec,
    LocationSpec,
    ParameterSpec,
    SettingsSpec,
)
from gradhook._core import _state
from gradhook._core._waiting import WaitClock
from gradhook._core._workers import Workers
from gradhook._errors import ConfigError, UsageError, attempt
from gradhook._trainer import _scalers
from gradhook._trainer._momentum import MomentumGuard, Optimizers
from gradhook._trainer._watch import Watch


class Model(NamedTuple):
    parameters: list[ParameterSpec]
    device: torch.device
    indices: dict[int, int] | None = None
    """Each parameter's place in `parameters`, by the `id` of its tensor, if it has one."""
    bucket_cap_bytes: int = 0
    """The size at which DDP ends a bucket, once it has rebuilt them."""
    mesh: LocationSpec | None = None


class Keywords(NamedTuple):
    options: Options | None
    optimizer: Optimizers | None
    scaler: torch.amp.GradScaler | None
    on_failure: str | None
    exclude: Sequence[str]
    seed: int
    transport: str
    between: str | None
    ranks_per_node: int | None
    rules: Rules | None = None
    measure_every: int | None = None


class Job:
    _model: Model
    _policy: _native.Policy
    _seed: int
    _location: LocationSpec
    _must_overlap = False
    """Its exchanges are meant to run beside whole training steps."""

    def __init__(
        self,
        describe: Callable[[], Model],
        hook: Path | _native.Policy,
        keywords: Keywords,
        group: Any,
        lanes: int,
        peers: Any = None,
    ) -> None:
        """With no `lanes` of their own, buckets share the link that agreements take.

        `peers` is the process group that gradients are averaged over, if not the whole `group`.
        """
        self._keywords, self._peers = keywords, peers or group
        self._gpu: _cuda.Gpu | None = None
        self._place = _groups.place_in(group)
        self._follows_lr = keywords.optimizer is not None
        self._has_saved = False
        self._scaler = keywords.scaler
        """The one that this step's gradients are scaled by."""
        self._watch = Watch()
        _scalers.follow()
        job = attempt(lambda: self._prepare(describe(), hook, group))
        is_ready = not isinstance(job, Exception)
        link = None
        if self._place.world_size > 1:
            timeout = self._policy.timeout_seconds if is_ready else None
            link = _link.connect(group, _link.Timeout(self._peers, timeout))
        seed, location, cap = 0, LocationSpec(), 0
        if is_ready:
            seed, location, cap = self._seed, self._location, self._model.bucket_cap_bytes
        threads = torch.get_num_threads()
        settings = SettingsSpec(threads, seed, self._place.group, location, lanes, cap)
        if link is not None:
            obstacle = self._obstacle_to_nodes() if is_ready else None
            prefers_nodes = _native.prefers_nodes(job, link, settings, obstacle)
            settings = settings._replace(prefers_nodes=prefers_nodes)
        if is_ready and (failure := attempt(lambda: self._open_gpu(settings.prefers_nodes))):
            job = failure
        self._engine = _native.Engine(job, link, settings, self._gpu)
        self._workers = Workers(self._engine, link.family if link else [], self._gpu)
        self._clock = WaitClock(self._engine, self._gpu)
        weakref.finalize(self, self._workers.close)
        self._note_claims()
        self._all_check("its start", self._check_momentum)

    def stats(self) -> dict[str, Any]:
        """This rank's steps, byte counts, `seconds` by stage, and the hook's `metrics`.

        `compression` is on the links, and `wait_seconds` is how long the trainer has stood still for
        its results. `recent` has the same figures for the last 100 steps. `kernels` is `"generated"`
        or `"interpreted"` on a GPU, and otherwise `"cpu"`.
        """
        self._clock.read()
        counts, metrics = self._engine.stats()
        return {**json.loads(counts), "metrics": metrics}

    def layers(self) -> dict[str, dict[str, Any]]:
        """By name, each parameter's `hook`, `error`, `residual` and bytes in the `step` last measured.

        Where there is no `error`, `note` says why. No other rank takes part.
        """
        return {layer.pop("name"): layer for layer in json.loads(self._engine.layers())}

    def set_epoch(self, epoch: int) -> None:
        """For schedules such as DGC's warm-up. All ranks must call it at the same step."""
        self._engine.set_epoch(_arguments.count("the epoch", epoch))

    def set_value(self, name: str, value: SupportsFloat) -> None:
        """Sets a named number that the hook can read. Setting `"lr"` replaces the optimizer's."""
        try:
            self._engine.set_value(name, float(value))
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"set_value takes a name and a number, and got {name!r} and {value!r}"
            ) from error
        self._follows_lr &= name != "lr"

    def state_dict(self) -> dict[str, Any]:
        """A copy of this rank's state, with tensors under `"<parameter name>/<slot>"`.

        `torch.distributed.checkpoint` gets the form of `DistributedState`, which it can load.
        """
        if _dcp.is_calling():
            return _dcp.DistributedState(self).state_dict()
        return self._take_state()

    def load_state_dict(self, state: _state.StateDict | Sequence[_state.StateDict]) -> None:
        """Called on all ranks, each with a saved rank's state, usually its own, or with a list.

        They may be from another world size. A state that no rank gives costs that rank's residual,
        with a warning. If this fails, the live state is untouched.
        """
        self._all_check("a load", self._check_momentum)
        self._in_order(lambda: _dcp.restore(self, state))
        self._watch.forget()

    def save(self, directory: Path) -> None:
        """Called on all ranks. The directory's last checkpoint stays until this one is whole.

        A directory with the checkpoint of another model, group or live hook is refused.
        """
        if not self._has_saved:
            self._has_saved = True
            # A hook that has been dropped must not pass for a live one that owns the directory.
            gc.collect()
        self._all_check("a save", lambda: _arguments.path("the directory", directory))
        with self._watch.as_applied(self._engine):
            self._engine.save(directory)

    def load(self, directory: Path) -> None:
        """Called on all ranks. The checkpoint may be from another world size, device or hook."""
        self._all_check("a load", lambda: _arguments.path("the directory", directory))
        self._all_check("a load", self._check_momentum)
        self._in_order(lambda: self._engine.load(directory))
        self._watch.forget()

    def discard_step(self) -> None:
        """Called on all ranks when the trainer has thrown the last result away, as after a spike.

        A spike that it left in the state is taken out. A step that is not finite needs no call.
        """
        if not self._watch.take_back(self._engine):
            self._engine.discard_step()

    def note_clipping(self, factor: SupportsFloat) -> None:
        """Says what the trainer multiplied the last result by, from 0 to 1, after every step.

        It is for a loop whose clipped gradients no `torch.optim` optimizer gets in `.grad`.
        """
        self._engine.note_clipping(_arguments.share("the factor of clipping", factor))

    def swap(
        self,
        hook: Path,
        options: Options | None = None,
        *,
        on_failure: str | None = None,
        spread_over: int | None = None,
        rules: Rules | None = None,
    ) -> None:
        """Called on all ranks between steps. If the new hook fails on any, the old one stays.

        The old hook's residual is added to the next results, in shares too small for gradient
        clipping to cut, or in `spread_over` equal ones.
        The rules stay, unless `rules` or a config file gives others.
        """
        on_failure = on_failure or self._keywords.on_failure
        given = self._keywords._replace(on_failure=on_failure)
        given = given if rules is None else given._replace(rules=rules)

        def with_rules(rules: Rules | None) -> _native.Policy:
            kept = given.on_failure, given.exclude, given.between, self._policy
            return _arguments.policy(hook, options, *kept, rules, given.measure_every)

        def prepare() -> tuple[_native.Policy, int | None]:
            policy = with_rules(rules)
            if given.rules and not policy.has_rules:
                policy = with_rules(given.rules)
            steps = None if spread_over is None else _arguments.count("spread_over", spread_over)
            return policy, steps

        request = attempt(prepare)
        self._watch.conclude(self._engine)
        self._in_order(lambda: self._engine.swap(request, [*self._momentum.conflicts()]))
        if not isinstance(request, Exception):
            self._policy = request[0]
        self._keywords = given
        self._note_claims()

    def set_options(self, options: Options) -> None:
        """Like a swap to the same hook, in which the other options stay as they are."""
        pairs = attempt(lambda: _arguments.pairs(options))
        self._watch.conclude(self._engine)
        self._in_order(lambda: self._engine.set_options(pairs, [*self._momentum.conflicts()]))
        if not isinstance(pairs, Exception):
            self._policy = self._policy.with_options(pairs)
        self._note_claims()

    def record(self, path: Path, steps: int = 3) -> None:
        """Called on all ranks. Rank 0 writes the next steps as a trace for `gradhook run --replay`."""
        self._all_check(
            "a recording",
            lambda: (_arguments.path("the trace", path), _arguments.count("steps", steps)),
        )
        self._engine.record(path, int(steps))

    def _take_state(self) -> dict[str, Any]:
        with self._watch.as_applied(self._engine):
            return _state.take(self._engine)

    def _prepare(
        self, model: Model, hook: Path | _native.Policy, group: Any
    ) -> tuple[_native.Policy, list[ParameterSpec]]:
        given = self._keywords
        if not isinstance(given.scaler, torch.amp.GradScaler | None):
            kind = type(given.scaler).__name__
            raise UsageError(f"scaler must be a torch.amp.GradScaler, not {kind}")
        self._model = model
        self._seed = _arguments.count("the seed", given.seed)
        self._momentum = MomentumGuard(given.optimizer, model.indices)
        policy = _arguments.policy(
            hook,
            given.options,
            given.on_failure,
            given.exclude,
            given.between,
            rules=given.rules,
            measure_every=given.measure_every,
        )
        if model.mesh and (policy.between == "ranks" or given.ranks_per_node is not None):
            raise UsageError(
                "a sharded model is compressed between its replicas, which its mesh gives; "
                'leave out between="ranks" and ranks_per_node'
            )
        if given.ranks_per_node is not None and policy.between != "nodes":
            raise UsageError('ranks_per_node is for between="nodes"; add that, or leave it out')
        self._policy, self._chosen_between = policy, policy.between
        self._location = model.mesh or _groups.locate(group, given.ranks_per_node)
        return policy, model.parameters

    def _obstacle_to_nodes(self) -> str | None:
        """Over NCCL, they take communicators of gradhook's own."""
        if self._model.device.type != "cuda" or not _cuda._has_nccl(self._peers):
            return None
        if self._must_overlap and not _launch_order.is_implicit():
            return f"exchanges there can't overlap without {_launch_order.SETTING}=1"
        return _native.nccl_problem()

    def _open_gpu(self, prefers_nodes: bool) -> None:
        model, transport = self._model, self._keywords.transport
        self._is_split = prefers_nodes or (self._chosen_between == "nodes" and not model.mesh)
        self._gpu = _cuda.open_gpu(
            model.device, self._peers, transport, self._policy.timeout_seconds, self._is_split
        )

    def _warn_of_lost_overlap(self, who_waits: str) -> None:
        if self._gpu is not None and self._place.rank == 0 and self._gpu.holds_up_caller():
            self._momentum.warn_once(
                f'with transport="nccl" or between nodes, {who_waits}, since two NCCL '
                "communicators could otherwise deadlock; to overlap them, start every rank with "
                f"{_launch_order.SETTING}=1 (NCCL 2.26 or later)"
            )

    def _reduce_now(self, flat: torch.Tensor, spec: BucketSpec | Exception, cap: int) -> None:
        """On this thread, in buckets that end once they have `cap` bytes."""

        def reduce() -> None:
            with self._workers.using(flat):
                self._engine.reduce(spec, cap)

        self._gpu.run(flat, reduce) if self._gpu else reduce()

    def _in_order(self, call: Callable[[], object]) -> None:
        """For a call that may average residuals, which on a GPU takes the side stream."""
        self._gpu.run(None, call) if self._gpu else call()

    def _all_check(self, doing: str, check: Callable[[], object]) -> None:
        outcome = attempt(check)
        self._engine.all_succeed(doing, outcome if isinstance(outcome, Exception) else None)

    def _note_claims(self) -> None:
        self._applies_momentum = self._engine.applies_momentum()
        self._momentum.adopt(self._applies_momentum, self._engine.governed())

    def _check_momentum(self) -> None:
        if self._applies_momentum and (conflict := self._momentum.conflict()):
            raise ConfigError(conflict)

    def _begin_step(self) -> None:
        """Passes on what the trainer may have changed since the last one."""
        self._watch.begin_step(self._engine)
        self._scaler = self._keywords.scaler or self._find_scaler()
        if self._gpu is not None and self._gpu.route == "nccl":
            self._engine.set_nccl_timeout(self._gpu.timeout_seconds)
        rates: list[Any] = self._momentum.learning_rates() if self._follows_lr else []
        if any(torch.is_tensor(rate) and rate.device.type != "cpu" for rate in rates):
            if self._engine.reads_values():
                self._momentum.warn_once(
                    "the optimizer's learning rate is on the GPU, where reading it would wait, so "
                    'the hook doesn\'t get it; if it needs it, call set_value("lr", ...) at each step'
                )
        elif rates:
            self._engine.set_value("lr", max(map(float, rates)))

    def _find_scaler(self) -> torch.amp.GradScaler | None:
        return _scalers.of_last_backward(self._momentum.optimizers())

    def _describe_bucket(
        self,
        gradients: torch.Tensor,
        parameters: list[int],
        used: list[bool] | None = None,
        is_shadow: bool = False,
    ) -> BucketSpec:
        if gradients.dtype not in GRADIENT_DTYPES:
            raise UsageError(
                f"the gradients are {gradients.dtype}; use float32, float16 or bfloat16"
            )
        if gradients.device != self._model.device:
            raise UsageError(
                f"the gradients are on {gradients.device}, and the hook's state is on "
                f"{self._model.device}; keep them on one device, which Reducer takes as device="
            )
        if gradients.layout != torch.strided or not gradients.is_contiguous():
            raise UsageError("the gradients are reduced in place; give a dense, contiguous tensor")
        self._check_momentum()
        address, dtype = gradients.data_ptr(), GRADIENT_DTYPES[gradients.dtype]
        scale = self._loss_scale()
        return BucketSpec(parameters, address, dtype, gradients.numel(), *scale, used, is_shadow)

    def _loss_scale(self) -> tuple[float | None, int | None]:
        """Its value, or else its address on the GPU."""
        scaler = self._scaler
        if scaler is None or not scaler.is_enabled():
            return None, None
        address = self._gpu.scale_address(scaler) if self._gpu else None
        return (None, address) if address else (scaler.get_scale(), None)
