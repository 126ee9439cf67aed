"""Times gradhook and its peers to the loss of the exact mean, on real limited links."""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

from gradhook._quality._methods import Method
from gradhook._quality._optimizers import TITLES
from gradhook._quality._sizes import FROM_SCRATCH

from .. import links
from ..quality import checks
from . import parts, peers
from .candidates import CANDIDATES, LINKS


def parse_arguments() -> argparse.Namespace:
    prog = "python -m benchmarks.time_to_loss"
    parser = argparse.ArgumentParser(prog=prog, description=__doc__)
    add, names = parser.add_argument, list(TITLES)
    add(
        "methods",
        nargs="*",
        metavar="METHOD",
        help="as for benchmarks.quality, or a peer with its options: "
        f"{', '.join(peers.PEERS)}. Each gets a row. By default, each link's candidates compete",
    )
    add("--optimizer", nargs="+", choices=names, default=names)
    add("--links", nargs="+", choices=list(LINKS), default=list(LINKS))
    add("--seeds", type=int, nargs="+", default=[1, 2, 3], help="the seeds to report")
    add("--tuning-seed", type=int, default=0, help="the seed on which settings are chosen")
    add("--steps", type=int, default=400, help="the target is the exact mean's loss after these")
    add("--cap", type=float, default=4, help="give up after so many times --steps")
    add("--size", choices=FROM_SCRATCH, default="small")
    add("--ranks", type=int, default=2)
    add(
        "--parts",
        nargs="*",
        choices=list(parts.PARTS),
        default=list(parts.PARTS),
        help="only losses may share the machine. With none, it reports what --results has",
    )
    add("--each-family", action="store_true", help="also settle the families that can't win")
    add("--verify", action="store_true", help="also train the named methods on each link")
    add("--results", type=Path, help="add each measurement to this file, and skip those it has")
    add("--plot", type=Path, help="draw the times in this .svg or .png file")
    arguments = parser.parse_args()
    if arguments.ranks < 2 or arguments.steps < 2 or arguments.cap < 1:
        parser.error("it takes at least 2 ranks, 2 steps and a cap of 1")
    if arguments.verify and not arguments.methods:
        parser.error("name the methods to --verify, since DDP alone can take an hour on a link")
    for line in arguments.methods or [m for name in arguments.links for m in CANDIDATES[name]]:
        try:
            method = Method.parse(line)
            if method.name in peers.PEERS:
                peers.keywords(method)
        except ValueError as error:
            parser.error(f"in '{line}', {error}")
        if method.name == "torchft" and not importlib.util.find_spec("torchft"):
            parser.error("torchft is not installed; run tests/venv benchmarks")
    checks.files(parser, arguments)
    checks.optimizers(parser, arguments.optimizer)
    return arguments


def main() -> None:
    arguments = {
        name: str(value.resolve()) if isinstance(value, Path) else value
        for name, value in vars(parse_arguments()).items()
    }
    try:
        if not links.in_namespace("time to loss", parts.main, arguments):
            sys.exit(1)
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)


if __name__ == "__main__":
    main()
