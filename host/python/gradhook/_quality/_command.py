"""`gradhook quality`, from where the Rust half of the command has checked the hook."""

import contextlib
import json
import os
import signal
import sys

from gradhook._errors import ConfigError, Error, HookFileError, UsageError
from gradhook._quality import _checks, _plot
from gradhook._quality._progress import Interrupted, Progress
from gradhook._quality._request import Request

SUCCESS, FAILED, BAD_INPUT = 0, 1, 2
ENDINGS = [signal.SIGINT, signal.SIGTERM]
EXTRA = "run `pip install 'gradhook[quality]'`"


def main() -> None:
    request = Request.parse(*sys.argv[1:])
    # Ranks share the cores, and threads would not survive their fork. PyTorch reads this on import.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    # Until there are ranks, nothing needs clearing up.
    for ending in ENDINGS:
        signal.signal(ending, lambda number, _: _end_by(number, request))
    try:
        sys.exit(_run(request))
    except Interrupted as interruption:
        _end_by(interruption.args[0], request)
    except (Error, OSError) as error:
        _fail(str(error), request)
        is_input = isinstance(error, ConfigError | HookFileError | UsageError)
        sys.exit(BAD_INPUT if is_input else FAILED)


def _run(request: Request) -> int:
    shows_progress = sys.stderr is not None and sys.stderr.isatty()
    if request.plot:
        _plot.check(request.plot)
        _checks.installed("matplotlib", "the plot", f"{EXTRA}, or pass --no-plot")
    if shows_progress:
        _checks.installed("tqdm", "the progress bar", EXTRA)
    _checks.installed("torch", "`quality`", "run `pip install torch`")
    from gradhook._quality import _report, _study

    with contextlib.closing(Progress(_study.total_steps(request), shows_progress)) as progress:
        for ending in ENDINGS:
            signal.signal(ending, progress.interrupt)
        findings = _study.study(request, progress)
    report = _report.as_json(request, findings)
    report["plot"] = None
    if request.plot:
        curves = [(_report.short_label(row), row.curve) for row in findings.rows]
        try:
            _plot.write(request.plot, _report.title(request), curves)
            report["plot"] = str(request.plot)
        except UsageError as error:
            # The figures are still worth printing.
            report["error"] = str(error)

    _print(json.dumps(report, indent=2) if request.json else _report.as_text(request, findings))
    for note in report["notes"]:
        _tell("note", note)
    for key in ("plot", "error"):
        if report.get(key):
            _tell(key, report[key])
    return FAILED if "error" in report else SUCCESS


def _end_by(number: int, request: Request) -> None:
    """Dies of the signal, so that a shell's loop over hooks ends too."""
    _fail("interrupted, with no result; for a shorter run, lower --steps or --size", request)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _fail(message: str, request: Request) -> None:
    _tell("error", message)
    if request.json:
        with contextlib.suppress(Error):
            _print(json.dumps({"error": message}))


def _print(text: str) -> None:
    try:
        _write(1, text)
    except BrokenPipeError:
        pass
    except OSError as error:
        raise Error(f"standard output can't be written: {error.strerror}") from None


def _tell(label: str, message: str) -> None:
    with contextlib.suppress(OSError):
        _write(2, f"{label}: {message}")


def _write(descriptor: int, line: str) -> None:
    """In UTF-8, as the rest of the command does, and with nothing left to fail again at exit."""
    with open(descriptor, "w", encoding="utf-8", errors="backslashreplace", closefd=False) as file:
        print(line, file=file)
