"""Compiles generated kernels for sm_90, and prints the table in kernel-costs.md.

kernels.rs runs this on a folder with a folder of sources for each hook. It fails if an aligned
operand lacks 16-byte loads or stores, or a kernel is much longer than its prototype for no known
reason. A kernel for tensor cores must use them on sm_80 and sm_90, and spill nothing there.
"""

import re
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from nvrtc import Compiled, Cost, compile_for

MOST_INSTRUCTIONS = 1.3
MMA = b"mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
# By hook, the skeletons that it has on tensor cores. No other kernel may use them.
ON_TENSOR_CORES = {
    "powersgd-rank-64": {"tiled_rows", "tiled_columns"},
    "powersgd-rank-128": {"tiled_rows", "tiled_columns"},
    "powersgd-quantized-rank-64": {"tiled_rows", "tiled_columns", "tiled_outer"},
    "powersgd-quantized-rank-256": {"tiled_rows", "tiled_columns", "tiled_outer"},
}

# By skeleton and hook. Those that a hook has several of also have a piece of their source.
PROTOTYPES = {
    ("thin_rows", "powersgd-rank-4", ""): Cost(114, 0, 672),
    ("thin_columns", "powersgd-rank-4", ""): Cost(104, 0, 432),
    ("thin_outer", "powersgd-rank-4", ""): Cost(78, 0, 312),
    ("tiled_rows", "powersgd-rank-32", ""): Cost(128, 0, 1240),
    ("tiled_columns", "powersgd-rank-32", ""): Cost(95, 0, 968),
    ("tiled_outer", "powersgd-rank-32", ""): Cost(128, 96, 1272),
    ("map", "powersgd-rank-32", "turn++"): Cost(22, 0, 120),
    ("first_digits", "topk", ""): Cost(56, 0, 456),
    ("map", "topk", "Fetched { }"): Cost(26, 0, 64),
    ("lines", "int8", ".clean("): Cost(62, 0, 680),
    ("map", "int8", "decode(I8"): Cost(32, 0, 152),
}
# The notes under the table.
REASONS = {
    ("map", "powersgd-rank-32", "turn++"): "a",
    ("map", "topk", "Fetched { }"): "b",
    ("lines", "int8", ".clean("): "c",
    ("map", "int8", "decode(I8"): "d",
}


def timed(source: str) -> tuple[Compiled, float]:
    started = time.thread_time()
    return compile_for("sm_90", source.encode()), time.thread_time() - started


def vectors(source: str, method: str) -> int:
    """How many operands the body loads, or stores, as aligned quads of 32 bits."""
    aligned = re.findall(r"Matrix<u32, (?:VECTORS|STREAMED)> Operand(\d+)", source)
    uses = rf"operand({'|'.join(aligned)})\.(after\(turn\)\.)?{method}\("
    return len(re.findall(uses, source)) if aligned else 0


def skeleton_of(compiled: Compiled) -> str:
    (name,) = compiled.costs()
    return name.rpartition("_")[0]


def check_tensor_cores(kernels: dict[str, Compiled], hooks_of: dict[str, list[str]]) -> None:
    sources = [source for source, compiled in kernels.items() if MMA in compiled.ptx]
    found = defaultdict(set)
    for source in sources:
        for hook in hooks_of[source]:
            found[hook].add(skeleton_of(kernels[source]))
        for target, compiled in [
            ("sm_80", compile_for("sm_80", source.encode())),
            ("sm_90", kernels[source]),
        ]:
            if MMA not in compiled.ptx or any(c.spilled_bytes for c in compiled.costs().values()):
                sys.exit(f"{compiled.log}\n{hooks_of[source]} spills or lacks `mma` on {target}")
    if found != ON_TENSOR_CORES:
        sys.exit(f"these use tensor cores: {dict(found)}")
    for target in ["sm_75", "sm_89"]:
        if b"mma." in compile_for(target, sources[0].encode()).ptx:
            sys.exit(f"{target} must get plain multiply-adds")


def row(source: str, compiled: Compiled, hooks: list[str]) -> str:
    loads, stores = vectors(source, "load"), vectors(source, "store")
    unaligned = len(re.findall(r"Matrix<u32, (?:STRIDED|IRREGULAR)> Operand", source))
    ((name, cost),) = compiled.costs().items()
    skeleton, quads = skeleton_of(compiled), int(re.findall(r"QUADS = (\d+)u", source)[0])
    for instruction, operands in [("ld", loads), ("st", stores)]:
        pattern = rf"\b{instruction}(?:\.global)?(?:\.cs|\.nc)?\.v4\.[ufb]32"
        if len(re.findall(pattern, compiled.ptx.decode())) < operands * quads:
            sys.exit(f"{name} of {hooks} lacks 16-byte `{instruction}` instructions")

    beside = "| |"
    # A prototype's cost is for aligned rows alone.
    is_comparable = loads + stores > 0 and unaligned == 0
    for key, prototype in PROTOTYPES.items():
        if is_comparable and key[0] == skeleton and key[1] in hooks and key[2] in source:
            ratio = cost.instructions / prototype.instructions
            if ratio > MOST_INSTRUCTIONS and key not in REASONS:
                sys.exit(f"{name} of {hooks} has {ratio:.2f} times its prototype's instructions")
            note = f" ({REASONS[key]})" if ratio > MOST_INSTRUCTIONS else ""
            beside = f"{figures(prototype)} | {ratio:.2f}{note} |"
    names = ", ".join(hooks).replace("powersgd-rank-", "rank ").replace("powersgd-", "")
    names = names.replace("-rank-", " ")
    kernel = f"`{skeleton}`" + (", tensor cores" if MMA in compiled.ptx else "")
    return f"| {kernel} | {names} | {loads}, {stores} | {unaligned} | {figures(cost)} | {beside}"


def figures(cost: Cost) -> str:
    return f"{cost.registers}, {cost.spilled_bytes}, {cost.instructions}"


def main() -> None:
    hooks_of = defaultdict(list)
    for path in sorted(Path(sys.argv[1]).glob("*/*.cu")):
        hooks_of[path.read_text()].append(path.parent.name)
    with ThreadPoolExecutor(2) as pool:
        results = dict(zip(hooks_of, pool.map(timed, hooks_of), strict=True))

    rows = [row(source, results[source][0], hooks) for source, hooks in hooks_of.items()]
    print("\n".join(sorted(rows)))
    check_tensor_cores({source: result[0] for source, result in results.items()}, hooks_of)
    for hook in sorted({hook for hooks in hooks_of.values() for hook in hooks}):
        own = [results[source][1] for source, hooks in hooks_of.items() if hook in hooks]
        print(f"{hook}: {len(own)} kernels in {sum(own):.1f} s of one core", file=sys.stderr)


if __name__ == "__main__":
    main()
