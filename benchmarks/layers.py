"""What measuring each layer's error costs."""

from argparse import Namespace
from statistics import median

import gradhook
import torch

from . import gradients
from .contest import DGC, Contender, Hook, powersgd, take_turns, warm_up
from .report import milliseconds, row, table

HOOKS = [Hook("dense", "dense"), Hook("quantize", "quantize"), powersgd(4), DGC]
DEFAULT_PERIOD = 100


def cost(arguments: Namespace) -> None:
    """A reducer that measures in every step, beside one that never does."""
    torch.set_num_threads(1)
    for model in arguments.models:
        given = gradients.of(model)
        times = ["step, ms", "measured step, ms", "added to a step", "with forward and backward"]
        columns = ["hook", *times, "added bytes"]
        table(f"Measuring layers on {given.title}, every {DEFAULT_PERIOD} steps", *columns)
        for hook in (hook for hook in HOOKS if arguments.hook in hook.title):
            reducers = [
                gradhook.Reducer(given.shapes, hook.name, hook.options, measure_every=every)
                for every in (0, 1)
            ]
            plain, measured = contenders = [Contender(given, each.reduce) for each in reducers]
            warm_up(contenders)
            take_turns(contenders, arguments.rounds)
            pairs = list(zip(plain.steps, measured.steps, strict=True))
            added = [
                median((b - a) / (a + rest) for a, b in pairs) for rest in (0, min(given.seconds))
            ]
            before, after = (
                stats["sent_bytes"] + stats["control_bytes"]
                for stats in (each.stats() for each in reducers)
            )
            shares = (f"{share / DEFAULT_PERIOD:.3%}" for share in (*added, after / before - 1))
            row(hook.title, milliseconds(plain.steps), milliseconds(measured.steps), *shares)
