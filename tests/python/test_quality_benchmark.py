import json
import subprocess
import sys

import pytest
import torch

METHODS = ["quantize", "dense every=5 overlap=2"]


def benchmark(repository, environment, *arguments):
    command = [sys.executable, "-m", "benchmarks.quality", "--size=tiny", "--steps=20", *arguments]
    return subprocess.run(
        command, cwd=repository, env=environment, capture_output=True, text=True, timeout=240
    )


def test_it_trains_through_hooks_and_keeps_the_runs_that_it_has(repository, environment, tmp_path):
    results = tmp_path / "runs.jsonl"
    run = {"method": "dense", "seed": 3, "size": "tiny", "device": "cpu", "steps": 20, "ranks": 2}
    earlier = {"loss": 4.0, "link_bytes": 1.0, "dense_link_bytes": 1.0, "seconds": 1.0}
    results.write_text(json.dumps({"run": run, "result": earlier}) + "\n")
    flags = ["--seeds=3", "--ranks=2", f"--results={results}"]
    ended = benchmark(repository, environment, *METHODS, "topk size=1", *flags)
    assert ended.returncode == 1 and "has no option `size`" in ended.stderr

    _, _, *rows = (line.split(" | ") for line in ended.stdout.splitlines() if line.startswith("|"))
    saving, loss, excess = ([float(row[at].rstrip("%")) for row in rows] for at in (1, 2, 3))
    assert 6.9 < saving[1] < 32 / 4 and saving[2] == 5
    # Guessing at random has a loss of 5.55.
    assert loss[0] == 4.0 and max(loss[1:]) < 3.8
    assert excess == pytest.approx([100 * (each / 4 - 1) for each in loss], abs=0.1)
    saved = [json.loads(line)["run"]["method"] for line in results.read_text().splitlines()]
    assert saved == ["dense", *METHODS]


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this PyTorch has no Muon")
def test_muon_is_a_run_of_its_own_and_hooks_may_apply_momentum(repository, environment, tmp_path):
    results = tmp_path / "runs.jsonl"
    run = {"method": "dense", "seed": 3, "size": "tiny", "device": "cpu", "steps": 20, "ranks": 2}
    under_adamw = {"loss": 9.0, "link_bytes": 1.0, "dense_link_bytes": 1.0, "seconds": 1.0}
    results.write_text(json.dumps({"run": run, "result": under_adamw}) + "\n")
    flags = ["--optimizer=muon", "--seeds=3", "--ranks=2", f"--results={results}"]
    ended = benchmark(repository, environment, "dgc compress_ratio=0.1", "demo", *flags)
    assert ended.returncode == 0, ended.stderr
    _, *added = map(json.loads, results.read_text().splitlines())
    assert [each["run"]["optimizer"] for each in added] == ["muon"] * 3
    assert all(each["result"]["loss"] < 4.2 for each in added)


def test_a_plot_that_could_not_be_written_is_refused_before_any_run(repository, environment):
    ended = benchmark(repository, environment, "--plot=no-such-folder/loss.svg")
    assert "a folder that exists" in ended.stderr and not ended.stdout
