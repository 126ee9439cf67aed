"""Keeps DDP from averaging a `LocalSGD` model at every step: stops a framework's, and refuses others."""

import contextlib
import functools
import gc
import weakref
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from gradhook._errors import UsageError
from gradhook._torch_compat import (
    bypass_ddp,
    comm_hook_name,
    ddp_parameters,
    global_ranks,
    will_replicate_on_all_ranks,
)

_REFUSAL = (
    "DistributedDataParallel, or replicate(), averages at every step, which LocalSGD is there to "
    "avoid; train the bare model, shard it with fully_shard, or give DDP a group of one site's ranks"
)

_made_later: list[weakref.ref[DistributedDataParallel]] = []
"""Every wrapper since the first `DDPGuard`. A module has no link to the one that is around it."""
_stopped: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()


@contextlib.contextmanager
def stopping(model: torch.nn.Module) -> Iterator[None]:
    """If it is DDP, it stops averaging for good, unless the block, which makes a `LocalSGD`, fails."""
    wrappers = []
    if isinstance(model, DistributedDataParallel) and not is_stopped(model):
        if name := comm_hook_name(model):
            raise UsageError(
                f"DDP has the communication hook {name}, which local steps would never call; "
                "leave out that hook, or every="
            )
        # Accelerate's regional compilation makes a shallow copy.
        copies = {each for each in _all_wrappers() if vars(each).get("reducer") is model.reducer}
        # The collector doesn't show what `gc.freeze` has frozen.
        wrappers = [*copies | {model}]
    _stopped.update(wrappers)
    try:
        yield
    except BaseException:
        _stopped.difference_update(wrappers)
        raise
    for wrapper in wrappers:
        bypass_ddp(wrapper)


def is_stopped(model: object) -> bool:
    return model in _stopped


class DDPGuard:
    def __init__(
        self, model: torch.nn.Module, replicas: dist.ProcessGroup | None, must_know_all: bool
    ) -> None:
        """If it `must_know_all` the groups that average the model, no wrapper may come later."""
        self._must_know_all = must_know_all
        self._model, self._ranks = model, set(global_ranks().get(replicas, ()))
        self._has_peers = replicas is not None and replicas.size() > 1
        _register_hook()
        self._checked = len(_made_later)
        if self._has_peers and any(map(will_replicate_on_all_ranks, model.modules())):
            raise UsageError(_REFUSAL)
        self._refuse([weakref.ref(each) for each in _all_wrappers()])

    def check(self) -> None:
        """All ranks make a wrapper together, so all raise."""
        if len(_made_later) > self._checked:
            wrappers = _made_later[self._checked :]
            self._refuse(wrappers)
            if self._must_know_all and any(self._wraps_model(each()) for each in wrappers):
                raise UsageError(
                    'with every="auto", uneven or elastic, a site\'s ranks must choose their rounds '
                    "together; wrap the model in DistributedDataParallel before you make LocalSGD"
                )
            self._checked += len(wrappers)

    def site_groups(self) -> list[dist.ProcessGroup]:
        """Those over which DDP averages the model."""
        groups = {each.process_group for each in _all_wrappers() if self._wraps_model(each)}
        return sorted(groups, key=lambda group: sorted(global_ranks().get(group, ())))

    def _refuse(self, wrappers: list[weakref.ref[DistributedDataParallel]]) -> None:
        if any(self._is_averaged_by(each()) for each in wrappers):
            # One that has been dropped does no harm.
            gc.collect()
            if any(self._is_averaged_by(each()) for each in wrappers):
                raise UsageError(_REFUSAL)

    def _is_averaged_by(self, wrapper: DistributedDataParallel | None) -> bool:
        if wrapper is None or not self._wraps_model(wrapper):
            return False
        averaged = global_ranks().get(wrapper.process_group, ())
        return self._has_peers and self._ranks.issubset(averaged)

    def _wraps_model(self, wrapper: DistributedDataParallel | None) -> bool:
        if wrapper is None or not hasattr(wrapper, "reducer") or is_stopped(wrapper):
            return False
        own = {id(each) for each in self._model.parameters() if each.requires_grad}
        return not own.isdisjoint(map(id, ddp_parameters(wrapper)))


def _all_wrappers() -> Iterable[DistributedDataParallel]:
    # `isinstance` would call into proxies and lazy modules.
    kinds = _subclasses(DistributedDataParallel)
    return (each for each in gc.get_referrers(*kinds) if type(each) in kinds)


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))


@functools.cache
def _register_hook() -> None:
    def note(parent: torch.nn.Module, name: str, child: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            _made_later.append(weakref.ref(parent))

    register_module_module_registration_hook(note)
