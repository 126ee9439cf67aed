"""`gradhook quality`. A command that trains takes seconds to start, so each has much to show."""

import fcntl
import hashlib
import json
import os
import pty
import re
import select
import signal
import struct
import subprocess
import sys
import termios
from xml.etree import ElementTree

import gradhook
import pytest
import torch
from gradhook._quality import _nearest, _plot, _report
from gradhook._quality._request import Request
from gradhook._quality._runs import Result
from gradhook._quality._study import Findings, Row

COMMAND = [sys.executable, "-m", "gradhook", "quality", "--size=tiny", "--ranks=2"]
CURVES = [("dense", {1: 5.0, 2: 4.0})]


def quality(folder, *arguments, status, **keywords):
    ended = subprocess.run(
        [*COMMAND, *arguments], cwd=folder, capture_output=True, text=True, timeout=120, **keywords
    )
    assert ended.returncode == status, ended.stdout + ended.stderr
    return ended


def test_a_pinned_file_trains_beside_dense_and_the_built_in_of_its_bytes(repository, tmp_path):
    wasm, name = (repository / "host/builtins/quantize.wasm").read_bytes(), "_a $x^$ <b>.wasm"
    (tmp_path / name).write_bytes(wasm)
    (tmp_path / "matplotlib.py").write_text("raise SystemExit('the working folder was imported')")
    digest = hashlib.sha256(wasm).hexdigest()
    optimizer = "muon" if hasattr(torch.optim, "Muon") else "adamw"
    flags = ["-o", "format=int8", f"--optimizer={optimizer}", "--steps=10", "--seed=3", "--json"]
    ended = quality(tmp_path, f"{name}#sha256={digest}", *flags, status=0)
    assert ended.stderr == "plot: quality.svg\n"

    report = json.loads(ended.stdout)
    hook, dense, nearest = (report[role] for role in ("hook", "dense", "nearest"))
    assert (hook["sha256"], hook["optimizer"], report["seeds"]) == (digest, optimizer, [3])
    assert dense["compression"] == 1 and 3.5 < hook["compression"] < 4
    # The file is that built-in, so equal weights, batches and seeds give equal bits.
    assert nearest["label"] == "quantize:format=int8" and nearest["is_near"]
    assert (nearest["loss"], nearest["curve"]) == (hook["loss"], hook["curve"])
    assert hook["over_dense"] == hook["loss"] / dense["loss"] - 1 != 0
    # Guessing at random has a loss of 5.55.
    assert hook["curve"][0]["loss"] > 5.4 and hook["loss"] < 4.2

    texts = {each.text for each in ElementTree.parse(tmp_path / "quality.svg").iter()}
    assert {"dense", f"{name}#sha256={digest[:8]}...:format=int8", nearest["label"]} <= texts


def test_a_failure_is_not_hidden_by_the_configs_fallback(tmp_path):
    config = "[hook]\nuse = 'topk'\non_failure = 'dense'\n[limits]\nsent_bytes_per_bucket = 8"
    (tmp_path / "hook.toml").write_text(config)
    error = json.loads(quality(tmp_path, "hook.toml", "--json", "--no-plot", status=1).stdout)
    assert re.search("(?s)sent_bytes_per_bucket.*gradhook check", error["error"])


def test_a_run_that_diverges_ends_early(tmp_path):
    ended = quality(tmp_path, "demo", "--lr=1e6", "--no-plot", status=1)
    assert re.fullmatch(r"error: .* demo diverged: .* by step \d0, .*--lr\n", ended.stderr)
    assert not ended.stdout


def test_a_terminal_gets_a_bar_and_an_interrupt_ends_every_rank(tmp_path):
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 100, 0, 0))
    (scratch := tmp_path / "scratch").mkdir()
    command = subprocess.Popen(
        [*COMMAND, "topk", "--steps=1000000", "--json", "--no-plot"],
        stdout=subprocess.PIPE,
        stderr=terminal,
        env=os.environ | {"TMPDIR": str(scratch)},
        start_new_session=True,
    )

    def read_until(pattern):
        shown = b""
        while not re.search(pattern, shown):
            assert select.select([screen], [], [], 60)[0], shown
            shown += os.read(screen, 4096)
        return shown

    try:
        read_until(rb"the hook, seed 0.* [1-9]\d*/3000000")
        # To the command alone, which must then end the ranks itself.
        command.send_signal(signal.SIGINT)
        assert b"Traceback" not in read_until(b"error: interrupted")
        assert command.wait(30) == -signal.SIGINT
        with pytest.raises(ProcessLookupError):
            os.killpg(command.pid, 0)
        assert "interrupted" in json.load(command.stdout)["error"]
        assert not list(scratch.glob("tmp*"))
    finally:
        command.kill()
        os.close(screen)
        os.close(terminal)


@pytest.mark.parametrize(
    "arguments, missing, message",
    [
        (["topq"], "torch", "no built-in hook is called `topq`"),
        (["topk", "-o", "ratio=1"], "torch", "has no option `ratio`"),
        (["topk", "--plot=absent/loss.svg"], "torch", "a folder that exists"),
        (["topk", "--plot=notes.txt"], "torch", "a .svg or .png file"),
        (["topk", f"--plot={'x' * 300}.svg"], "torch", "can't be written"),
        (["topk"], "torch", "quality.svg exists, and is not a plot of this command's"),
        (["topk", "--plot=new.png"], "matplotlib", "pip install 'gradhook[quality]'"),
        (["topk", "--no-plot"], "torch", "pip install torch"),
    ],
)
def test_what_is_refused_before_training(arguments, missing, message, tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "quality.svg").write_text("<svg>mine</svg>")
    (tmp_path / f"{missing}.py").write_text("raise ImportError")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    ended = quality(work, *arguments, status=2, env=os.environ | {"PYTHONPATH": path})
    assert message in ended.stderr and not ended.stdout
    assert [file.read_text() for file in work.iterdir()] == ["<svg>mine</svg>"]


@pytest.mark.parametrize("name", ["loss.svg", "loss.PNG"])
def test_a_plot_replaces_only_an_earlier_one(name, tmp_path):
    _plot.write(path := tmp_path / name, "a title", CURVES)
    _plot.check(path)
    path.write_text("saved during the run")
    with pytest.raises(gradhook.UsageError, match="is not a plot of this command's"):
        _plot.write(path, "a title", CURVES)
    assert path.read_text() == "saved during the run"


def test_the_nearest_is_by_ratio_and_is_not_the_hook_itself():
    measured = {"dense": 800, "quantize:format=int8": 200, "quantize:format=int4": 100}
    options = [{"name": "format", "default": "int4"}, {"name": "feedback", "default": False}]

    def nearest(link_bytes, source, **settings):
        hook = {"source": source, "options": options, "settings": settings}
        return _nearest.choose(measured, link_bytes, hook)

    assert nearest(450, "their.wasm") == "dense"
    assert nearest(0, "their.wasm") == "quantize:format=int4"
    assert nearest(100, "quantize") == "quantize:format=int8"
    assert nearest(100, "quantize", feedback=True) == "quantize:format=int4"


def test_the_text_gives_the_noise_and_says_when_no_setting_is_near():
    def text(link_bytes, seeds):
        def results(losses, sent):
            return [Result(loss, sent, 8000, 1) for loss in losses[:seeds]]

        baselines = results([2.0, 2.5], 8000)
        hook, dense, nearest = (
            Row(label, own, baselines, {}, "adamw")
            for label, own in [
                ("their.wasm", results([2.2, 2.55], link_bytes)),
                ("dense", baselines),
                ("bf16", results([2.0, 2.5], 4000)),
            ]
        )
        request = Request("", "", {}, {}, [], "adamw", None, "tiny", 2, 9, [0, 1], None, False)
        return _report.as_text(request, Findings(hook, dense, nearest, []))

    near, far = text(3200, seeds=2), text(1000, seeds=1)
    assert re.search(r"their.wasm +3,200 +2.5 +2.375 +\+5.6%", near)
    assert "is bf16, which sends 1.25 times" in near and "from +2.0% to +10.0%" in near
    assert "No other recommended setting is near" in far and "One seed was used" in far
