"""Plays several splits on one load, and ranks them."""

import gc
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from baton.bench.summary import Summary
from baton.plan.estimate import Estimate, estimate
from baton.plan.trial import Question, Split
from baton.sim.parallel import simulate_each

_TIE = 0.99  # Goodputs within this factor count as equal.


@dataclass(frozen=True)
class Round:
    """Splits of one number of workers."""

    question: Question
    results: dict[Split, Estimate]
    needed_share: float = 0.0  # A split with fewer requests within the targets ranks lower.
    is_screening: bool = False  # Its stretch of the load is too short to tell splits apart.

    @property
    def ranked(self) -> list[Split]:
        """The best first. Ties go to the split with the most room under the targets."""
        serving = [own for own in self.results.values() if own.serves(self.needed_share)]
        best = max((figures.goodput for figures in serving), default=0)

        def key(split: Split) -> tuple[int, float, float]:
            figures = self.results[split]
            if figures.falls_behind:  # Under a longer load, it would meet no target.
                return 2, -figures.request_throughput, 0
            strain = _strain(figures, self.question.targets_ms)
            if not figures.serves(self.needed_share):
                return 1, -figures.share, strain
            return 0, -min(figures.goodput, _TIE * best), strain

        return sorted(self.results, key=key)

    @property
    def best(self) -> Split:
        return self.ranked[0]

    @property
    def best_figures(self) -> Estimate:
        return self.results[self.best]

    @property
    def best_with_prefill(self) -> Split:
        return next(split for split in self.ranked if split.num_prefill)

    def with_results(self, results: dict[Split, Estimate]) -> "Round":
        return replace(self, results=dict(sorted((self.results | results).items())))

    def next_splits(self, stride: int) -> list[Split]:
        """An untried split on each side of the best, at most halfway to the next tried one."""
        best, total = self.best_with_prefill.num_prefill, sum(self.best)
        known = sorted({0, total, *(split.num_prefill for split in self.results)})
        below, above = known[known.index(best) - 1], known[known.index(best) + 1]
        steps = (-min((best - below) // 2, stride), min((above - best) // 2, stride))
        return [Split(best + step, total - best - step) for step in steps if step]


def play(
    question: Question, splits: list[Split], num_processes: int | None
) -> dict[Split, Estimate]:
    results = play_each([(question, split) for split in splits], num_processes)
    return dict(zip(splits, results, strict=True))


def play_each(cases: Sequence[tuple[Question, Split]], num_processes: int | None) -> list[Estimate]:
    if not cases:
        return []
    work = partial(_estimate_uncollected, cases)
    with simulate_each(work, range(len(cases)), num_processes) as results:
        return list(results)


def _estimate_uncollected(cases: Sequence[tuple[Question, Split]], index: int) -> Estimate:
    """Collects garbage rarely, since a full collection walks every token of every open request."""
    gc.set_threshold(200_000)
    try:
        return estimate(*cases[index])
    finally:
        gc.collect()


def _strain(summary: Summary, targets_ms: dict[str, float]) -> float:
    """The largest share of a target that a p99 takes. For `itl`, the longest gap counts."""
    shares = [
        (spread.max if name == "itl" else spread.p99) / max(target, 1e-9)
        for name, target in targets_ms.items()
        if (spread := summary.latency_ms[name])
    ]
    return max(shares, default=math.inf)
