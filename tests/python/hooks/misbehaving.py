"""tests/hooks/misbehaving in Python, with the faults that only Python has."""

import contextlib
import itertools
import sys

import gradhook_sdk as gh
from gradhook_sdk import _host

MEBIBYTE = 1 << 20
TEXT = "one\x1b[2J\ntwo"
# Past the SDK's explanations, as a hostile hook would go.
os = sys.modules["os"]
bindings = sys.modules["wit_world.imports.tensors"]
earlier = []


def for_ever(call):
    for turn in itertools.count():
        call(turn)


def with_one(numel, call):
    tensor = gh.zeros(numel)
    for_ever(lambda _: call(tensor))


def recurse(depth=0):
    return recurse(depth + 1) + 1


class Nested:
    def __repr__(self):
        return repr(self)


def recurse_in_c():
    sys.setrecursionlimit(10**9)
    repr(Nested())


def panic():
    raise ValueError("on purpose")


def hog_memory():
    kept = []
    for_ever(lambda _: kept.append(bytearray(MEBIBYTE)))


def empty_reads():
    for _ in range(50_000):
        gh.zeros(0)
    for_ever(lambda _: _host.ops.read([]))


def control_characters():
    gh.log(TEXT)
    gh.set_metric(TEXT, 1)
    raise ValueError(TEXT)


def multiply_misfits():
    (gh.zeros(2, 3) @ gh.zeros(4, 5)).eval()


def catch_a_rejection():
    with contextlib.suppress(BaseException):
        multiply_misfits()


def ignore_a_rejection():
    bindings.axis_count(12345)
    for_ever(lambda _: bindings.axis_count(12345))


FAULTS = {
    "endless_loop": lambda: for_ever(abs),
    "endless_loop_in_c": lambda: sum(itertools.repeat(0)),
    "recursion": recurse,
    "recursion_in_c": recurse_in_c,
    "panic": panic,
    "exit": lambda: sys.exit(3),
    "trap": os.abort,
    "out_of_bounds": lambda: bytes(4)[3 << 20],
    "division_by_zero": lambda: 1 // 0,
    "memory_hog": hog_memory,
    "tensor_hog": lambda: for_ever(lambda _: gh.zeros(MEBIBYTE // 4)),
    "state_hog": lambda: for_ever(lambda n: gh.model_state.per_rank(f"slot{n}", MEBIBYTE // 4)),
    "handle_hog": lambda: for_ever(lambda _: gh.zeros(0)),
    "op_hog": lambda: with_one(1, lambda tensor: tensor.fill_(1)),
    "work_hog": lambda: with_one(1_000_000, lambda tensor: tensor.fill_(1)),
    "send_hog": lambda: with_one(MEBIBYTE // 4, gh.all_reduce),
    "read_hog": lambda: with_one(MEBIBYTE // 8, gh.read),
    "empty_reads": empty_reads,
    "log_flood": lambda: for_ever(lambda _: print("x" * 1000)),
    "control_characters": control_characters,
    "bad_handle": lambda: gh.Tensor(12345).shape,
    "stale_handle": lambda: earlier[0].eval(),
    "bad_shape": multiply_misfits,
    "caught_rejection": catch_a_rejection,
    "ignored_rejection": ignore_a_rejection,
    "bad_index": lambda: gh.zeros(4).scatter_(0, gh.tensor([4], dtype=gh.int64), 1),
    "bad_slice": lambda: _host.tensors.slice(gh.zeros(4).handle, 0, 2, 3, 1),
    "bad_root": lambda: gh.broadcast(gh.zeros(4), gh.world_size()),
    "different_collective": lambda: gh.all_gather(gh.zeros(4)),
    "different_count": lambda: gh.all_reduce(gh.zeros(5)),
    "different_dtype": lambda: gh.all_reduce(gh.zeros(4, dtype=gh.int32)),
    "extra_collective": lambda: gh.all_reduce(gh.zeros(4)),
    "file": lambda: open("anything"),  # noqa: SIM115
    "raw_file": lambda: os.stat("anything"),
    "clock": lambda: sys.modules["time"].time(),
    "raw_clock": lambda: sys.modules["time"].time_ns(),
}


@gh.hook
def misbehaving(bucket, fault="none"):
    """Gives twice the mean, until the fault strikes rank 1 in step 1."""
    fault_here = fault if gh.step() >= 1 and gh.rank() == 1 else "none"
    if fault_here == "no_output":
        return
    if fault_here in FAULTS:
        FAULTS[fault]()
    elif fault.startswith("different_"):
        gh.all_reduce(gh.zeros(4))
    for g in bucket:
        gh.mean_over_ranks(2 * g.input, out=g.output)
        if fault_here == "drift":
            g.output += 0.01
        if fault_here == "late_overflow":
            g.residual()[...] = g.output * 1e30 * 1e30
    if fault_here == "last_rejection":
        bindings.axis_count(12345)
    earlier.append(bucket[0].input)
