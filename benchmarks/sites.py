"""Two sites that are far apart: private network namespaces, and a relay that delays packets.

The relay does the work of `tc netem`, which many kernels lack.
"""

import ctypes
import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

INTERFACE = "far0"
ADDRESSES = ["10.77.0.1", "10.77.0.2"]
# With packets this large, neither the relay's speed nor TCP's slow start limits a small message.
MTU = 65_000
# Each namespace has its own. Otherwise TCP adds waits that depend on the machine's defaults and
# on the last step's delay: it paces packets, waits for its window, and resends what is only late.
TCP_SETTINGS = {
    "tcp_congestion_control": "reno",
    "tcp_slow_start_after_idle": "0",
    "tcp_early_retrans": "0",
    "tcp_rmem": "4096 4194304 4194304",
    "tcp_wmem": "4096 4194304 4194304",
}

# From Linux's headers.
CLONE_NEWNET = 0x40000000
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x0001, 0x1000

# Ranks inherit the namespace that their parent is in, and need not import PyTorch again.
processes = multiprocessing.get_context("fork")


class Sites:
    """Leaves this process in a new network namespace, so it needs the right to make one."""

    def __init__(self) -> None:
        self._round_trip = processes.RawValue("d", 0.0)

    def set_round_trip(self, seconds: float) -> None:
        """Any rank may call it. It is 0 at first, and also holds for packets under way."""
        self._round_trip.value = seconds

    def run(self, work: Callable[[int], object], ranks: int) -> None:
        """Calls `work(rank)` in a process for each rank. The first half are at one site."""
        tunnels, workers = [], []
        try:
            for site, members in enumerate([range(ranks // 2), range(ranks // 2, ranks)]):
                tunnels.append(enter_new_site(site))
                for rank in members:
                    workers.append(processes.Process(target=work, args=(rank,)))
                    workers[-1].start()
            self._relay(tunnels, workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.join()
            for tunnel in tunnels:
                os.close(tunnel)

    def _relay(self, tunnels: list[int], workers: list[multiprocessing.Process]) -> None:
        other_end = dict(zip(tunnels, reversed(tunnels), strict=True))
        running = {worker.sentinel: worker for worker in workers}
        under_way: deque[tuple[float, int, bytes]] = deque()
        while running:
            patience = self._time_left(under_way[0][0]) if under_way else None
            for ready in select.select([*tunnels, *running], [], [], patience)[0]:
                if ready in other_end:
                    under_way.append((time.monotonic(), other_end[ready], os.read(ready, MTU)))
                else:
                    ended = running.pop(ready)
                    ended.join()
                    if ended.exitcode != 0:
                        raise RuntimeError(f"rank {workers.index(ended)} failed; see its output")
            while under_way and self._time_left(under_way[0][0]) == 0:
                os.write(*under_way.popleft()[1:])

    def _time_left(self, sent: float) -> float:
        return max(0.0, sent + self._round_trip.value / 2 - time.monotonic())


def enter_new_namespace() -> None:
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), "could not make a network namespace")
    for name, value in TCP_SETTINGS.items():
        Path("/proc/sys/net/ipv4", name).write_text(value)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def enter_new_site(site: int) -> int:
    """Returns the descriptor that carries the site's packets to and from the other one."""
    enter_new_namespace()
    tunnel = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tunnel, TUNSETIFF, struct.pack("16sH22x", INTERFACE.encode(), IFF_TUN | IFF_NO_PI))
    for command in [
        f"ip address add {ADDRESSES[site]} peer {ADDRESSES[1 - site]} dev {INTERFACE}",
        f"ip link set {INTERFACE} mtu {MTU} txqueuelen 10000 up",
    ]:
        subprocess.run(command.split(), check=True)
    return tunnel
