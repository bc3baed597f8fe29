"""95% confidence intervals from a single run, by the method of batch means.

A request that waits makes the next one wait too, so requests are not independent samples. Long
batches of consecutive requests nearly are, and the spread between them gives the error.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import chain, pairwise
from statistics import stdev
from typing import TypeVar

from msgspec import Struct

from baton.bench.summary import percentile

CONFIDENCE = 0.95
NUM_BATCHES = 6
_T = 2.571  # Student's t for that confidence and that many batches

_Item = TypeVar("_Item")


class Interval(Struct, frozen=True):
    low: float
    high: float | None  # None where the load is too short to set a bound


def cut_batches(items: Sequence[_Item]) -> list[Sequence[_Item]]:
    edges = (len(items) * index // NUM_BATCHES for index in range(NUM_BATCHES + 1))
    return [items[start:end] for start, end in pairwise(edges)]


def margin(batch_means: Sequence[float]) -> float:
    """Half the width of the interval around their mean."""
    return _T * stdev(batch_means) / math.sqrt(NUM_BATCHES)


def count_independent(hits: Sequence[int], counts: Sequence[int]) -> float:
    """The effective sample size of these batches, for the share of hits."""
    total = sum(counts)
    share = sum(hits) / total
    excess = [(h - share * c) * NUM_BATCHES / total for h, c in zip(hits, counts, strict=True)]
    variance = (margin(excess) / _T) ** 2
    return min(total, share * (1 - share) / variance) if variance else total


def count_independent_values(batches: Sequence[list[float]]) -> float:
    """The effective sample size for the share of values up to the median. Each batch is sorted.

    A short load may hold no rare burst at all, and then its tail looks surer than it is. The
    median has values on both sides in every load, so it shows how much they depend on each other.
    """
    if not (ordered := sorted(chain.from_iterable(batches))):
        return math.inf
    return _count_independent_at(batches, percentile(ordered, 50))


def share_interval(
    hits: Sequence[int], counts: Sequence[int], most_independent: float = math.inf
) -> tuple[float, float]:
    num_independent = min(most_independent, count_independent(hits, counts))
    return _wilson(sum(hits) / sum(counts), num_independent)


def percentile_intervals(
    batches: Sequence[list[float]], percents: Sequence[int]
) -> dict[str, Interval]:
    """Woodruff's method: bound the share of values up to a percentile, and look up those ranks."""
    batches = [sorted(batch) for batch in batches]
    ordered, intervals = sorted(chain.from_iterable(batches)), {}
    for percent in percents if ordered else ():
        values = percentile(ordered, 50), percentile(ordered, percent)
        num_independent = min(_count_independent_at(batches, value) for value in values)
        low, high = (
            round(ordered[min(int(share * len(ordered)), len(ordered) - 1)], 3)
            for share in _wilson(percent / 100, num_independent)
        )
        chance_of_none_beyond = (percent / 100) ** num_independent
        is_bounded = chance_of_none_beyond < (1 - CONFIDENCE) / 2
        intervals[f"p{percent}"] = Interval(low, high if is_bounded else None)
    return intervals


def rate_interval(rate: float, amounts: Sequence[float]) -> Interval:
    """`amounts` are what the equal parts of the run's time contributed to the rate."""
    relative = margin(amounts) * NUM_BATCHES / sum(amounts) if any(amounts) else 0.0
    return Interval(rate * max(0.0, 1 - relative), rate * (1 + relative))


def _count_independent_at(batches: Sequence[list[float]], value: float) -> float:
    hits = [bisect_right(batch, value) for batch in batches]
    return count_independent(hits, [len(batch) for batch in batches])


def _wilson(share: float, num_samples: float) -> tuple[float, float]:
    """Unlike a plain margin, Wilson's interval does not shrink to nothing at a share of 0 or 1."""
    weight = _T**2 / num_samples
    middle = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return max(0.0, min(share, middle - reach)), min(1.0, max(share, middle + reach))
