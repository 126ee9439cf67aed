"""Keeps the links' sockets out of child processes, such as a data loader's workers.

Peers learn that a rank has failed when its sockets close, and a copy in a child keeps them open.
"""

import contextlib
import os
from collections.abc import Iterator

# Descriptors, and what /proc calls each one's socket, since a number is used again once it is closed.
_private: dict[int, str] = {}


@contextlib.contextmanager
def private_sockets() -> Iterator[None]:
    """Covers the sockets that are opened meanwhile. Gloo doesn't say which are its own."""
    before = set(_sockets().values())
    yield
    for descriptor, name in _sockets().items():
        if name not in before:
            _private[descriptor] = name
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, False)


def _sockets() -> dict[int, str]:
    try:
        names = {int(entry): _name(int(entry)) for entry in os.listdir("/proc/self/fd")}
    except OSError:
        return {}
    return {descriptor: name for descriptor, name in names.items() if name.startswith("socket:")}


def _name(descriptor: int) -> str:
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    except OSError:
        return ""


def _let_go() -> None:
    # The numbers stay taken, since the child's copy of Gloo may still close them.
    if inherited := [
        descriptor for descriptor, name in _private.items() if _name(descriptor) == name
    ]:
        nothing = os.open(os.devnull, os.O_RDWR)
        for descriptor in inherited:
            os.dup2(nothing, descriptor, inheritable=False)
        os.close(nothing)
    _private.clear()


os.register_at_fork(after_in_child=_let_go)
