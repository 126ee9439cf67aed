"""Replicas under the real torchft, as processes that a test starts, freezes and kills.

torchft's servers listen on all interfaces, so each test has a network namespace with only loopback.
"""

import contextlib
import ctypes
import fcntl
import functools
import gc
import importlib
import inspect
import json
import multiprocessing
import os
import signal
import socket
import struct
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ranks import processes, start

LIGHTHOUSE = "127.0.0.1:29510"
# A replica that freezes inside a quorum is missed only when a collective times out.
HEARTBEAT_MS, COLLECTIVE_TIMEOUT = 400, timedelta(seconds=1)
PATIENCE_SECONDS, DEADLINE_SECONDS = 60, 900
NEW_UTS, NEW_USER, NEW_NET = 0x04000000, 0x10000000, 0x40000000
SET_INTERFACE_FLAGS, UP = 0x8914, 1

# Not the server of `ranks`, whose children would be outside the namespace.
forks = multiprocessing.get_context("fork")


def with_a_lighthouse(body):
    """Runs a test's body in the namespace. It gets a `Job` before its other arguments."""

    def test(**arguments):
        receiver, sender = processes.Pipe(duplex=False)
        call = body.__module__, body.__name__, arguments
        controller = start(_control, sender, call)
        sender.close()
        has_ended = receiver.poll(DEADLINE_SECONDS)
        outcome, text = receiver.recv() if has_ended else ("failed", "it hung")
        os.killpg(controller.pid, signal.SIGKILL)
        if outcome == "skipped":
            pytest.skip(text)
        assert outcome == "passed", text

    signature = inspect.signature(body)
    test.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
    test.body = body
    return test


def _control(sender, call):
    module, name, arguments = call
    os.setsid()
    try:
        isolate()
    except OSError as error:
        sender.send(("skipped", f"it needs a network namespace: {error}"))
        return signal.pause()
    with tempfile.TemporaryDirectory() as folder:
        job = Job(Path(folder))
        try:
            getattr(importlib.import_module(module), name).body(job, **arguments)
            outcome = "passed", ""
        except BaseException:
            outcome = "failed", traceback.format_exc() + job.last_output()
        for replica in job.replicas:
            replica.kill()
    sender.send(outcome)
    signal.pause()


def isolate():
    flags = NEW_NET | NEW_UTS | (NEW_USER if os.geteuid() else 0)
    if ctypes.CDLL(None, use_errno=True).unshare(flags):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # torchft tells its peers the host's name.
    socket.sethostname("localhost")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def wait_until(holds, what, seconds=PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not (found := holds()):
        assert time.monotonic() < deadline, f"waited in vain until {what}"
        time.sleep(0.01)
    return found


def threads_and_descriptors():
    return [len(os.listdir(f"/proc/self/{kind}")) for kind in ["task", "fd"]]


@contextlib.contextmanager
def _last_step(folder, lock):
    """The file is empty until the job is to end."""
    with (folder / "last step").open("r+") as file:
        fcntl.flock(file, lock)
        yield file


class Job:
    def __init__(self, folder):
        # So that no replica pays for it.
        importlib.import_module("gradhook.torchft")
        importlib.import_module("torchft")
        gc.freeze()
        self.folder, self.replicas = folder, []
        (folder / "last step").touch()
        forks.Process(target=self._serve_lighthouse).start()
        wait_until((folder / "lighthouse").exists, "the lighthouse listens")

    def _serve_lighthouse(self):
        from torchft.coordination import LighthouseServer

        _log_to(self.folder / "lighthouse.log")
        # It waits for every replica that has a heartbeat.
        server = LighthouseServer(LIGHTHOUSE, 1, 60_000, 20, HEARTBEAT_MS)
        (self.folder / "lighthouse").write_text(server.address())
        signal.pause()

    def start(self, work, *arguments, ranks=1, **keywords):
        """Calls `work(Member, ...)` on each rank of a new replica."""
        work = functools.partial(_call, work, arguments, keywords)
        self.replicas.append(Replica(self.folder, len(self.replicas), ranks, work))
        return self.replicas[-1]

    def finish(self, replicas, more_steps=12):
        """Has them end at one step. Returns the last note of each of their ranks."""
        # They wait meanwhile, or one might pass that step before it is written.
        with _last_step(self.folder, fcntl.LOCK_EX) as file:
            file.write(str(max(replica.latest("steps") for replica in replicas) + more_steps))
        return [replica.join() for replica in replicas]

    def last_output(self):
        logs = sorted(self.folder.glob("*.out"), key=lambda path: path.stat().st_mtime)
        lines = {path.name: path.read_text().splitlines() for path in logs[-6:]}
        tails = {
            name: [line[:200] for line in all_lines if "[INFO]" not in line][-25:]
            for name, all_lines in lines.items()
        }
        return "".join(f"\n{name}:\n" + "\n".join(tail) for name, tail in tails.items())


def _call(work, arguments, keywords, member):
    work(member, *arguments, **keywords)


def _log_to(path):
    file = os.open(path, os.O_WRONLY | os.O_CREAT)
    os.dup2(file, 1)
    os.dup2(file, 2)


class Replica:
    def __init__(self, folder, number, ranks, work):
        members = [Member(folder, number, rank, ranks) for rank in range(ranks)]
        for member in members:
            member.path.touch()
        self._files = [member.path.open() for member in members]
        self._notes, self._partial_lines = [[] for _ in members], ["" for _ in members]
        self.processes = [forks.Process(target=each.run, args=(work,)) for each in members]
        for process in self.processes:
            process.start()

    def notes(self, rank=0):
        text = self._partial_lines[rank] + self._files[rank].read()
        *lines, self._partial_lines[rank] = text.split("\n")
        self._notes[rank] += map(json.loads, lines)
        return self._notes[rank]

    def latest(self, key, default=0):
        return next((note[key] for note in reversed(self.notes()) if key in note), default)

    def is_alive(self):
        return all(process.is_alive() for process in self.processes)

    def goes_on(self, members, steps=1):
        """Waits until it has taken so many steps among that many members."""
        start = len(self.notes())

        def has():
            assert self.is_alive(), self.latest("error", "a replica has ended")
            among = [note for note in self.notes()[start:] if note.get("members") == members]
            return among and among[-1]["steps"] - among[0]["steps"] >= steps

        wait_until(has, f"{members} members train")

    def signal(self, number):
        for process in self.processes:
            if process.is_alive():
                os.kill(process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        for process in self.processes:
            process.join()

    def join(self):
        wait_until(lambda: not any(each.is_alive() for each in self.processes), "a replica ends")
        return [self.notes(rank)[-1] for rank in range(len(self.processes))]


class Member:
    """One rank of a replica."""

    def __init__(self, folder, number, rank, ranks):
        self.folder, self.number, self.rank, self.ranks = folder, number, rank, ranks
        self.path = folder / f"{number}.{rank}"

    def note(self, **facts):
        with self.path.open("a") as file:
            file.write(json.dumps(facts) + "\n")

    def goes_on(self, steps):
        with _last_step(self.folder, fcntl.LOCK_SH) as file:
            return not (last := file.read()) or steps < int(last)

    def manager(self, **keywords):
        import torchft

        port = 20000 + self.number
        store = dist.TCPStore("127.0.0.1", port, is_master=self.rank == 0, wait_for_workers=False)
        dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.ranks)
        settings = {
            "load_state_dict": None,
            "state_dict": None,
            "min_replica_size": 1,
            "timeout": timedelta(seconds=5),
            "rank": self.rank,
            "world_size": self.ranks,
            "store_addr": "127.0.0.1",
            "store_port": port,
            "lighthouse_addr": f"http://{LIGHTHOUSE}",
            "hostname": "127.0.0.1",
            "heartbeat_interval": timedelta(milliseconds=50),
            # The lighthouse ranks replicas by this, and any may come first.
            "replica_id": f"{self.number * 37 % 101:03}",
        }
        return torchft.Manager(torchft.ProcessGroupGloo(COLLECTIVE_TIMEOUT), **settings | keywords)

    def run(self, work):
        _log_to(f"{self.path}.out")
        torch.set_num_threads(1)
        try:
            work(self)
        except BaseException as error:
            traceback.print_exc()
            self.note(error=f"{type(error).__name__}: {error}")
        os._exit(0)
