"""`hook.compare` measures hooks in a live job, which then goes on as if it had not."""

import contextlib
import gc
import io
import os
import random
import time

import emulated_gpu
import gradhook
import hsdp
import numpy
import pytest
import torch
import torch.distributed as dist
from gradhook._compare import _probe, _recommendation
from models import POWERSGD, backward, batch, ddp_mlp, exact_mean, mlp, relative_error
from ranks import assert_same_on_all_ranks, on_ranks, warnings
from scenarios import Branches
from torch import nn
from torch.nn.parallel import DistributedDataParallel

MARKUP = "</th><u>&\"'\x1b"


def passes(model):
    return lambda: model(batch(0)).square().mean().backward()


def failing(test_hooks, rank=1, step=1):
    return test_hooks / "misbehaving.wasm", {"fault": "panic", "rank": rank, "step": step}


def by_label(rows):
    assert_same_on_all_ranks(repr(rows))
    return {row["hook"]: row for row in rows}


def flat(gradients):
    return torch.cat([gradient.flatten() for gradient in gradients.values()])


def counts(hook):
    def untimed(stats):
        return {key: value for key, value in stats.items() if "seconds" not in key}

    stats = untimed(hook.stats())
    return stats | {"recent": untimed(stats["recent"])}


def assert_same_bits(found, expected):
    """Takes what `train` returns."""
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0)
    assert found[1] == expected[1]


def outcome(weights, hook):
    state = {key: value for key, value in hook.state_dict().items() if torch.is_tensor(value)}
    return weights | state, counts(hook)


@on_ranks(2)
def test_rows_are_what_each_hook_gives_as_a_job_of_its_own(tmp_path):
    (config := tmp_path / f"{dist.get_rank()}" / "own.toml").parent.mkdir()
    config.write_text("[hook]\nuse = 'topk'\nexclude = ['*.bias']")
    rule = {"match": ["0.*"], "use": "fp16"}
    model, logged = ddp_mlp(), warnings()
    hook = gradhook.register(model, "int8", rules=[rule])
    candidates = ["powersgd", ("powersgd", {"matrix_approximation_rank": 1}), "own.toml", "dgc"]
    os.chdir(config.parent)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        rows = by_label(hook.compare(passes(model), [*candidates, "dense"], steps=3))
    assert logged() == ""
    alone = {
        "dense": ("dense", {}),
        "powersgd": ("powersgd", POWERSGD),
        "powersgd:matrix_approximation_rank=1": (
            "powersgd",
            POWERSGD | {"matrix_approximation_rank": 1},
        ),
        "own.toml": (config, {}),
    }
    assert list(rows) == [*alone, "dgc"]
    exact = exact_mean(0)
    for label, arguments in alone.items():
        row, own = rows[label], gradhook.register(twin := ddp_mlp(), *arguments)
        results = [backward(twin, 0) for _ in range(3)]
        expected = relative_error(torch.stack([*map(flat, results)]), flat(exact).expand(3, -1))
        assert row["error"] == pytest.approx(expected, rel=1e-5, abs=1e-7), label
        for name, mean in exact.items():
            found = torch.stack([result[name] for result in results])
            expected = relative_error(found, mean.expand_as(found))
            assert row["error_by_parameter"][name] == pytest.approx(expected, rel=1e-5, abs=1e-7)
        for key in "sent_bytes", "link_bytes", "dense_bytes":
            assert row[key] == own.stats()[key] / 3, (label, key)
        assert row["compression"] == rows["dense"]["link_bytes"] / row["link_bytes"]
    assert "its defaults wait until step 1000" in rows["powersgd"]["notes"][0]
    assert rows["dgc"]["error"] is None and "applies momentum" in str(rows["dgc"]["notes"])
    for words in "own.toml", "Error does not predict loss":
        assert (words in printed.getvalue()) == (dist.get_rank() == 0)


@on_ranks(2)
def test_without_a_list_it_adds_local_steps_and_ends_with_a_call(tmp_path):
    model = ddp_mlp()
    hook = gradhook.register(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        rows = by_label(hook.compare(passes(model), steps=3, report=tmp_path / "report.html"))
    assert [row["failure"] for row in rows.values()] == [None] * 7
    assert rows["auto:schedule=low-rank-12"]["step_factor"] == 1.05
    local, int4 = rows["local steps"], rows["auto:schedule=int4"]
    assert local["error"] is None and "estimated" in str(local["notes"])
    assert local["compression"] >= 4 * int4["compression"] * (1 - 1e-9)
    [call] = [row["call"] for row in rows.values() if row["call"]]
    if dist.get_rank() == 0:
        assert printed.getvalue().endswith(f"{call}\n")
        assert call.partition("(")[0] in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("seconds", "soonest", "called"),
    [
        ([1.0, 0.9, 0.9], "dense", "register"),
        ([9.0, 1.4, 1.0], "low rank", "register"),
        ([9.0, 2.0, 1.0], "local steps", "LocalSGD"),
    ],
)
def test_the_recommendation_counts_extra_steps_as_well_as_time(seconds, soonest, called):
    methods = zip(["dense", "low rank", "local steps"], seconds, [1, 1.2, 1.6], strict=True)
    rows = [
        {"hook": h, "step_seconds": s, "step_factor": f, "failure": None} for h, s, f in methods
    ]
    failed = {"hook": "other", "step_seconds": None, "step_factor": None, "failure": "it trapped"}
    row, call, _ = _recommendation.recommend([*rows, failed])
    assert (row["hook"], call.partition("(")[0]) == (soonest, f"gradhook.{called}")


def test_a_slow_rank_does_not_pass_for_time_that_local_steps_would_save():
    def rank(wait):
        counts = ["sent_bytes", "link_bytes", "dense_bytes", "messages", "wait_seconds"]
        before = dict.fromkeys(counts, 0) | {"seconds": {"compute": 0}}
        after = before | {"wait_seconds": 3 * wait}
        factor = {"step_factor_of_local_steps": 1.2}
        return {"seconds": [1.0] * 3, "before": before, "after": after} | factor

    estimated = _recommendation.estimate_local_steps([rank(0.75), rank(0.25)])
    assert [each["seconds"] for each in estimated] == [[0.75], [0.75]]


@on_ranks(2)
def test_a_step_takes_as_long_as_on_the_slowest_rank_and_the_others_wait():
    hook = gradhook.register(model := ddp_mlp(), "dense")

    def late():
        time.sleep(0.05 * dist.get_rank())
        passes(model)()

    [row] = hook.compare(late, [], steps=3)
    shortest, longest = row["step_seconds_range"]
    assert shortest <= row["step_seconds"] <= longest and row["step_seconds"] >= 0.05
    assert 0 < row["wait_seconds"] < longest


class Restless(Branches):
    """Each forward pass changes buffers, an attribute and every default generator."""

    def __init__(self):
        super().__init__()
        self.norm, self.dropout, self.calls = nn.BatchNorm1d(32), nn.Dropout(), 0
        self.register_buffer("level", torch.zeros(()))

    def forward(self, inputs, branches):
        self.calls += 1
        self.level = self.level + inputs.mean()
        noise = random.random() + numpy.random.rand() + self.level + self.calls
        hidden = self.trunk(self.dropout(self.norm(inputs)) + noise)
        return sum(self.branches[branch](hidden).square().mean() for branch in branches)


@on_ranks(2)
def test_ddp_goes_on_bit_for_bit(test_hooks):
    def train(moments, **keywords):
        for seed in torch.manual_seed, random.seed, numpy.random.seed:
            seed(0)
        model = DistributedDataParallel(Restless(), bucket_cap_mb=0.001, **keywords)
        optimizer = torch.optim.AdamW(model.parameters())
        # Its state follows the buckets, so a rebuild before its time would show.
        hook = gradhook.register(model, "powersgd-batched", POWERSGD, optimizer=optimizer)
        is_dynamic = keywords.get("find_unused_parameters")

        def run_backward():
            optimizer.zero_grad(set_to_none=False)
            model(batch(9), range(3)).backward()

        def at(*moment):
            if moment in moments:
                before = hook.stats(), hook.layers()
                dense, failed = hook.compare(run_backward, [failing(test_hooks)], steps=3)
                assert (hook.stats(), hook.layers()) == before
                assert dense["error"] < 1e-7 and dense.keys() == failed.keys()
                assert "rank 1 at step 1" in failed["failure"] and failed["step_seconds"] is None

        for step in range(4):
            at(step, "start")
            optimizer.zero_grad()
            if step == 2:
                with model.no_sync():
                    model(batch(7), [1] if is_dynamic else range(3)).backward()
            loss = model(batch(step), [0] if is_dynamic else range(3))
            at(step, "forward")
            loss.backward()
            at(step, "backward")
            optimizer.step()
        return outcome(model.state_dict(), hook)

    logged = warnings()
    for keywords, moments in [
        ({}, [(0, "start"), (1, "backward")]),
        ({"gradient_as_bucket_view": True}, [(0, "backward")]),
        ({"static_graph": True}, [(0, "start")]),
        ({"find_unused_parameters": True}, [(0, "start"), (2, "forward")]),
    ]:
        assert_same_bits(train(moments, **keywords), train([], **keywords))
    assert "zeroed" not in logged()


@on_ranks(4)
def test_hsdp_goes_on_bit_for_bit_and_errors_are_of_whole_parameters(test_hooks):
    on = hsdp.mesh()

    def train(compares, is_one_d):
        model = hsdp.sharded(on["shard"] if is_one_d else on)
        replicas = on.get_group("replicate") if is_one_d else None
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        hook = gradhook.register(model, "powersgd", POWERSGD, replicate_group=replicas)
        if is_one_d:
            # A unit is then reduced in mid-backward, and so fails there.
            model.first.weight.register_post_accumulate_grad_hook(lambda _: None)
        for step in range(3):
            if compares and step == 0:
                rows = hook.compare(passes(model), [failing(test_hooks), "bf16"], steps=3)
                dense, failed, bf16 = by_label(rows).values()
                assert dense["error"] < 1e-7 and "on purpose" in failed["failure"]
                assert bf16["error"] == pytest.approx(error_of_bf16, rel=1e-4)
            hsdp.backward(model, step)
            if compares and step == 1 and not is_one_d:
                hook.compare(passes(model), [], steps=3)
            optimizer.step()
        if compares:
            model.set_requires_gradient_sync(False)
            passes(model)()
            with pytest.raises(gradhook.UsageError, match="has not reduced yet"):
                hook.compare(passes(model), [])
        return outcome({key: each.to_local() for key, each in model.state_dict().items()}, hook)

    stock, rounded = hsdp.sharded(on), hsdp.sharded(on["shard"])
    gradhook.register(rounded, "bf16", replicate_group=on.get_group("replicate"))
    for model in stock, rounded:
        passes(model)()
    error_of_bf16 = relative_error(flat(hsdp.whole(rounded)), flat(hsdp.whole(stock)))
    for is_one_d in [True, False] if hsdp.HAS_2D_ROUTE else [True]:
        assert_same_bits(train(True, is_one_d), train(False, is_one_d))


@on_ranks(2)
def test_mistakes_are_refused_on_all_ranks_and_leave_the_job_alone(tmp_path):
    (nodes := tmp_path / f"{dist.get_rank()}.toml").write_text(
        "[hook]\nuse = 'int8'\nbetween = 'nodes'"
    )
    model, is_second = ddp_mlp(), dist.get_rank() == 1
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    hook = gradhook.register(model, "dense")

    def whole_step():
        passes(model)()
        optimizer.step()

    def by_hand():
        passes(model)()
        model.module[0].bias.detach().add_(0)

    usage, config = gradhook.UsageError, gradhook.ConfigError
    for error, words, changed in [
        (usage, "must be a function", {"run_backward": model(batch(0)).detach()}),
        (usage, "must be a list", {"hooks": "int8"}),
        (usage, "on rank 1: a hook that is not a", {"hooks": [3] if is_second else []}),
        (usage, "options must be a dict", {"hooks": [("int8", "topk")]}),
        (usage, "at least 3", {"steps": 2}),
        (usage, "ends in .html", {"report": nodes}),
        (gradhook.HookFileError, "did you mean `int8`", {"hooks": ["int88"]}),
        (config, "matrix_approximation_rank", {"hooks": [("powersgd", {"rank": 2})]}),
        (config, "the job's own links", {"hooks": [nodes]}),
        (gradhook.MismatchError, "rank 1 compares dense, int8", {"hooks": ["int8"] * is_second}),
        (usage, "no gradients", {"run_backward": passes(model.module)}),
        (usage, "steps an optimizer", {"run_backward": whole_step}),
        (usage, "changed the model's weights", {"run_backward": by_hand}),
        (ZeroDivisionError, "", {"run_backward": lambda: 1 / 0}),
    ]:
        arguments = {"run_backward": passes(model), "hooks": [], "report": tmp_path / "out/a.html"}
        with pytest.raises(error, match=words or None):
            hook.compare(**arguments | changed)
    with pytest.raises(ZeroDivisionError if is_second else gradhook.TransportError):
        hook.compare(lambda: 1 / 0 if is_second else passes(model)(), [])
    dist.barrier()
    assert not list((tmp_path / "out").iterdir())
    torch.testing.assert_close(backward(model, 0), exact_mean(0))
    assert hook.stats()["steps"] == 1


@on_ranks(2)
def test_names_stay_text_in_the_report_and_on_the_terminal(tmp_path, test_hooks):
    (module := mlp()).add_module(MARKUP, nn.Linear(32, 32))
    hook = gradhook.register(model := DistributedDataParallel(module), "dense")
    if dist.get_rank() == 0:
        (tmp_path / '"><u>.wasm').write_bytes((test_hooks / "markup.wasm").read_bytes())
    dist.barrier()
    candidates = [tmp_path / '"><u>.wasm', "topk", failing(test_hooks)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        rows = hook.compare(passes(model), candidates, steps=3, report=tmp_path / "report.html")
    assert rows[2]["error_by_parameter"][f"{MARKUP}.weight"] > 0
    page = (tmp_path / "report.html").read_text()
    assert "<u>" not in page and "\x1b" not in page + printed.getvalue()
    for words in [
        r"&#60;/th&#62;&#60;u&#62;&#38;&#34;&#39;\u{1b}.weight",
        "&#34;&#62;&#60;u&#62;.wasm",
        "on purpose",
        "Error does not predict loss",
    ]:
        assert words in page
    assert page.count("<circle") == 2 * 3


@on_ranks(2)
def test_trials_run_on_the_jobs_gpu_and_give_its_memory_back(standin):
    gpu = emulated_gpu.install(standin, dist.get_rank())
    on_gpu, on_cpu = ddp_mlp(), ddp_mlp()
    expected = gradhook.register(on_cpu, "dense").compare(passes(on_cpu), ["powersgd"], steps=3)
    _probe.copy_to_cpu = emulated_gpu.Tensor.read
    hook = emulated_gpu.register(on_gpu, "dense")
    gc.disable()
    before = emulated_gpu.bytes_in_use()
    found = hook.compare(passes(on_gpu), ["powersgd"], steps=3)
    assert found[1]["error"] == pytest.approx(expected[1]["error"], rel=1e-4)
    assert gpu.collectives and emulated_gpu.bytes_in_use() == before
