"""Trains a transformer through each hook, and gives its loss beside the bytes saved."""

import argparse
import sys
from pathlib import Path

import gradhook
import torch
from gradhook._quality._methods import Method
from gradhook._quality._optimizers import TITLES
from gradhook._quality._ranks import on_ranks
from gradhook._quality._runs import BASELINE, Result, Run, Summary
from gradhook._quality._sizes import SIZES
from gradhook._quality._training import train

from .. import report
from . import checks, runs, summary

USUAL_METHODS = [
    "quantize",
    "powersgd-quantized matrix_approximation_rank=32",
    "powersgd matrix_approximation_rank=4 start_powerSGD_iter=0",
    "topk",
    "quantize every=20",
]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quality", description=__doc__)
    add = parser.add_argument
    add(
        "methods",
        nargs="*",
        metavar="METHOD",
        help="a hook's name or file, and its options, such as 'quantize format=int3'. "
        "'default' names no hook. every=STEPS or every=auto takes local steps, and goes with "
        "LocalSGD's stream, overlap, lr and momentum. rate=RATE sets the optimizer's learning rate. "
        f"{BASELINE} always runs. By default: {'; '.join(USUAL_METHODS)}",
    )
    add("--size", choices=list(SIZES), default="small")
    add(
        "--optimizer",
        choices=list(TITLES),
        default="adamw",
        help="a hook that applies momentum gets SGD instead",
    )
    add("--device", choices=["cpu", "cuda"], default="cpu", help="ranks may share a GPU")
    add("--seeds", type=int, nargs="+", default=[0, 1, 2], help="each sets weights and batches")
    add("--steps", type=int, help="1,000 by default, and 60 for distilgpt2")
    add("--ranks", type=int, default=4)
    add("--results", type=Path, help="add each run to this file, and skip those that it has")
    add("--plot", type=Path, help="draw loss against bytes in this .svg or .png file")
    arguments = parser.parse_args()
    if arguments.steps is None:
        arguments.steps = SIZES[arguments.size].steps
    if arguments.ranks < 2 or arguments.steps < 1:
        parser.error("it takes at least 2 ranks and 1 step")
    for method in arguments.methods:
        try:
            Method.parse(method)
        except ValueError as error:
            parser.error(f"in '{method}', {error}")
    checks.files(parser, arguments)
    checks.optimizers(parser, [arguments.optimizer])
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU; use --device cpu")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    known = runs.load(arguments.results)
    setting = arguments.size, arguments.device, arguments.steps, arguments.ranks

    def result_of(method: str, seed: int) -> Result:
        run = Run(method, seed, *setting, arguments.optimizer)
        if run not in known:
            known[run] = on_ranks(train, run)
            if arguments.results:
                runs.append(arguments.results, run, known[run])
        return known[run]

    title = "The {} model on {}: {:,} steps on {} ranks".format(*setting)
    title += f", under {TITLES[arguments.optimizer]}"
    report.table(f"{title}, seeds {', '.join(map(str, arguments.seeds))}", *summary.COLUMNS)
    summaries = []
    for method in dict.fromkeys([BASELINE, *(arguments.methods or USUAL_METHODS)]):
        results, baselines = (
            [result_of(each, seed) for seed in arguments.seeds] for each in (method, BASELINE)
        )
        summaries.append(Summary(method, results, baselines))
        summary.print_row(summaries[-1])
    if arguments.plot:
        summary.plot(summaries, title, arguments.plot)


if __name__ == "__main__":
    try:
        main()
    except gradhook.Error as error:
        sys.exit(f"error: {error}")
