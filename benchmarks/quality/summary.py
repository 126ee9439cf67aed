"""Each method beside `dense` on the same seeds, as a table and as a plot."""

import itertools
from pathlib import Path

from gradhook._quality._runs import Summary

from .. import report

COLUMNS = ["method", "times fewer bytes", "loss", "over `dense`", "loss by seed"]
SHORT_NAMES = {"matrix_approximation_rank=": "rank ", " start_powerSGD_iter=0": ""}


def short_title(method: str) -> str:
    hook, *options = method.split()
    text = " ".join([Path(hook).stem, *options])
    for long, short in SHORT_NAMES.items():
        text = text.replace(long, short)
    return text


def print_row(summary: Summary) -> None:
    by_seed = ", ".join(f"{result.loss:.3f}" for result in summary.results)
    figures = f"{summary.saving:.1f}", f"{summary.loss:.3f}", f"{summary.excess:+.1%}"
    report.row(short_title(summary.method), *figures, by_seed)


def plot(summaries: list[Summary], title: str, path: Path) -> None:
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8.5, 4), layout="constrained")
    axes = figure.subplots()
    # Loss is on a linear scale near that of `dense`, and on a logarithmic one further out.
    axes.set_xscale("log")
    axes.set_yscale("symlog", linthresh=0.02)
    style = {"markersize": 8, "markeredgewidth": 1.8, "fillstyle": "none"}
    for summary, marker in zip(summaries, itertools.cycle("osD^v+xp<>*")):
        axes.plot(
            summary.link_bytes, summary.excess, marker, label=short_title(summary.method), **style
        )
    axes.margins(0.08)
    axes.set(title=title, xlabel="bytes on each rank's links in a step")
    axes.set_ylabel("held-out loss over dense")
    axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(ticker.EngFormatter("B"))
    shares = [-0.02, -0.01, 0, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5]
    axes.yaxis.set_major_locator(ticker.FixedLocator(shares))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False, fontsize="small")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
