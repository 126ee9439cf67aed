"""How a step grows with the model, and shrinks with threads."""

import math
import statistics
import subprocess
from argparse import Namespace

from . import REPOSITORY, Shapes, gradients, memory
from .contest import HEADLINE, Contender, powersgd, take_turns, warm_up
from .gradients import Gradients
from .report import milliseconds, ratio, ratios, row, spread, table


def layers(count: int, shape: tuple[int, int]) -> Gradients:
    """Tensors of one shape, filled with ResNet-50's gradients over and over."""
    length = count * math.prod(shape)
    batches = [
        batch.repeat(math.ceil(length / len(batch)))[:length]
        for batch in gradients.of("resnet50").batches
    ]
    shapes: Shapes = {f"layer{index}": shape for index in range(count)}
    return Gradients(f"{count:,} of {shape[0]:,} x {shape[1]:,}", shapes, batches)


def sizes(arguments: Namespace) -> None:
    table(
        "Ten times the elements, and ten times the tensors",
        *("hook", "tensors", "step, ms", "ns per element", "time", "memory, MB", "memory"),
    )
    for pair in [
        [layers(16, (1024, 1024)), layers(16, (10240, 1024))],
        [layers(1000, (32, 32)), layers(10000, (32, 32))],
    ]:
        for hook in HEADLINE:
            if arguments.hook not in hook.title:
                continue
            both = [Contender(model, hook.reducer(model.shapes).reduce) for model in pair]
            warm_up(both)
            take_turns(both, arguments.rounds)
            peaks = [use.peak for use in memory.follow([(hook, m.shapes, 5) for m in pair])]
            for model, contender, peak in zip(pair, both, peaks, strict=True):
                row(
                    hook.title,
                    model.title,
                    milliseconds(contender.steps),
                    f"{1e9 * statistics.median(contender.steps) / len(model.batches[0]):.2f}",
                    f"x {ratio(contender.steps, both[0].steps)}",
                    f"{peak / 1e6:.0f}",
                    f"x {peak / peaks[0]:.2f}",
                )


def threads(arguments: Namespace) -> None:
    table("Two threads against one", "model", "hook", "one, ms", "two, ms", "times faster")
    for model in map(gradients.of, arguments.models):
        for hook in [*HEADLINE, powersgd(32)]:
            if arguments.hook not in hook.title:
                continue
            one, two = (Contender(model, hook.reducer(model.shapes, n).reduce) for n in (1, 2))
            warm_up([one, two])
            take_turns([one, two], arguments.rounds)
            times = [milliseconds(contender.steps) for contender in (one, two)]
            row(model.title, hook.title, *times, spread(ratios(one.steps, two.steps), 2))


def ranks(_: Namespace) -> None:
    """Python has no access to this transport, whose ranks are threads."""
    print("\n### An all-reduce on the local transport\n", flush=True)
    subprocess.run(["cargo", "bench", "--quiet", "--bench", "ranks"], cwd=REPOSITORY, check=True)
