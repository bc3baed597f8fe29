"""Looks for a seed that shows a planted fault."""

import re
from itertools import count, islice

import pytest

from baton.sim.scenario import draw_scenario
from baton.sim.simulation import simulate


def assert_caught(pattern, needs=lambda worker: True):
    """`needs` passes over the seeds that have no worker in which the fault could show."""
    seen = set()
    for seed in islice((n for n in count() if any(map(needs, draw_scenario(n).workers))), 300):
        if violation := simulate(seed).violation:
            if re.search(pattern, violation):
                return
            seen.add(violation)
    pytest.fail(f"no seed showed {pattern!r}; there were {sorted(seen)[:5]}")
