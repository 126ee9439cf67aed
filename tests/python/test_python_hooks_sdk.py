"""The SDK for hooks in Python."""

import functools
import hashlib
import json
import logging
import re

import gradhook
import numpy as np
import pytest
import torch
from python_hooks import (
    MEAN,
    command,
    gradients,
)

pytestmark = pytest.mark.usefixtures("first_use")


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
    "x[0, 0].t() + gh.zeros(x.size()).add_(x, alpha=2).sub_(x[0], alpha=0.5)",
    "gh.bucketize(x.round(), gh.tensor([-1.0, 0.0, 0.5]))",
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


@pytest.mark.parametrize(
    "writes",
    [
        "y.flatten()[gh.tensor([0, 7], dtype=gh.int64)] = 0",
        "first, last = y[0], y[-1]; first.zero_(); last += first + 1",
        "view = y.view(-1); y += 1; view *= 3",
        "y.T[1].zero_(); y.squeeze(0)[2].zero_()",
        "for row in y: row /= row.amax()",
        "z = y = y.clone(); z **= 2",
    ],
)
def test_a_write_through_a_view_of_a_formula_changes_it_as_in_pytorch(hook_of, writes):
    x = torch.randn(3, 4, generator=torch.Generator().manual_seed(0), requires_grad=True).bfloat16()
    names = {"gh": torch, "y": x.detach().float() * 2}
    exec(writes, names)
    hook = hook_of(f"y = g.input * 2\n{writes}\ng.output[...] = y")
    np.testing.assert_equal(
        gradhook.simulate(hook, {"x": x[None]}).outputs["x"][0], names["y"].numpy()
    )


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


def test_rotations_and_tables_match_numpy(hook_of):
    hook = hook_of("""
        x, y, key = g.input, g.output, gh.Key(g.name)
        y[0] = x[0].hadamard()
        y[1] = gh.look_up(x[0, :5] * 2, x[1] * 3)
        y[2] = gh.signs(64, key=key)
        y[3, 7:] = gh.signs(57, key=key, position=7)
        assert gh.look_up(x[0, :5], x).shape == x.hadamard().shape == (4, 64)
    """)
    [inputs] = gradients(1, shapes={"w": (4, 64)})
    x, y = inputs["w"][0], gradhook.simulate(hook, inputs).outputs["w"][0]
    sylvester = functools.reduce(np.kron, [[[1, 1], [1, -1]]] * 6)
    np.testing.assert_allclose(y[0], x[0] @ sylvester / 8, atol=1e-5)
    np.testing.assert_equal(y[1], 2 * x[0, (3 * x[1]).clip(0, 4).astype(int)])
    assert set(y[2]) == {-1, 1} and (y[2, 7:] == y[3, 7:]).all()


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
        ("print(f'{g.input.norm():.3f}')", "wait for it with item()"),
        ("gh.look_up([1, 2], g.input)", "make one with gradhook_sdk.tensor"),
        ("y = g.input; [y := y * y for _ in range(40)]; y.eval()", "a part of it first, with eval"),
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
        (
            MEAN.replace("(bucket)", "(bucket, k: list[str] = [])") + " " * 8 + "pass",
            "annotate the",
        ),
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
          ratios: float | list[float] = (1, 0.5), sides=(8, 8)):
    """Has options.

    Args:
        gain: Multiplies
            the mean.
    """

@typed.configure
def configure(k, sides):
    assert [type(side) for side in sides] == [int, int]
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
        ("sides", "list", [8.0, 8.0], ""),
    ]
    assert (shown["name"], shown["summary"]) == ("typed", "Has options.")
    assert shown["version"].startswith("2.1+python.")
    assert shown["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert shown["claims"]["repeats"] and shown["claims"]["first_compressed_step"] == 3
    for options, cause in [
        ({"k": 0}, "`k` must be above 0"),
        ({"how": "c"}, "one of 'a', 'b'"),
        ({"sides": [1, 1.5]}, "must have whole numbers"),
    ]:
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
