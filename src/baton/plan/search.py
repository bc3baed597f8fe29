"""Tries every split, and finds the best."""

import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

from baton.bench.summary import Summary
from baton.bench.workloads import Request
from baton.plan.trial import Figures, Question, Split, shape_of, try_split
from baton.sim.parallel import simulate_each

_TIE = 0.99  # Goodputs within this factor count as equal.

# The effort of a simulation is counted, not timed, so that a plan is the same on every machine.
# Its unit is about a millisecond.
_EFFORT_OF_SCREENING = 25_000  # for all splits together
_EFFORT_OF_CLIMB = 6_500  # for each split
_EFFORT_OF_REQUEST, _EFFORT_OF_CHUNK, _EFFORT_OF_TOKEN, _EFFORT_OF_OUTPUT = 1.4, 0.15, 2e-4, 3e-3
_LEAST_REQUESTS = 100
_FEW_SPLITS = 4
_MOST_CLIMBED = 10


@dataclass(frozen=True)
class Round:
    question: Question
    results: dict[Split, Figures]

    @property
    def ranked(self) -> list[Split]:
        """The best first. Among equals, that is the one with the most room under the targets."""
        keeping_up = [figures for figures in self.results.values() if not figures.falls_behind]
        best = max((figures.goodput for figures in keeping_up), default=0)

        def key(split: Split) -> tuple[bool, float, float]:
            figures = self.results[split]
            if figures.falls_behind:  # In time it would meet no target.
                return True, -figures.request_throughput, 0
            strain = _strain(figures, self.question.targets_ms)
            return False, -min(figures.goodput, _TIE * best), strain

        return sorted(self.results, key=key)

    @property
    def best_with_prefill(self) -> Split:
        return next(split for split in self.ranked if split.num_prefill)


def search(
    question: Question, num_workers: int, num_processes: int | None, *, is_exhaustive: bool
) -> Iterator[Round]:
    """One round, or up to three for a long load. The last is on all of it, and decides."""
    splits = [Split(count, num_workers - count) for count in range(num_workers)]
    is_few = is_exhaustive or len(splits) <= _FEW_SPLITS
    short = None if is_few else _cut_stretch(question, _EFFORT_OF_SCREENING / len(splits))
    if short is None:
        yield _play(question, splits, num_processes)
        return
    yield (screened := _play(short, splits, num_processes))
    longer = _cut_stretch(question, max(_EFFORT_OF_CLIMB, 3 * _EFFORT_OF_SCREENING / len(splits)))
    yield (climbed := _climb(longer or question, screened.best_with_prefill, num_processes))
    if longer:
        yield _play(question, [splits[0], climbed.best_with_prefill], num_processes)


def _climb(question: Question, start: Split, num_processes: int | None) -> Round:
    """Try the best split's surroundings, ever closer. A short stretch can point far from it."""
    total = sum(start)
    round, counts = Round(question, {}), [0, start.num_prefill]
    while counts and len(round.results) < _MOST_CLIMBED:
        tried = _play(question, [Split(count, total - count) for count in counts], num_processes)
        round = Round(question, dict(sorted((round.results | tried.results).items())))
        known = [split.num_prefill for split in round.results] + [total]
        best, stride = round.best_with_prefill.num_prefill, max(1, total // 8)
        below, above = known[known.index(best) - 1], known[known.index(best) + 1]
        steps = (-min((best - below) // 2, stride), min((above - best) // 2, stride))
        counts = [best + step for step in steps if step]
    return round


def _play(question: Question, splits: list[Split], num_processes: int | None) -> Round:
    with simulate_each(partial(_try_uncollected, question), splits, num_processes) as summaries:
        return Round(question, dict(zip(splits, summaries, strict=True)))


def _try_uncollected(question: Question, split: Split) -> Figures:
    """Each full collection would walk through every token of every open request."""
    gc.set_threshold(200_000)
    try:
        return try_split(question, split)
    finally:
        gc.collect()


def _cut_stretch(question: Question, effort: float) -> Question | None:
    """The busiest requests in a row that take about this effort. None if that is most of them."""
    requests, chunk = question.lane.requests, question.profile.prefill.max_num_batched_tokens
    efforts = [0.0, *accumulate(_effort(request, chunk) for request in requests)]
    count = max(_LEAST_REQUESTS, int(len(requests) * effort / efforts[-1]))
    if count > 0.75 * len(requests):
        return None
    tokens = [0, *accumulate(shape_of(r).length + r.output_len for r in requests)]

    def token_rate(first: int) -> float:
        span_s = requests[first + count - 1].at_s - requests[first].at_s
        return (tokens[first + count] - tokens[first]) / span_s if span_s else math.inf

    first = max(range(len(requests) - count + 1), key=token_rate)
    start_s = requests[first].at_s
    kept = [replace(r, at_s=r.at_s - start_s) for r in requests[first : first + count]]
    return replace(question, lane=replace(question.lane, requests=kept))


def _effort(request: Request, chunk: int) -> float:
    length = shape_of(request).length
    for_prompt = length * (_EFFORT_OF_TOKEN + _EFFORT_OF_CHUNK / chunk)
    return _EFFORT_OF_REQUEST + for_prompt + request.output_len * _EFFORT_OF_OUTPUT


def _strain(summary: Summary, targets_ms: dict[str, float]) -> float:
    """The largest share of a target that a p99 takes. One on `itl` is for the longest gap."""
    shares = [
        (spread.max if name == "itl" else spread.p99) / max(target, 1e-9)
        for name, target in targets_ms.items()
        if (spread := summary.latency_ms[name])
    ]
    return max(shares, default=math.inf)
