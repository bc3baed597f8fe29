"""One split's figures, with the sampling error of each."""

import math
from collections.abc import Callable, Sequence
from statistics import fmean

from msgspec import Struct
from msgspec.structs import asdict

from baton.bench.results import Run, Sample
from baton.bench.summary import LATENCIES, is_good, latencies_ms
from baton.plan.intervals import (
    NUM_BATCHES,
    Interval,
    count_independent_values,
    cut_batches,
    margin,
    percentile_intervals,
    rate_interval,
    share_interval,
)
from baton.plan.trial import Figures, Question, Split, Trial, figures_of

LEAST_REQUESTS = 5 * NUM_BATCHES  # With fewer, a plan gives no intervals.
_NEAR = 0.5  # A latency above this share of its target could miss the target in a burst.


class Intervals(Struct, kw_only=True):
    """A confidence interval for each field of `Figures` with the same name."""

    request_goodput: Interval
    attainment: Interval
    failed: Interval
    output_throughput: Interval
    latency_ms: dict[str, dict[str, Interval]]


class Estimate(Figures, kw_only=True):
    intervals: Intervals | None  # A split that falls behind has no steady figures to bound.
    batch_goodputs: list[float]  # Every split sees the same requests, so these compare in pairs.

    @property
    def share(self) -> float:
        return self.attainment or 0.0

    def serves(self, share: float) -> bool:
        return not self.falls_behind and self.share >= share - 1e-12

    def surely_serves(self, share: float) -> bool:
        return self.intervals is not None and self.intervals.attainment.low >= share


def estimate(question: Question, split: Split) -> Estimate:
    """Simulates the split once, and gives its figures with their confidence intervals."""
    run = Trial(question, split).play()
    result = Estimate(**asdict(figures_of(question, run)), intervals=None, batch_goodputs=[])
    if not result.falls_behind and len(run.requests) >= LEAST_REQUESTS:
        _add_intervals(result, run, question.span_s)
    return result


def goodput_lead(one: Estimate, other: Estimate) -> Interval | None:
    """By how many requests a second `one` is ahead. Paired batches cancel shared noise."""
    if not (one.batch_goodputs and other.batch_goodputs):
        return None
    pairs = zip(one.batch_goodputs, other.batch_goodputs, strict=True)
    lead, error = one.goodput - other.goodput, margin([a - b for a, b in pairs])
    return Interval(lead - error, lead + error)


def _add_intervals(result: Estimate, run: Run, span_s: float) -> None:
    """`span_s` is that of the load's schedule, or 0 if the workers' own pace sets the rate."""
    total = len(run.requests)
    batches = cut_batches(sorted(run.requests, key=lambda sample: sample.sent_s))
    good = [[is_good(sample, run.targets_ms) for sample in batch] for batch in batches]
    counts = [len(batch) for batch in batches]
    served = [[sample for sample in batch if not sample.error] for batch in batches]
    most_independent = _count_independent_near_targets(served, run.targets_ms)
    low, high = share_interval([sum(batch) for batch in good], counts, most_independent)
    failed = share_interval([sum(bool(s.error) for s in batch) for batch in batches], counts)

    good_in_time = _count_in_time(run, span_s, lambda sample: is_good(sample, run.targets_ms))
    rate = total / (span_s or run.duration_s)
    if span_s:
        result.batch_goodputs = [rate * fmean(batch) for batch in good]
    else:
        result.batch_goodputs = [rate * count * NUM_BATCHES / total for count in good_in_time]
    goodput = rate_interval(result.goodput, good_in_time)
    tokens = _count_in_time(run, span_s, lambda sample: 0 if sample.error else sample.output_tokens)
    result.intervals = Intervals(
        request_goodput=Interval(min(goodput.low, rate * low), max(goodput.high or 0, rate * high)),
        attainment=Interval(low, high),
        failed=Interval(*(round(total * share) for share in failed)),
        output_throughput=rate_interval(result.output_throughput, tokens),
        latency_ms={
            name: percentile_intervals(
                [[ms for sample in batch for ms in latencies_ms(sample, name)] for batch in served],
                (50, 90, 99),
            )
            for name in LATENCIES
        },
    )


def _count_independent_near_targets(
    batches: Sequence[list[Sample]], targets_ms: dict[str, float]
) -> float:
    """The fewest independent samples among the latencies that come near their targets."""
    fewest = math.inf
    for name, target_ms in targets_ms.items():
        worst = [sorted(max(latencies_ms(s, name), default=0) for s in batch) for batch in batches]
        if any(batch[-1] > _NEAR * target_ms for batch in worst if batch):
            fewest = min(fewest, count_independent_values(worst))
    return fewest


def _count_in_time(run: Run, span_s: float, amount: Callable[[Sample], float]) -> list[float]:
    """Sums over equal parts of the time. A request counts when it is due, or else when it ends."""
    start_s = min(sample.sent_s for sample in run.requests)
    sums = [0.0] * NUM_BATCHES
    for sample in run.requests:
        took_s = sample.chunks_ms[-1] / 1000 if sample.chunks_ms and not span_s else 0.0
        part = (sample.sent_s + took_s - start_s) / (span_s or run.duration_s)
        sums[min(int(part * NUM_BATCHES), NUM_BATCHES - 1)] += amount(sample)
    return sums
