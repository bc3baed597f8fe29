"""Learns how long a step takes from what is in it."""

import math
from collections import deque
from collections.abc import Collection, Iterable
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from baton.core.protocol.step import Result, Slice, Token

FIRST_ROWS = 16
"""A step may have this many rows before anything is known of their cost."""

_MEMORY = 0.999  # what remains of an observation after each later one
_DRIFT_WEIGHT = 0.2
_RIDGE = 1e-6
_NUM_RECENT = 4096
_SAMPLED, _UNSAMPLED = Result((Token(0),)), Result()


class Terms(NamedTuple):
    """What a step is made of, or the seconds that one of each takes."""

    rows: float = 0  # through the matrix products
    pairs: float = 0  # of a row and a position that it attends to
    context: float = 0  # positions whose KV is read
    logit_rows: float = 0
    draft_rounds: float = 0  # passes through a draft model
    steps: float = 1


def terms_of(slices: Iterable[Slice], results: Iterable[Result]) -> Terms:
    rows = pairs = context = logit_rows = draft_rounds = 0
    for s, result in zip(slices, results, strict=True):
        is_left_out = s.samples and not result.tokens  # Its last row was deferred or not needed.
        if not (own := s.num_tokens - is_left_out + result.num_drafted):
            continue
        rows += own
        pairs += own * (s.start + (own + 1) // 2)
        context += s.start + own
        logit_rows += s.num_prompt_logprobs + bool(result.tokens) + result.num_drafted
        if result.num_drafted > draft_rounds:
            draft_rounds = result.num_drafted
    return Terms(rows, pairs, context, logit_rows, draft_rounds)


def expect_terms(slices: Collection[Slice], *, with_drafts: bool) -> Terms:
    """The terms of a step that has yet to run, with all of its drafts or with none."""
    results = [_SAMPLED if s.samples else _UNSAMPLED for s in slices]
    if with_drafts:
        results = [Result(r.tokens, s.num_drafts) for s, r in zip(slices, results, strict=True)]
    return terms_of(slices, results)


class StepCosts:
    """A fit of durations to terms, by least squares on relative errors, with no negative rate.

    The fit remembers about a thousand steps, so that rare shapes count. One factor on top of it
    follows the last few, for a machine whose speed changes with what else it runs. Where workers
    share cores, the seconds are those that a step takes with all of them.
    """

    def __init__(self) -> None:
        self.most_rows = 0  # the most rows in a step so far; far beyond that, the fit is a guess
        self.recent: deque[tuple[Terms, float, float]] = deque(maxlen=_NUM_RECENT)  # as observed
        self._products = np.zeros((len(Terms._fields), len(Terms._fields)))
        self._sums = np.zeros(len(Terms._fields))
        self._drift = 1.0
        self._rates: Terms | None = Terms(steps=0)

    @property
    def rates(self) -> Terms:
        if self._rates is None:
            self._rates = Terms(*fit_rates(self._products, self._sums))
        return self._rates

    @property
    def is_known(self) -> bool:
        return bool(self.recent)

    def predict(self, terms: Terms) -> float:
        return self._drift * float(sum(map(mul, self.rates, terms)))

    def largest_step_within(self, seconds: float) -> Terms:
        """The most rows, pairs and context with which a step's model work ends in time.

        This needs no fit, which could be wrong for a new shape: a step with at most k times the
        terms of the last one takes at most k times as long.
        """
        if not self.recent:
            return Terms(FIRST_ROWS, math.inf, math.inf)
        last, duration_s, core_share = self.recent[-1]
        factor = seconds / (duration_s * core_share)
        return Terms(factor * last.rows, factor * last.pairs, factor * last.context)

    def observe(self, terms: Terms, duration_s: float, core_share: float = 1.0) -> None:
        if not terms.rows or duration_s <= 0:
            return
        self.recent.append((terms, duration_s, core_share))
        duration_s *= core_share
        # A fit takes time, so the drift is tracked only while the batcher asks for predictions.
        if self._rates and (predicted_s := self.predict(terms)):
            error = min(max(duration_s / predicted_s, 0.5), 2.0)
            self._drift = min(max(self._drift * error**_DRIFT_WEIGHT, 0.25), 4.0)
        relative = np.array(terms) / duration_s
        self._products = _MEMORY * self._products + relative * relative[:, None]
        self._sums = _MEMORY * self._sums + relative
        self.most_rows = max(self.most_rows, int(terms.rows))
        self._rates = None


def fit_rates(products: NDArray[np.float64], sums: NDArray[np.float64]) -> list[float]:
    """Solve the normal equations, dropping terms until no rate is negative.

    Terms that no step has told apart yet share the cost equally.
    """
    squares = products.diagonal()
    kept, ridged = np.flatnonzero(squares > 1e-18), products + _RIDGE * np.diag(squares)
    while True:
        rates = np.zeros(len(sums))
        rates[kept] = np.linalg.solve(ridged[kept][:, kept], sums[kept])
        if rates.min() >= 0:
            return list(rates.tolist())
        kept = kept[kept != np.argmin(rates * np.sqrt(squares))]
