"""Looks for a seed that shows a planted fault."""

import re
from itertools import count, islice

import pytest

from baton.sim.scenario import draw_scenario
from baton.sim.simulation import simulate


def assert_caught(pattern, needs=lambda worker: True, where=lambda scenario: True):
    """`needs` and `where` pass over the seeds in which the fault could not show."""
    seen, scenarios = set(), map(draw_scenario, count())
    for seed in islice((s.seed for s in scenarios if where(s) and any(map(needs, s.workers))), 300):
        if violation := simulate(seed).violation:
            if re.search(pattern, violation):
                return
            seen.add(violation)
    pytest.fail(f"no seed showed {pattern!r}; there were {sorted(seen)[:5]}")
