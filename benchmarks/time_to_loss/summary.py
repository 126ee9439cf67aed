"""What the measurements so far say, as tables and as a plot."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from gradhook._quality._optimizers import TITLES

from .. import report
from ..links import Link
from ..quality.summary import short_title
from .candidates import CANDIDATES, PEER, family_of, side_of
from .measuring import LIVE, Measurement
from .results import Missing
from .study import Study

COLUMNS = [
    "method",
    "time over DDP with no limit",
    "over the best peer",
    "steps",
    "ms a step",
    "kB a step",
    "by seed",
]


@dataclass(frozen=True)
class Row:
    method: str
    times: dict[int, float]
    """By seed, as ratios to DDP without a limit."""
    steps: float
    paces: list[Measurement]
    is_bound: bool
    """It would need more steps and time than these."""
    is_pruned: bool
    """It was left unsettled, since another method was faster."""

    @property
    def time(self) -> float:
        return fmean(self.times.values())


def row_of(study: Study, method: str, link: Link) -> Row:
    """On the seeds to report whose search has ended, or else on its first seed."""
    steps = {seed: study.steps(method, link, seed) for seed in study.seeds}
    steps = {seed: each for seed, each in steps.items() if not each.next_run}
    if not steps:
        seed = study.first_seed(method)
        steps = {seed: study.steps(method, link, seed)}
    counts = {
        seed: each.count if each.is_settled else each.too_few or min(each.count, study.exact.steps)
        for seed, each in steps.items()
    }
    paces = {seed: study.pace(method, link, seed, count) for seed, count in counts.items()}
    return Row(
        method,
        times={seed: seconds / study.unit_seconds() for seed, (seconds, _) in paces.items()},
        steps=fmean(counts.values()),
        paces=[pace for _, pace in paces.values()],
        is_bound=not all(each.is_settled for each in steps.values()),
        is_pruned=any(each.next_run for each in steps.values()),
    )


def is_measured(study: Study, method: str, link: Link) -> bool:
    try:
        return study.promise(method, link) > 0
    except Missing:
        return False


def rows_of(study: Study, link_name: str, named: list[str]) -> list[Row]:
    """Each family's most promising setting, and the methods that were named."""
    link, families = study.link(link_name), {}
    for method in CANDIDATES[link_name]:
        if is_measured(study, method, link):
            families.setdefault(family_of(method), []).append(method)
    best = [study.most_promising(family, link) for family in families.values()]
    methods = dict.fromkeys(best + [each for each in named if is_measured(study, each, link)])
    return [row_of(study, method, link) for method in methods]


def title_of(study: Study, link_name: str) -> str:
    return f"{TITLES[study.exact.optimizer]} on link {link_name} ({study.link(link_name)})"


def print_table(study: Study, link_name: str, rows: list[Row]) -> None:
    peers = [row for row in rows if side_of(row.method) == PEER and not row.is_pruned]
    link = study.link(link_name)
    peer = min(peers, key=lambda row: study.promise(row.method, link), default=None)
    report.table(title_of(study, link_name), *COLUMNS)
    for row in rows:
        over = "over " if row.is_bound else ""
        beside_peer = ""
        if peer and not (row.is_bound and peer.is_bound):
            beside_peer = f"{'under ' if peer.is_bound else over}{row.time / peer.time:.2f}"
        choices = ", ".join(dict.fromkeys(pace.choice for pace in row.paces if pace.choice))
        report.row(
            short_title(row.method) + (f" (ends at {choices})" if choices else ""),
            f"{over}{row.time:.2f}",
            beside_peer,
            f"{over}{row.steps:.0f}",
            f"{1e3 * fmean(pace.step_seconds for pace in row.paces):.1f}",
            f"{fmean(pace.link_bytes for pace in row.paces) / 1e3:,.1f}",
            ", ".join(f"{seed}: {time:.2f}" for seed, time in row.times.items()),
        )


def verify(study: Study, link_name: str, rows: list[Row]) -> None:
    """Trains each settled fixed setting on the link, from start to end, for the row's first seed."""
    link, columns = study.link(link_name), ["seconds", "by the table", "loss", "target"]
    report.table(f"{title_of(study, link_name)}, trained for real", "method", "steps", *columns)
    for row in rows:
        if not row.is_bound and not study.is_live(row.method, link):
            seed = next(iter(row.times))
            steps = round(study.steps(row.method, link, seed).count)
            real = study.results.get(study.key(LIVE, row.method, link, seed, steps))
            seconds = real.seconds, study.pace(row.method, link, seed, steps)[0]
            losses = real.loss, study.reference(seed).loss
            cells = *(f"{each:.1f}" for each in seconds), *(f"{each:.3f}" for each in losses)
            report.row(short_title(row.method), steps, *cells)


def plot(rows: dict[str, dict[str, list[Row]]], path: Path) -> None:
    """`rows` are by optimizer and link."""
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    everything = [row for by_link in rows.values() for each in by_link.values() for row in each]
    families = sorted({family_of(row.method) for row in everything})
    markers = zip(families, itertools.cycle("osDPXvph*"), itertools.count())
    styles = {name: {"marker": marker, "color": f"C{at}"} for name, marker, at in markers}
    figure = Figure(figsize=(3 + 4 * len(rows), 4.2), layout="constrained")
    panels = figure.subplots(1, len(rows), sharey=True, squeeze=False)[0]
    for axes, (optimizer, by_link) in zip(panels, rows.items(), strict=True):
        for place, link_rows in enumerate(by_link.values()):
            for row in link_rows:
                family = family_of(row.method)
                x = place + 0.7 * ((families.index(family) + 0.5) / len(families) - 0.5)
                fill = "none" if row.is_bound else "full"
                axes.plot(x, row.time, fillstyle=fill, markersize=7, **styles[family])
            axes.axvline(place + 0.5, color="0.85", linewidth=0.8)
        axes.set(title=TITLES[optimizer], yscale="log", xlim=(-0.5, len(by_link) - 0.5))
        axes.set_xticks(range(len(by_link)), list(by_link))
        axes.set_xlabel("link: a dense exchange, in steps of compute")
        axes.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axes.minorticks_off()
        axes.grid(axis="y", alpha=0.3)
    panels[0].set_ylabel("time to the loss, over DDP with no limit")
    styles["hollow: takes longer than this"] = {"marker": "o", "color": "k", "fillstyle": "none"}
    handles = [Line2D([], [], linestyle="", label=name, **style) for name, style in styles.items()]
    figure.legend(handles=handles, loc="outside right center", frameon=False, fontsize="small")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
