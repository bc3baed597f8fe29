import pytest

from baton.kernels.cpu import _native


@pytest.fixture(params=[True, False], ids=["streams apart", "one stream"])
def each_layout(request, monkeypatch):
    """A processor uses only one of the two."""
    monkeypatch.setattr(_native, "likes_streams_apart", lambda: request.param)
