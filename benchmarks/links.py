"""Trains on ranks that a real limited link joins, in a network namespace made for that run."""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch.distributed as dist
from gradhook._quality._ranks import Outcome, on_ranks, start_on_loopback
from gradhook._quality._runs import Run

from . import namespaces, sites

PACKET_BYTES = 1500
# What a token bucket has saved up passes at no cost, so a large one would hide small exchanges.
BURST_SECONDS, SMALLEST_BURST_BYTES = 0.0005, PACKET_BYTES + 100
# Long enough to drop nothing, since a step would stall on TCP's timeouts.
QUEUE = "10s"
NO_LIMIT_BITS_PER_SECOND = 2 * 10**9


@dataclass(frozen=True)
class Link:
    bits_per_second: int | None = None
    """For all ranks and both directions together."""
    round_trip: float = 0.0
    """In seconds. With one, half of the ranks are at each of two sites."""

    @staticmethod
    def carrying(rank_bytes: float, ranks: int, seconds: float, round_trip: float = 0.0) -> "Link":
        """The link on which it takes `seconds` for each rank to send so many bytes."""
        senders = 2 if round_trip else ranks
        return Link(round(8 * rank_bytes * senders / seconds), round_trip)

    def __str__(self) -> str:
        rate = f"{self.bits_per_second / 1e6:.3g} Mbit/s" if self.bits_per_second else "no limit"
        return rate + (f", {1e3 * self.round_trip:.0f} ms apart" if self.round_trip else "")


UNLIMITED = Link()
# For ranks that work out a rate themselves. It gives them the small packets of a limited link.
LIMITED_LATER = Link(bits_per_second=1)


class Network:
    """Ranks start without a limit, and get their link when they call `limit`."""

    def __init__(self, link: Link, ranks: int, is_timed: bool) -> None:
        self.link, self.ranks, self.is_timed = link, ranks, is_timed
        self.sites = sites.Sites() if link.round_trip else None
        self.interface = sites.INTERFACE if self.sites else "lo"
        self.barrier = sites.processes.Barrier(ranks)

    def start(self, work: Callable[[int], None], run: Run) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = self.interface
        if self.sites:
            self.sites.run(partial(self.as_rank, work), self.ranks)
        else:
            sites.enter_new_namespace()
            start_on_loopback(partial(self.as_rank, work), run)

    def as_rank(self, work: Callable[[int], None], rank: int) -> None:
        cores = sorted(os.sched_getaffinity(0))
        if self.is_timed and self.ranks <= len(cores):
            os.sched_setaffinity(0, [cores[rank]])
        if self.link.bits_per_second:
            # Before any connection has settled on larger packets.
            subprocess.run(f"ip link set {self.interface} mtu {PACKET_BYTES}".split(), check=True)
        work(rank)

    def address_of(self, rank: int) -> str:
        return sites.ADDRESSES[rank >= self.ranks // 2] if self.sites else "127.0.0.1"

    def limit(self, link: Link | None = None) -> None:
        """All ranks call it, and go on together. By default the link is that of the run."""
        link, firsts = link or self.link, [0, self.ranks // 2] if self.sites else [0]
        self.barrier.wait()
        if link.bits_per_second and dist.get_rank() in firsts:
            rate = link.bits_per_second // len(firsts)
            burst = max(SMALLEST_BURST_BYTES, round(BURST_SECONDS * rate / 8))
            namespaces.limit(self.interface, f"{rate}bit", f"{burst}b", QUEUE)
        if self.sites:
            self.sites.set_round_trip(link.round_trip)
        self.barrier.wait()

    def lift(self) -> None:
        self.limit(Link(NO_LIMIT_BITS_PER_SECOND))

    def sent_bytes(self) -> float:
        """For each rank, or each site if there are two. Headers and acknowledgements count."""
        return namespaces.sent_bytes() / (1 if self.sites else self.ranks)


def on_link(
    work: Callable[[Network, Run], Outcome], run: Run, link: Link, is_timed: bool = True
) -> Outcome:
    """The first rank's outcome. The caller must have come through `in_namespace`."""
    network = Network(link, run.ranks, is_timed)
    return on_ranks(partial(work, network), run, network.start)


def in_namespace(section: str, function: Callable[..., None], *arguments: object) -> bool:
    probe = "ip tuntap add mode tun && tc qdisc add dev lo root tbf rate 1mbit burst 2kb limit 2kb"
    needs = "`unshare`, `ip`, `tc` and /dev/net/tun"
    return namespaces.run(section, needs, probe, function, *arguments)
