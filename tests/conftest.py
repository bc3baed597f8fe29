import os
import shutil
from contextlib import AsyncExitStack
from unittest import mock

import pytest

from baton.runner import weight_cache
from tests.servers import Servers
from tests.tiny import write_checkpoint


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=16384)


@pytest.fixture
async def servers(tiny_model):
    async with AsyncExitStack() as stack:
        servers = Servers(stack, tiny_model)
        yield servers
        assert [d.exited.result() for d in servers.drivers if d.exited.done()] == []


@pytest.fixture(autouse=True, scope="session")
def _no_ambient_settings(tmp_path_factory):
    for name in [name for name in os.environ if name.startswith("BATON_")]:
        del os.environ[name]
    folder = tmp_path_factory.mktemp("weight-cache")
    os.environ["BATON_WEIGHT_CACHE_DIR"] = str(folder)  # for the processes that tests start
    with mock.patch.object(weight_cache, "default_folder", lambda: folder):
        yield
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def _nixl_on_loopback(monkeypatch):
    """Through shared memory, a transfer would never be in flight."""
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCX_TLS", "tcp")


def pytest_collection_modifyitems(items):
    """The longest go first, so that no core is left to finish one alone."""
    items.sort(key=lambda item: item.path.parent.name != "processes")
