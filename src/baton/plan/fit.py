"""Fits a worker's costs to the steps that it ran."""

import math

import numpy as np

from baton.core.engine.costs import Terms, fit_rates
from baton.plan.profile import Costs

_BENDS = (1, 4, 16, 64, 256, 1024)  # the row counts at which the cost of one more row may change
_LEAST_STEP_S = 1e-6
_NUM_PASSES = 4


def fit_costs(steps: list[tuple[Terms, float]]) -> Costs:
    """Least squares on relative errors, since short steps matter to a plan as much as long ones."""
    most_rows = max(terms.rows for terms, _ in steps)
    # The last rate holds for all larger steps, so it must rest on more than a few rows.
    bends = [rows for rows in _BENDS if 2 * rows <= most_rows] or [1]
    features = np.array([_features(terms, bends) for terms, _ in steps])
    seconds = np.array([duration_s for _, duration_s in steps])
    # Errors are relative to the prediction. Relative to the measurement, they would favour the fast
    # steps and make the costs too low.
    expected = seconds
    for _ in range(_NUM_PASSES):
        scaled = features / expected[:, None]
        rates = fit_rates(scaled.T @ scaled, scaled.T @ (seconds / expected))
        expected = np.maximum(features @ rates, _LEAST_STEP_S)
    step_s, pair_s, context_s, logit_row_s, *row_s = (float(f"{rate:.4g}") for rate in rates)
    return Costs(
        step_s=max(step_s, _LEAST_STEP_S),
        row_s=list(zip(bends, row_s, strict=True)),
        pair_s=pair_s,
        context_s=context_s,
        logit_row_s=logit_row_s,
    )


def _features(terms: Terms, bends: list[int]) -> list[float]:
    ranges = zip(bends, [*bends[1:], math.inf], strict=True)
    rows = [max(0, min(terms.rows, end) - start) for start, end in ranges]
    return [1, terms.pairs, terms.context, terms.logit_rows, *rows]
