import importlib.util
import json
import math
import shutil
import subprocess
import sys

import pytest
from gradhook._quality._runs import Run
from ranks import on_ranks

STEPS = 400
# For made-up methods: how many times the exact mean's steps they need, and their seconds a step.
MADE_UP = {
    "ddp": (1, 1.0),
    "pytorch-fp16": (1, 20.0),
    "pytorch-averaging every=10": (1.2, 5.0),
    "pytorch-averaging every=50": (2.1, 1.8),
    "pytorch-averaging every=200": (9, 1.2),
    "quantize every=8": (1.3, 1.1),
    "quantize every=auto": (1.5, 1.2),
}
START_UP_SECONDS = 30


def made_up_study(repository, path=None):
    """Its loss is a power of the steps, so no straight line fits it. Also returns what has run."""
    sys.path.append(str(repository))
    from benchmarks.time_to_loss.measuring import Measurement
    from benchmarks.time_to_loss.results import Results
    from benchmarks.time_to_loss.study import Study

    def measure(kind, run, link):
        taken.append((kind, run.method, run.seed))
        factor, step = MADE_UP[run.method]
        loss = 1 + run.seed / 100 + 6 * (run.steps / factor) ** -0.35
        seconds = run.steps * step + (START_UP_SECONDS if "auto" in run.method else 0)
        return Measurement(loss=loss, seconds=seconds, step_seconds=step, link_bytes=1.0)

    taken, results = [], Results(path, measure)
    results.allowed = ["loss", "timing", "live"]
    return Study(results, Run("ddp", 0, "tiny", "cpu", STEPS, 2), [1, 2], cap=4), taken


@on_ranks(1)
def test_a_race_finds_the_fastest_and_spares_the_hopeless(repository, tmp_path):
    study, taken = made_up_study(repository, tmp_path / "results.jsonl")
    from benchmarks.time_to_loss.summary import row_of

    link, peers = study.link("40"), [name for name in MADE_UP if name.startswith("pytorch")]
    study.race(peers, link)
    best = row_of(study, "pytorch-averaging every=50", link)
    assert not best.is_bound
    assert best.times == pytest.approx({1: 2.1 * 1.8, 2: 2.1 * 1.8}, rel=0.02)
    trained = [(method, seed) for kind, method, seed in taken if kind == "loss"]
    assert {method for method, _ in trained} == set(peers[2:])
    assert [method for method, seed in trained if seed] == [best.method] * 2
    for loser in set(peers) - {best.method}:
        row = row_of(study, loser, link)
        assert row.is_bound and row.time <= math.prod(MADE_UP[loser])

    resumed, taken = made_up_study(repository, tmp_path / "results.jsonl")
    resumed.race(peers, resumed.link("40"))
    assert row_of(resumed, best.method, link) == best and not taken


@on_ranks(1)
def test_only_an_automatic_method_trains_on_each_link_and_pays_for_its_start(repository):
    study, taken = made_up_study(repository)
    from benchmarks.time_to_loss.summary import row_of

    fixed, automatic, counts = "quantize every=8", "quantize every=auto", []
    for link in map(study.link, ["40", "far"]):
        study.race([fixed], link)
        study.race([automatic], link)
        counts.append([taken.count(("loss", fixed, 1)), taken.count(("live", automatic, 1))])
        expected = 1.5 * 1.2 + START_UP_SECONDS / STEPS
        assert row_of(study, automatic, link).time == pytest.approx(expected, rel=0.02)
    assert counts == [[1, 2], [1, 4]]


@on_ranks(1)
def test_a_method_that_does_not_arrive_is_a_bound_and_never_extrapolated(repository):
    study, _ = made_up_study(repository)
    from benchmarks.time_to_loss.steps_needed import steps_needed
    from benchmarks.time_to_loss.summary import row_of

    method, link = "pytorch-averaging every=200", study.link("160")
    study.race([method], link)
    row = row_of(study, method, link)
    assert row.is_bound and not row.is_pruned and row.steps == 4 * STEPS

    diverged = steps_needed({100: math.nan}, target=2, slope=0.5, cap=400)
    assert not diverged.is_settled and diverged.next_run is None
    far_ahead = steps_needed({100: 1.5}, target=2, slope=0.5, cap=400)
    assert not far_ahead.is_settled and far_ahead.next_run == round(100 / math.e)


def benchmark(repository, environment, *arguments):
    command = [sys.executable, "-m", "benchmarks.time_to_loss", "--size=tiny", *arguments]
    return subprocess.run(
        command, cwd=repository, env=environment, capture_output=True, text=True, timeout=240
    )


def test_peers_and_hooks_train_on_a_link_that_is_really_limited(repository, environment, tmp_path):
    probe = ["unshare", "--net", "--map-root-user", "ip", "tuntap", "add", "mode", "tun"]
    if not all(map(shutil.which, ["unshare", "ip", "tc"])) or subprocess.call(probe):
        pytest.skip("this needs iproute2, and the right to make network namespaces")
    methods = ["quantize", "pytorch-averaging every=10"]
    if importlib.util.find_spec("torchft"):
        methods.append("torchft every=10")
    results = tmp_path / "results.jsonl"
    flags = ["--optimizer=adamw", "--links=40", "--seeds=0", "--steps=60", "--cap=1"]
    ended = benchmark(repository, environment, *methods, *flags, f"--results={results}")
    assert ended.returncode == 0, ended.stderr
    assert all(f"\n| {method} | " in ended.stdout for method in methods)

    entries = {
        (entry["kind"], entry["run"]["method"]): entry["result"] | entry["link"]
        for entry in map(json.loads, results.read_text().splitlines())
    }
    dense_bytes = entries["live", "ddp"]["link_bytes"]
    for method, saving in zip(methods, [7.1, 10, 10], strict=False):
        timing = entries["timing", method]
        # The rest is headers and acknowledgements.
        assert 1 < timing["link_bytes"] * saving / dense_bytes < 1.2
        # A busy machine can only lower the rate.
        assert (
            2 * 8 * timing["link_bytes"] / timing["step_seconds"] < 1.1 * timing["bits_per_second"]
        )
        assert entries["loss", method]["seconds"] is None
    # Without outer momentum, DiLoCo is periodic averaging.
    losses = [entries["loss", method]["loss"] for method in methods[1:]]
    assert max(losses) < 3.5 and losses[-1] == pytest.approx(losses[0], abs=0.003)


def test_a_peers_unknown_option_is_refused_before_any_run(repository, environment):
    ended = benchmark(repository, environment, "pytorch-powersgd rank=2 size=2")
    assert ended.returncode == 2 and "pytorch-powersgd takes rank" in ended.stderr
