"""The plot of `gradhook quality`, in a file that was new or held an earlier one."""

import io
import textwrap
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from gradhook._errors import UsageError
from gradhook._quality import _checks

# It goes into the file's metadata, which both formats have at their start.
MARK, HEADER_BYTES = "Drawn by gradhook quality", 2048
LEGEND_WIDTH, LEGEND_LINES = 110, 3
FORMATS = ["k.--", "C1.-", "C0.-"]


def check(path: Path) -> None:
    _checks.plot_path(path)
    if path.exists() and not _is_ours(path):
        raise UsageError(
            f"{path} exists, and is not a plot of this command's; move it, or name another file "
            "with --plot"
        )


def _is_ours(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return MARK.encode() in file.read(HEADER_BYTES)
    except OSError:
        return False


def write(path: Path, title: str, curves: Sequence[tuple[str, Mapping[int, float]]]) -> None:
    """Takes each label with its loss by step, those of `dense` first."""
    image = _draw(title, curves, path.suffix.lower().removeprefix("."))
    # Minutes have passed since the first check.
    check(path)
    try:
        path.write_bytes(image)
    except OSError as error:
        raise _checks.unwritable(path, error.strerror) from None


def _draw(title: str, curves: Sequence[tuple[str, Mapping[int, float]]], kind: str) -> bytes:
    from matplotlib import style, ticker
    from matplotlib.figure import Figure

    # A user's own settings might send a hook's name through TeX.
    as_text = {"text.parse_math": False, "svg.fonttype": "none"}
    with style.context(["default", as_text]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(10, 4.5), dpi=150, layout="constrained")
        losses, gaps = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
        dense = curves[0][1]
        for (_, curve), line in zip(curves, FORMATS, strict=False):
            steps = list(curve)
            excess = [curve[step] / dense[step] - 1 for step in steps]
            losses.plot(steps, list(curve.values()), line, markersize=3)
            gaps.plot(steps, excess, line, markersize=3)
        # The dashes of `dense` stay in sight over a curve that is level with it.
        losses.lines[0].set_zorder(3)
        losses.set(xlabel="step", ylabel="training loss, in nats per byte")
        gaps.set(xlabel="step", ylabel="training loss over dense")
        gaps.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        for axes in (losses, gaps):
            axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True, steps=[1, 2, 5]))
            axes.grid(alpha=0.3)
        figure.suptitle(title, wrap=True)
        # Matplotlib drops a label that it is given with a leading underscore.
        legend = figure.legend(
            losses.lines, ["."] * len(curves), loc="outside lower center", frameon=False
        )
        for text, (label, _) in zip(legend.get_texts(), curves, strict=True):
            text.set_text(textwrap.fill(label, LEGEND_WIDTH, max_lines=LEGEND_LINES))
        image = io.BytesIO()
        figure.savefig(image, format=kind, metadata={"Creator": MARK})
    return image.getvalue()
