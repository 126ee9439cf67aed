"""Hooks in Python. These tests are in one file, so that one worker builds the runtime for all."""

import hashlib
import json
import logging
import os
import re
import runpy
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import gradhook
import hub_mock
import numpy as np
import pytest
import torch

REPOSITORY = Path(__file__).parents[2]
EXAMPLES = REPOSITORY / "examples/python-hooks"
MISBEHAVING = Path(__file__).parent / "hooks/misbehaving.py"
COMMAND = [sys.executable, "-m", "gradhook"]
SHAPES = {"fc": (40, 300), "bias": (40,), "conv": (8, 4, 3, 3), "scalar": (), "empty": (0, 3)}
MEAN = "import gradhook_sdk as gh\n\n@gh.hook\ndef mean(bucket):\n    for g in bucket:\n"


def command(*arguments, status=0, **keywords):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=600, **keywords
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def without_componentize_py(folder, cache):
    (folder / "componentize_py.py").write_text("raise ImportError")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "GRADHOOK_CACHE_DIR": str(cache)}


@pytest.fixture(scope="module", autouse=True)
def first_use(tmp_path_factory):
    """Three processes start together on a damaged cache. Gives its file, and what they printed."""
    folder = tmp_path_factory.mktemp("first-use")
    cache, hook = folder / "cache", EXAMPLES / "powersgd.py"
    refusal = command("inspect", hook, status=2, env=without_componentize_py(folder, cache))
    assert "pip install componentize-py==" in refusal
    file = next(cache.glob("*.lock")).with_suffix(".bin")
    file.write_bytes(b"\x7fELF" * 100)
    file.chmod(0o600)
    (cache / "python-build-killed").mkdir()
    os.utime(cache / "python-build-killed", (0, 0))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GRADHOOK_CACHE_DIR", str(cache))
        ranks = [
            subprocess.Popen([*COMMAND, "inspect", hook], stderr=subprocess.PIPE, text=True)
            for _ in range(3)
        ]
        printed = [rank.communicate(timeout=900)[1] for rank in ranks]
        assert [rank.returncode for rank in ranks] == [0, 0, 0], printed
        yield file, printed


@pytest.fixture
def hook_of(tmp_path):
    """Makes a hook whose loop over the gradients `g` has this body."""

    def write(body):
        path = tmp_path / "mean.py"
        path.write_text(MEAN + textwrap.indent(textwrap.dedent(body).strip(), " " * 8) + "\n")
        return path

    return write


def gradients(ranks=3, steps=1, shapes=SHAPES):
    random = np.random.default_rng(0)
    return [
        {name: random.standard_t(3, (ranks, *shape)).astype("f4") for name, shape in shapes.items()}
        for _ in range(steps)
    ]


# The runtime and its cache


def test_ranks_that_start_together_rebuild_a_damaged_cache_once(first_use):
    file, printed = first_use
    [notice] = [text for text in printed if text]
    assert "building the runtime" in notice and "is damaged" in notice
    assert {path.suffix for path in file.parent.iterdir()} == {".bin", ".lock"}


def test_a_later_start_is_quick_and_needs_no_builder(first_use, tmp_path):
    environment = without_componentize_py(tmp_path, first_use[0].parent)

    def seconds():
        started = time.monotonic()
        command("inspect", EXAMPLES / "powersgd.py", env=environment)
        return time.monotonic() - started

    assert any(seconds() < 1 for _ in range(10))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)


def give_away(path):
    if os.geteuid() != 0:
        pytest.skip("only root can give a file away")
    os.chown(path, 12345, -1)


def link(file):
    file.symlink_to(file.rename(file.with_name("elsewhere")))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (flip_a_bit, ".bin is damaged, and building it takes"),
        (lambda file: os.truncate(file, 5), ".bin is damaged, and building it takes"),
        (lambda file: file.chmod(0o606), ".bin can be written by other users, and building"),
        (give_away, ".bin belongs to another user, and building"),
        (link, ".bin can't be read"),
        (lambda file: file.parent.chmod(0o1777), "cache can be written by other users; remove"),
        (lambda file: give_away(file.parent), "cache belongs to another user; remove"),
    ],
)
def test_a_cache_that_cannot_be_trusted_is_not_run(first_use, tmp_path, spoil, cause):
    cache = shutil.copytree(first_use[0].parent, tmp_path / "cache")
    spoil(cache / first_use[0].name)
    environment = without_componentize_py(tmp_path, cache)
    assert cause in command("inspect", EXAMPLES / "powersgd.py", status=2, env=environment)
    shutil.rmtree(cache)


# The examples

POWERSGD = ("powersgd", {"rank": 3}, {"matrix_approximation_rank": 3, "start_powerSGD_iter": 0})
DGC = [("dgc", *[{"compress_ratio": 0.02, "resample": choice}] * 2) for choice in (True, False)]


def assert_example_is_the_builtin(name, options, builtin_options, ranks, steps, device):
    inputs = gradients(ranks, steps)
    example = gradhook.simulate(EXAMPLES / f"{name}.py", inputs, options, seed=5, device=device)
    builtin = gradhook.simulate(name, inputs, builtin_options, seed=5, device=device)
    for found, expected in zip(example, builtin, strict=True):
        np.testing.assert_equal(found.outputs, expected.outputs)
        np.testing.assert_equal(found.residuals, expected.residuals)
    assert example[-1].residuals["fc"].any()
    assert name != "dgc" or example[-1].metrics["adaptations"] > 0


@pytest.mark.parametrize("case", [POWERSGD, *DGC])
def test_examples_give_the_builtins_bits(case):
    assert_example_is_the_builtin(*case, ranks=3, steps=12, device="cpu")


def test_examples_give_the_builtins_bits_in_the_standin(standin):
    script = f"""
import test_python_hooks as tests
for case in {[POWERSGD, DGC[1]]}:
    tests.assert_example_is_the_builtin(*case, ranks=2, steps=4, device="cuda")
"""
    environment = os.environ | {"LD_LIBRARY_PATH": str(standin)}
    here = Path(__file__).parent
    subprocess.run([sys.executable, "-c", script], cwd=here, env=environment, check=True)


def test_a_replayed_step_does_not_call_the_hook(tmp_path):
    path = tmp_path / "counted.py"
    path.write_text("""
import gradhook_sdk as gh
calls = []

@gh.hook(repeats=True)
def counted(bucket):
    calls.append(gh.step())
    for g in bucket:
        g.average()

@counted.begin_step
def report():
    gh.set_metric("calls", len(calls))
""")
    steps = gradhook.simulate(path, gradients(steps=20))
    assert 0 < steps[5].metrics["calls"] == steps[-1].metrics["calls"]

    # Without a `begin_step`, it doesn't enter the sandbox at all.
    reducer, seconds = gradhook.Reducer({"w": (30, 40)}, EXAMPLES / "powersgd.py"), []
    for _ in range(20):
        reducer.reduce(torch.ones(1200))
        seconds.append(reducer.stats()["seconds"]["guest"])
    assert 0 < seconds[5] == seconds[-1]


# The SDK

SAME_IN_PYTORCH = [
    "(1 - x) * 2 / (3 + abs(x)) + -x**2 + 2 / (1 + x.abs() ** 0.5)",
    "x.sign() + x.round() * 2 + x.floor() * 4 + x.exp2().log2() + x.isfinite()",
    "gh.where(x > 0.1, x, 7.0) + (x <= 0) + (x >= 1) * 2 + (x < -1) * 4 + (x == x) + (x != x)",
    "x.clamp(-1, 1) + x.clamp(max=0) + gh.maximum(x, x[0]) - gh.minimum(x, x[:, :1])",
    "x.sum(1)",
    "x.mean(-1, keepdim=True) + x.mean() + x.max() - x.min()",
    "x.amax(0) - x.amin(0) + x.norm(dim=0) + x.norm()",
    "x @ x.mT",
    "x[0].T @ x[1] + x[2, :, :1].t().sum() * x.size(-1)",
    "x[1:, ::2, -1]",
    "x[..., None, 1:4]",
    "x[-1, 7:, :100]",
    "x[2, 1, 3]",
    "x.permute(2, 0, -2)",
    "x.transpose(0, 1).clone().reshape(-1, 5)[3]",
    "(x[0] + 1).view(2, -1).unsqueeze(1).expand(-1, 2, -1)",
    "x[:, :1].squeeze(1)",
    "(x * 9).to(gh.int8) + x.to(gh.bfloat16).to(gh.float32)",
    "x.flatten()[gh.tensor([7, 0, 7], dtype=gh.int64)]",
    "x[0, :2].gather(-1, gh.tensor([[4, 0], [1, 1]], dtype=gh.int64))",
    "gh.zeros(2, 3).scatter_add_(1, gh.tensor([[2, 2], [0, 1]], dtype=gh.int64), x[0, :2, :2])",
    "sum(row for row in x)",
]


@pytest.mark.parametrize("formula", SAME_IN_PYTORCH)
def test_a_formula_means_what_it_does_in_pytorch(hook_of, caplog, formula):
    x = torch.randn(3, 4, 5, generator=torch.Generator().manual_seed(0))
    expected = eval(formula, {"gh": torch, "x": x})
    hook = hook_of(f"x = g.input\ny = {formula}\nprint([list(y.shape), y.tolist()])\ng.average()")
    with caplog.at_level(logging.INFO, "gradhook"):
        gradhook.simulate(hook, {"x": x[None]})
    shape, values = json.loads(caplog.messages[0].removeprefix("mean: "))
    assert shape == list(expected.shape)
    np.testing.assert_allclose(values, expected.tolist(), rtol=1e-5, atol=1e-5)


def test_writes_collectives_and_bits_match_numpy(hook_of):
    hook = hook_of("""
        x, y = g.input, g.output
        y[0] = gh.all_reduce(x[0].clone(), "max")
        y[1] = gh.broadcast(x[1].clone(), 1)
        y[2] = gh.all_gather(x[2] * 2).sum(0)
        y[3] = gh.all_gather(gh.all_to_all(x[3].view(2, 4))[0]).flatten()
        y[4] = gh.unpack(gh.broadcast(gh.pack(x[4].abs(), 3), 0), 3, 8)
        y[5][gh.top_k(y[0], 2).indices] = 1
        y[5, ::2] += 3
        y[5] = y[5] * 2
        g.output /= 4
    """)
    [inputs] = gradients(2, shapes={"w": (6, 8)})
    x = inputs["w"]
    top = np.isin(np.arange(8), np.argsort(-abs(x[:, 0].max(0)))[:2])
    expected = [x[:, 0].max(0), x[1, 1], 2 * x[:, 2].sum(0), x[0, 3], abs(x[0, 4]).clip(0, 7) // 1]
    expected.append(2 * (top + [3, 0] * 4))
    np.testing.assert_allclose(
        gradhook.simulate(hook, inputs).outputs["w"][1], np.array(expected) / 4
    )


def test_random_numbers_have_their_distributions_and_keys(hook_of):
    hook = hook_of("""
        n, key = g.shape[1], gh.Key(g.name)
        draws = gh.rand(n, key=key), gh.randn(n, key=key), gh.randint(2, 5, n, key=key)
        own = gh.dither(n, key=gh.Key(g.name, per_rank=True))
        for row, draw in zip(g.residual(), [*draws, own]):
            row[...] = draw
        g.average()
    """)
    first, second = gradhook.simulate(hook, {"w": np.zeros((2, 4, 9999))}).residuals["w"]
    np.testing.assert_allclose(first.mean(1), [0.5, 0, 3, 0.5], atol=0.04)
    np.testing.assert_allclose(first.var(1), [1 / 12, 1, 2 / 3, 1 / 12], rtol=0.1)
    assert (first == second).all(1).tolist() == [True, True, True, False]


def test_every_offered_module_imports_and_common_uses_work(hook_of):
    hook = hook_of(r"""
        from gradhook_sdk._environment import MODULES
        for name in MODULES:
            __import__(name)
        import collections, copy, dataclasses, fractions, functools, json, re, typing, warnings
        @dataclasses.dataclass
        class Plan:
            ratio: fractions.Fraction
        class Pair(typing.NamedTuple):
            size: int
        warnings.warn("é\N{BULLET}")
        functools.singledispatch(len)
        print(copy.deepcopy(Plan(fractions.Fraction("1/3"))), json.loads(json.dumps(Pair(2))))
        print(collections.Counter(re.findall(r"\w", g.name)).most_common(1), "a".encode("ascii"))
        g.average()
    """)
    [inputs] = gradients()
    outputs = gradhook.simulate(hook, inputs).outputs
    np.testing.assert_allclose(outputs["fc"][0], inputs["fc"].mean(0), atol=1e-5)


def test_print_goes_to_the_log_also_before_a_crash(hook_of, caplog):
    hook = hook_of("print(g, g.input.T, g.input.to(gh.int8) + 1, sep='\\n', end='')\n1 / 0")
    with caplog.at_level(logging.INFO, "gradhook"), pytest.raises(gradhook.HookError):
        gradhook.simulate(hook, {"w": np.ones((1, 2, 3))})
    assert caplog.messages == [
        "mean: Gradient('w', shape=[2, 3], dtype=float32)",
        "mean: Tensor(shape=[3, 2], dtype=float32)",
        "mean: Expr(shape=[2, 3], dtype=float32)",
    ]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("g.output[...] = g.input + g.input.T", "[2, 3] and [3, 2] don't broadcast"),
        ("g.input[0] = 1", "read-only"),
        ("g.output = g.input", "write `g.output[...] = value`"),
        ("g.output[5]", "IndexError: the index 5 is out of range"),
        ("g.output[...] = [1]", "TypeError: expected a tensor or a number, and got list"),
        ("gh.zeros(6 / 2)", "TypeError: a size must be an int, and is 3.0"),
        ("gh.all_reduce(g.input / 2)", "must be a Tensor, and is Expr(shape=[2, 3]"),
        ("assert g.input.sum() > 0", "has no value yet"),
        ("g.input.max(0)", "use amax"),
        ("import numpy", "ModuleNotFoundError: the sandbox has no module `numpy`"),
        ("from os import path", "the sandbox has no module `os`"),
        ("import json.tool", "the sandbox has no module `json.tool`"),
        ("input()", "the sandbox has no terminal"),
    ],
)
def test_a_mistake_gets_its_cause_and_its_line(hook_of, line, cause):
    hook = hook_of(line)
    with pytest.raises(gradhook.HookError) as raised:
        gradhook.simulate(hook, {"w": np.ones((2, 2, 3))})
    first, *traceback = str(raised.value).splitlines()
    assert "on ranks 0 and 1 at step 0" in first and cause in first
    assert traceback[1:] == [f'  File "{hook}", line 6, in mean', f"    {line}"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "it has no hook"),
        ("x = 1\ndef f(:\n", "line 2, in <module>\n    def f(:"),
        (MEAN + " " * 8 + "pass\n" + MEAN + " " * 8 + "pass", "give each a file of its own"),
        (MEAN.replace("(bucket)", "(bucket, k: int)") + " " * 8 + "pass", "with a default"),
        (MEAN.replace("(bucket)", "(bucket, k=None)") + " " * 8 + "pass", "annotate the option"),
        (MEAN.replace(".hook", ".hook(repeat=True)") + " " * 8 + "pass", "no claim `repeat`"),
        (MEAN.replace(".hook", ".hook(author=['A'])") + " " * 8 + "pass", "`author` must be a str"),
        ("# caf\xe9", "save it as UTF-8"),
    ],
)
def test_a_file_that_is_no_hook_is_refused(tmp_path, source, cause):
    (tmp_path / "bad.py").write_text(source, encoding="latin-1")
    with pytest.raises(gradhook.HookFileError, match=re.escape(cause)):
        gradhook.simulate(tmp_path / "bad.py", {"w": [1.0]})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_behaves_as_a_clean_one(hook_of, encoding):
    hook = hook_of('g.average()\nassert gh.step() == 0, """é\n""" + \\\n"!"')

    def outcomes():
        with pytest.raises(gradhook.HookError, match="line 7") as raised:
            gradhook.simulate(hook, gradients(steps=2))
        return str(raised.value), gradhook.simulate(hook, gradients()[0]).outputs

    clean = outcomes()
    hook.write_text(hook.read_text(), encoding=encoding, newline="\r\n")
    np.testing.assert_equal(outcomes(), clean)


def test_keyword_arguments_are_the_options(tmp_path):
    path = tmp_path / "typed.py"
    path.write_text('''
from __future__ import annotations
from typing import Literal
import gradhook_sdk as gh

@gh.hook(version="2.1", repeats=True)
def typed(bucket, gain: float = 1, k=3, *, how: Literal["a", "b"] = "a", cap: float | None = None,
          ratios: float | list[float] = (1, 0.5)):
    """Has options.

    Args:
        gain: Multiplies
            the mean.
    """

@typed.configure
def configure(k):
    gh.ensure(k > 0, "k", "must be above 0")
    return {"first_compressed_step": k}
''')
    shown = json.loads(command("inspect", path, "--json"))
    assert [tuple(option.values()) for option in shown["options"]] == [
        ("gain", "number", 1.0, "Multiplies the mean."),
        ("k", "integer", 3, ""),
        ("how", "text", "a", ""),
        ("cap", "number", None, ""),
        ("ratios", "number or list", [1.0, 0.5], ""),
    ]
    assert (shown["name"], shown["summary"]) == ("typed", "Has options.")
    assert shown["version"].startswith("2.1+python.")
    assert shown["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert shown["claims"]["repeats"] and shown["claims"]["first_compressed_step"] == 3
    for options, cause in [({"k": 0}, "`k` must be above 0"), ({"how": "c"}, "one of 'a', 'b'")]:
        with pytest.raises(gradhook.ConfigError, match=cause):
            gradhook.simulate(path, {"w": [1.0]}, options)


def test_a_hook_may_state_who_made_it(hook_of):
    hook = hook_of("g.average()")

    def provenance():
        return json.loads(command("inspect", hook, "--json"))["provenance"]

    assert provenance() == {"author": None, "license": None, "source": None}
    stated = {"author": "Zoë\n", "license": "MIT", "source": "https://example.org/mean"}
    hook.write_text(hook.read_text().replace(".hook", f".hook(**{stated!a})"))
    assert provenance() == stated | {"author": r"Zoë\n"}


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([], "is empty"),
        ([np.ones(2)], "must be a dict"),
        ({"w": 1.0}, "first axis"),
        ({"w": np.ones((2, 3)), "b": np.ones(3)}, "first axis"),
        ({"w": ["a"]}, "no array of numbers"),
        ([{"w": np.ones(2)}, {"w": np.ones(3)}], "step 1 has"),
        ({"w": np.ones((0, 3))}, "1 to 64 ranks"),
    ],
)
def test_simulate_refuses_bad_gradients(given, cause):
    with pytest.raises(gradhook.UsageError, match=cause):
        gradhook.simulate("dense", given)


# The sandbox

CAUSES = {
    "endless_loop": "guest_seconds = 0.5",
    "endless_loop_in_c": "guest_seconds = 0.5",
    "recursion": "RecursionError",
    "recursion_in_c": "guest_stack_bytes|RecursionError",
    "panic": "ValueError: on purpose",
    "exit": "SystemExit: 3",
    "trap": "unreachable",
    "out_of_bounds": "IndexError",
    "division_by_zero": "ZeroDivisionError",
    "memory_hog": "guest_memory_bytes",
    "tensor_hog": "tensor_bytes",
    "state_hog": "state_bytes",
    "handle_hog": "handles_per_bucket",
    "op_hog": "ops_per_bucket",
    "work_hog": "work_per_bucket",
    "send_hog": "sent_bytes_per_bucket",
    "read_hog": "read_bytes_per_bucket",
    "empty_reads": "work_per_bucket",
    "log_flood": "log_bytes_per_bucket",
    "control_characters": re.escape(r"one\u{1b}[2J\ntwo"),
    "bad_handle": "0x3039 is not a tensor handle",
    "stale_handle": "kept from an earlier call",
    "bad_shape": r"\[2, 3\] and \[4, 5\].*in misbehaving.*in multiply_misfits",
    "caught_rejection": r"\[2, 3\] and \[4, 5\]",
    "ignored_rejection": "0x3039 is not a tensor handle",
    "last_rejection": "0x3039 is not a tensor handle",
    "bad_index": "index out of range",
    "bad_slice": r"slice: .*\[4\]",
    "bad_root": "there is no rank 3 among 3",
    "no_output": "it wrote no output for `w`",
    "different_collective": "an all-gather of 4 f32",
    "different_count": "of 5 f32",
    "different_dtype": "of 4 i32",
    "extra_collective": r"an all-reduce \(sum\) of 4 f32",
    "drift": "result",
    "file": "the sandbox has no files",
    "raw_file": "FileNotFoundError|something that the sandbox lacks",
    "clock": "the sandbox has no clock",
    "raw_clock": "something that the sandbox lacks",
}
LOWER_LIMITS = {
    "endless_loop": "guest_seconds = 0.5",
    "endless_loop_in_c": "guest_seconds = 0.5",
    # At the defaults, a busy machine would stop these by their time.
    "handle_hog": "handles_per_bucket = 1000",
    "op_hog": "ops_per_bucket = 1000",
    "empty_reads": "work_per_bucket = 1e6",
    "read_hog": "read_bytes_per_bucket = 2e6",
}


@pytest.mark.parametrize("fault", CAUSES)
def test_a_misbehaving_hook_is_contained(tmp_path, caplog, fault):
    inputs = gradients(steps=3, shapes={"w": (8,)})

    def run(on_failure):
        (tmp_path / "hook.toml").write_text(
            f"[hook]\nuse = '{MISBEHAVING}'\non_failure = '{on_failure}'\ncheck_every = 1\n"
            f"[limits]\n{LOWER_LIMITS.get(fault, '')}"
        )
        return gradhook.simulate(tmp_path / "hook.toml", inputs, {"fault": fault})

    with pytest.raises(gradhook.HookError, match=f"(?s){CAUSES[fault]}"):
        run("raise")
    caplog.clear()
    for step, given, gain in zip(run("dense"), inputs, [2, 1, 1], strict=True):
        np.testing.assert_allclose(step.outputs["w"], [gain * given["w"].mean(0)] * 3, atol=1e-5)
    warnings = [message for message in caplog.messages if "averaged exactly" in message]
    assert warnings == warnings[:1] * 3
    assert "rank 1" in warnings[0] and re.search(CAUSES[fault], warnings[0], re.S)


def test_an_overflow_does_not_last_in_state():
    inputs = gradients(steps=2, shapes={"w": (8,)})
    last = gradhook.simulate(MISBEHAVING, inputs, {"fault": "late_overflow"})[-1]
    assert np.isfinite(last.residuals["w"]).all()


def test_the_file_never_runs_outside_the_sandbox(tmp_path):
    (tmp_path / "escape.py").write_text("open('escaped', 'w')\n")
    assert "has no files" in command("inspect", "escape.py", status=2, cwd=tmp_path)
    assert not (tmp_path / "escaped").exists()


# Wherever a hook is named


def test_a_new_hook_passes_check_and_resumes(tmp_path):
    command("new", "--python", "My hook.py", cwd=tmp_path)
    assert "exists" in command("new", "--python", "My hook.py", status=2, cwd=tmp_path)
    assert command("check", "My hook.py", cwd=tmp_path).startswith("my_hook")

    def loss(*arguments):
        return json.loads(command("run", *arguments, "--json", cwd=tmp_path))["loss"]

    loss("My hook.py", "--steps=5", "--save=saved")
    resumed = loss("--hook=My hook.py", "--steps=5", "--resume=saved")
    assert resumed == loss("My hook.py", "--steps=10")


def test_rules_swaps_and_pins_take_python_files(tmp_path):
    shapes = {"a": (30, 40), "b": (30, 40)}

    def outputs(hook, options):
        rules = [{"match": ["a"], "use": hook, "options": options}]
        reducer = gradhook.Reducer(shapes, "dense", rules=rules)
        flats = torch.randn(3, 2400, generator=torch.Generator().manual_seed(0))
        reducer.reduce(flats[0])
        reducer.swap(hook, options, rules=[])
        for flat in flats[1:]:
            reducer.reduce(flat)
        assert torch.linalg.matrix_rank(flats[0, :1200].view(30, 40)) == 3
        assert torch.linalg.matrix_rank(flats[2, 1200:].view(30, 40)) == 3
        return flats

    assert torch.equal(
        outputs(EXAMPLES / "powersgd.py", POWERSGD[1]), outputs("powersgd", POWERSGD[2])
    )
    (tmp_path / "pin.toml").write_text(f"[hook]\nuse = '{MISBEHAVING}'\nsha256 = '{'0' * 64}'")
    with pytest.raises(gradhook.HookFileError, match="has the sha256"):
        gradhook.Reducer(shapes, tmp_path / "pin.toml")


def test_a_pin_in_the_name_holds(hook_of, tmp_path):
    hook = hook_of("g.output[...] = 2 * gh.mean_over_ranks(g.input.clone())")
    digest = hashlib.sha256(hook.read_bytes()).hexdigest()
    name, config = f"{hook}#sha256={digest}", tmp_path / "pin.toml"
    config.write_text(f"[hook]\nuse = '{hook.name}#sha256={digest}'")
    for given in [name, config]:
        assert gradhook.simulate(given, {"w": [1.0, 2.0]}).outputs["w"].tolist() == [3, 3]
    assert json.loads(command("run", name, "--steps=1", "--json"))["sha256"] == digest

    hook.write_text("raise SystemExit")
    for given in [name, config]:
        with pytest.raises(gradhook.HookFileError, match=f"has the sha256 .*, not {digest}"):
            gradhook.simulate(given, {"w": [1.0]})


def test_a_file_from_the_hub_runs_and_keeps_its_name(hook_of, tmp_path):
    source = hook_of("g.average()\nassert gh.step() == 0").read_bytes()
    with hub_mock.serving("hooks/their.py", source, tmp_path / "hub") as hub:
        assert gradhook.simulate(hub.name(), {"w": [1.0, 2.0]}).outputs["w"].tolist() == [1.5, 1.5]
        failure = command("run", hub.name(), "--steps=2", status=1)
        assert 'File "hf://owner/repo@main/hooks/their.py", line 7' in failure
        assert "has the sha256" in command("inspect", hub.name(pin="0" * 64), status=2)


def test_check_finds_a_fault_that_shows_only_at_size(tmp_path):
    path = tmp_path / "short.py"
    path.write_text("""
import gradhook_sdk as gh

@gh.hook(conserves=True, repeats=True)
def short(bucket):
    for g in bucket:
        g.average()
        if g.numel() > 2**16:
            g.output.flatten()[2**16 :] = 0
""")
    [failure] = re.findall(r"^FAIL .*", command("check", path, status=1), re.M)
    assert "conservation" in failure and "first at element 65536" in failure


def test_a_profile_lists_the_hooks_passes(hook_of):
    hook = hook_of("g.output[...] = gh.mean_over_ranks(g.input.abs().sqrt().eval())")
    profile = json.loads(command("run", hook, "--steps=3", "--profile", "--json"))["profile"]
    [own] = [row for row in profile["passes"] if any("sqrt" in op for op in row["ops"])]
    assert own["count"] >= 1 and own["seconds"] > 0


def test_the_guide_runs_as_written(environment, tmp_path, monkeypatch):
    guide = (REPOSITORY / "docs/python-hooks.md").read_text()
    for name, code in re.findall(r"as\s`(\w+\.py)`.*?```python\n(.*?)```", guide, re.S):
        (tmp_path / name).write_text(code)
    command("check", "randomk.py", cwd=tmp_path)

    monkeypatch.chdir(tmp_path)
    runpy.run_path("test_randomk.py")["test_nothing_is_lost"]()

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "train.py"]
    output = subprocess.check_output(
        torchrun, cwd=tmp_path, env=environment, text=True, timeout=300
    )
    assert float(re.search(r"loss (\S+)", output)[1]) < 0.01

    hook = tmp_path / "randomk.py"
    hook.write_text(hook.read_text().replace("g.input.flatten()", "g.input"))
    shown = re.search(r"```text\n(error: .*?)```", guide, re.S)[1]
    assert shown in command("run", "randomk.py", status=1, cwd=tmp_path)
    checked = command("check", "randomk.py", status=1, cwd=tmp_path)
    assert re.search(r"\n +unsent \+= g.input\n", checked)
