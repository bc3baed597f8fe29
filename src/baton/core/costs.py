"""Learns how long a step takes from what is in it."""

from collections.abc import Iterable
from operator import mul
from typing import NamedTuple

import numpy as np

from baton.core.step import Result, Slice

_MEMORY = 0.999  # what remains of an observation after each later one
_DRIFT_WEIGHT = 0.2
_RIDGE = 1e-6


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
        if s.sampling and not result.tokens:
            continue  # Its sequence had ended, so it was not run.
        own = (len(s.tokens) or 1) + result.num_drafted
        rows += own
        pairs += own * (s.start + (own + 1) // 2)
        context += s.start + own
        logit_rows += len(s.scored) + (s.sampling is not None) + result.num_drafted
        if result.num_drafted > draft_rounds:
            draft_rounds = result.num_drafted
    return Terms(rows, pairs, context, logit_rows, draft_rounds)


class StepCosts:
    """A fit of durations to terms, by least squares on relative errors, with no negative rate.

    The fit remembers about a thousand steps, so that rare shapes count. One factor on top of it
    follows the last few, for a machine whose speed changes with what else it runs.
    """

    def __init__(self) -> None:
        self.most_rows = 0  # in a step so far; far beyond that, the fit is a guess
        self._products = np.zeros((len(Terms._fields),) * 2)
        self._sums = np.zeros(len(Terms._fields))
        self._drift = 1.0
        self._rates: Terms | None = Terms(steps=0)

    @property
    def rates(self) -> Terms:
        if self._rates is None:
            self._rates = self._fit()
        return self._rates

    def predict(self, terms: Terms) -> float:
        return self._drift * float(sum(map(mul, self.rates, terms)))

    def observe(self, terms: Terms, duration_s: float) -> None:
        if not terms.rows or duration_s <= 0:
            return
        if self._rates and (predicted_s := self.predict(terms)):  # Else nobody is asking.
            error = min(max(duration_s / predicted_s, 0.5), 2.0)
            self._drift = min(max(self._drift * error**_DRIFT_WEIGHT, 0.25), 4.0)
        relative = np.array(terms) / duration_s
        self._products = _MEMORY * self._products + relative[:, None] * relative
        self._sums = _MEMORY * self._sums + relative
        self.most_rows = max(self.most_rows, int(terms.rows))
        self._rates = None

    def _fit(self) -> Terms:
        """Terms that no step has told apart yet share the cost equally."""
        scales = np.sqrt(self._products.diagonal())
        rates = np.zeros(len(scales))
        kept = np.flatnonzero(scales > 1e-9)
        while True:
            scale = scales[kept]
            products = self._products[np.ix_(kept, kept)] / scale / scale[:, None]
            fit = np.linalg.solve(products + _RIDGE * np.eye(len(kept)), self._sums[kept] / scale)
            if fit.min() >= 0:
                rates[kept] = fit / scale
                return Terms(*rates.tolist())
            kept = np.delete(kept, fit.argmin())
