"""A plugin that pytest loads before anything imports torch."""

import gc
import os

import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # Spinning threads starve the other tests.
gc.disable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop():
    """Each full collection would otherwise walk all the objects that the imports have made."""
    gc.freeze()
    gc.set_threshold(50_000)
    gc.enable()
