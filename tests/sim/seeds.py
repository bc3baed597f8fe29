"""Looks for a seed that shows a planted fault."""

import re
from itertools import chain, count, islice

import pytest

from baton.sim.scenario import draw_scenario
from baton.sim.simulation import simulate


def assert_caught(pattern, needs=lambda worker: True, where=lambda scenario: True, hint=None):
    """`needs` and `where` pass over the seeds in which the fault could not show.

    `hint` is a seed that has shown the fault. It only saves time, so it may be out of date.
    """
    seen, scenarios = set(), map(draw_scenario, count())
    seeds = islice((s.seed for s in scenarios if where(s) and any(map(needs, s.workers))), 300)
    for seed in seeds if hint is None else chain([hint], seeds):
        if violation := simulate(seed).violation:
            if re.search(pattern, violation):
                return
            seen.add(violation)
    pytest.fail(f"no seed showed {pattern!r}; there were {sorted(seen)[:5]}")
