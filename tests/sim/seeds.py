"""Looks for a seed that shows a planted fault."""

import re

import pytest

from baton.sim.simulation import simulate


def assert_caught(pattern):
    seen = set()
    for seed in range(300):
        if violation := simulate(seed).violation:
            if re.search(pattern, violation):
                return
            seen.add(violation)
    pytest.fail(f"no seed showed {pattern!r}; there were {sorted(seen)[:5]}")
