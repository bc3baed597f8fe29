import pytest

from baton.core.engine import engine


@pytest.fixture
def plant(monkeypatch):
    def plant(owner, name):
        """The decorated function replaces a method, and gets the original as its first argument."""

        def install(fault):
            original = getattr(owner, name)
            monkeypatch.setattr(owner, name, lambda *a, **k: fault(original, *a, **k))

        return install

    return plant


@pytest.fixture
def without_audit(monkeypatch):
    """For faults that the simulator should catch from outside, had the audit missed them."""
    monkeypatch.setattr(engine, "audit", lambda *parts: [])
