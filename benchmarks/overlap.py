"""What a round of `LocalSGD` waits on a slow link, with and without overlap."""

import itertools
import time
from argparse import Namespace
from collections.abc import Iterator

import gradhook
import torch
import torch.distributed as dist

from . import namespaces
from .models import LanguageModel
from .quality import text
from .quality.sizes import SIZES
from .report import milliseconds, ratios, row, spread, table

RANKS, MEGABITS = 2, 20
EVERY, OVERLAP = 100, 80
HOOKS = ["dense", "quantize"]


def waits(arguments: Namespace) -> None:
    namespaces.run_on_loopback("overlap", take_turns, RANKS, arguments.rounds)


def timed_rounds(hook: str, overlap: int) -> Iterator[list[float]]:
    """The slowest rank's seconds in `LocalSGD.step`, and in all, for each `EVERY` steps."""
    size = SIZES["small"]
    torch.manual_seed(0)
    model = LanguageModel(size)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    sync = gradhook.LocalSGD(model, optimizer, hook, every=EVERY, overlap=overlap)
    batches = text.batches(text.read().training, size, 0, dist.get_rank(), RANKS)
    # After the first few steps, each turn holds a whole exchange, and leaves the link idle.
    for steps in itertools.chain([OVERLAP], itertools.repeat(EVERY)):
        started, waited = time.perf_counter(), 0.0
        for batch in itertools.islice(batches, steps):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
            called = time.perf_counter()
            sync.step()
            waited += time.perf_counter() - called
        slowest = torch.tensor([waited, time.perf_counter() - started])
        dist.all_reduce(slowest, dist.ReduceOp.MAX)
        yield slowest.tolist()


def take_turns(rounds: int) -> None:
    if dist.get_rank() == 0:
        namespaces.limit_loopback(f"{MEGABITS}mbit", burst="80kb")
        title = f"Rounds of {EVERY} steps on {RANKS} ranks at {MEGABITS} Mbit/s"
        kinds = ["ms", f"ms with overlap={OVERLAP}", "ratio"]
        table(title, "hook", *(f"{part}, {kind}" for part in ["wait", "round"] for kind in kinds))
    for hook in HOOKS:
        turns = zip(timed_rounds(hook, 0), timed_rounds(hook, OVERLAP), strict=True)
        by_round, cells = torch.tensor([*itertools.islice(turns, 1, 1 + rounds)]), []
        # First the waits, and then the whole rounds.
        for plain, overlapped in by_round.permute(2, 1, 0).tolist():
            shares = spread(ratios(overlapped, plain), 3)
            cells += [milliseconds(plain), milliseconds(overlapped), shares]
        if dist.get_rank() == 0:
            row(hook, *cells)
