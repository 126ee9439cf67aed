"""Under one optimizer, finds each link's best settings and their times, in few runs."""

import dataclasses
import math
import statistics

import torch
from gradhook._quality._models import LanguageModel
from gradhook._quality._runs import Run
from gradhook._quality._sizes import SIZES
from gradhook._quality._training import dense_link_bytes

from ..links import UNLIMITED, Link
from .candidates import AUTOMATIC, EXACT, LINKS, side_of
from .measuring import LIVE, LOSS, TIMING, Measurement
from .results import Key, Results
from .steps_needed import Losses, Steps, slope_near, steps_needed

# A first run this much longer than the exact mean's settles most methods that lose little.
FIRST_GUESS = 1.08
# A timing stops by the clock, so this only shapes its schedule.
TIMING_STEPS = 1000


class Study:
    def __init__(self, results: Results, exact: Run, seeds: list[int], cap: float) -> None:
        """`exact` is the exact mean's run on the tuning seed, and `seeds` are those to report."""
        self.results, self.exact, self.seeds = results, exact, seeds
        self.cap = round(cap * exact.steps)

    def key(self, kind: str, method: str, link: Link, seed: int, steps: int) -> Key:
        run = dataclasses.replace(self.exact, method=method, seed=seed, steps=steps)
        return Key(kind, run, link)

    def reference(self, seed: int) -> Measurement:
        """DDP without a limit. Its loss is the target, and its time the unit."""
        return self.results.get(self.key(LIVE, EXACT, UNLIMITED, seed, self.exact.steps))

    def exact_slope(self) -> float:
        seed, steps = self.exact.seed, self.exact.steps
        target = self.reference(seed).loss
        half = self.results.get(self.key(LIVE, EXACT, UNLIMITED, seed, steps // 2))
        if not half.loss > target:
            raise ValueError(f"the exact mean is no better after {steps} steps than after half")
        return (half.loss - target) / math.log(steps / (steps // 2))

    def link(self, name: str) -> Link:
        if not (slowness := LINKS[name]):
            return UNLIMITED
        with torch.device("meta"):
            dense = dense_link_bytes(LanguageModel(SIZES[self.exact.size]), self.exact.ranks)
        seconds = slowness.times * self.reference(self.exact.seed).step_seconds
        return Link.carrying(dense, self.exact.ranks, seconds, slowness.round_trip)

    def source(self, method: str, link: Link) -> tuple[str, str, Link]:
        """The runs that give a method's loss. Only an automatic one's depends on the link."""
        if side_of(method) == AUTOMATIC:
            return LIVE, method, link
        return LIVE if method == EXACT else LOSS, method, UNLIMITED

    def is_live(self, method: str, link: Link) -> bool:
        return self.source(method, link) == (LIVE, method, link)

    def first_seed(self, method: str) -> int:
        """An automatic method has nothing to tune."""
        return self.seeds[0] if side_of(method) == AUTOMATIC else self.exact.seed

    def runs(self, method: str, link: Link, seed: int) -> dict[int, Measurement]:
        source = self.source(method, link)
        known = self.results.known.items()
        return {k.run.steps: m for k, m in known if k == self.key(*source, seed, k.run.steps)}

    def losses(self, method: str, link: Link, seed: int) -> Losses:
        return {steps: run.loss for steps, run in self.runs(method, link, seed).items()}

    def steps(self, method: str, link: Link, seed: int) -> Steps:
        """By the runs so far."""
        target, first = self.reference(seed).loss, self.first_seed(method)
        if losses := self.losses(method, link, seed):
            slope = (
                slope_near(losses, target)
                or slope_near(self.losses(method, link, first), self.reference(first).loss)
                or self.exact_slope()
            )
            return steps_needed(losses, target, slope, self.cap)
        guess = self.exact.steps * (1 if link == UNLIMITED else FIRST_GUESS)
        if seed != first and (tuned := self.steps(method, link, first)).is_settled:
            guess = tuned.count
        return Steps(self.exact.steps, next_run=max(1, min(round(guess), self.cap)))

    def timing(self, method: str, link: Link) -> Measurement:
        return self.results.get(self.key(TIMING, method, link, self.exact.seed, TIMING_STEPS))

    def pace(self, method: str, link: Link, seed: int, steps: float) -> tuple[float, Measurement]:
        """The seconds for so many steps, and the measurement that they come from."""
        if not self.is_live(method, link):
            timing = self.timing(method, link)
            return steps * timing.step_seconds, timing
        runs = self.runs(method, link, seed)
        nearest = min(runs, key=lambda length: abs(length - steps))
        return runs[nearest].seconds + (steps - nearest) * runs[nearest].step_seconds, runs[nearest]

    def promise(self, method: str, link: Link) -> float:
        """Its seconds to the target on its first seed, or at best if that isn't settled."""
        seed = self.first_seed(method)
        if self.is_live(method, link) and not self.runs(method, link, seed):
            return 0.0
        return self.pace(method, link, seed, self.steps(method, link, seed).count)[0]

    def run_next(self, method: str, link: Link, seed: int) -> bool:
        """False if there is nothing more to learn."""
        if steps := self.steps(method, link, seed).next_run:
            self.results.get(self.key(*self.source(method, link), seed, steps))
        return bool(steps)

    def most_promising(self, methods: list[str], link: Link) -> str:
        if len(methods) == 1:
            return methods[0]
        return min(methods, key=lambda method: self.promise(method, link))

    def race(self, methods: list[str], link: Link) -> None:
        """Trains whichever could still be the fastest until one is, and then it on all seeds."""
        while True:
            best = self.most_promising(methods, link)
            if not self.run_next(best, link, self.first_seed(best)):
                break
        if self.steps(best, link, self.first_seed(best)).is_settled:
            for seed in self.seeds:
                while self.run_next(best, link, seed):
                    pass

    def unit_seconds(self) -> float:
        return statistics.fmean(self.reference(seed).seconds for seed in self.seeds)
