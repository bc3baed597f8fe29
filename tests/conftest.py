import os
import shutil
import subprocess
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from baton.launch import local_ranks
from baton.runner import weight_cache
from tests import forks
from tests.servers import open_servers
from tests.tiny import write_checkpoint

torch.set_num_threads(1)  # The tensors are tiny, and the other cores run other tests.


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), max_position_embeddings=16384)


@pytest.fixture
async def servers(tiny_model):
    async with open_servers(tiny_model) as servers:
        yield servers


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
def _few_cached_weights(_no_ambient_settings):
    """Each write to the cache lists all its files, and the tests write thousands of tiny ones."""
    files = list(weight_cache.default_folder().glob("*.packed"))
    for file in files if len(files) > 50 else ():
        if file.stat().st_size < 10 << 20:
            file.unlink()


@pytest.fixture(autouse=True, scope="session")
def _forked_ranks():
    """For workers in this process. Those of `tests.commands` start their ranks as usual."""
    forking = SimpleNamespace(Popen=forks.popen, PIPE=subprocess.PIPE)
    with mock.patch.object(local_ranks, "subprocess", forking):
        yield


@pytest.fixture(autouse=True)
def _nixl_on_loopback(monkeypatch):
    """Through shared memory, a transfer would never be in flight."""
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    monkeypatch.setenv("UCX_TLS", "tcp")


def pytest_collection_modifyitems(items):
    """The longest go first, so that no core is left to finish one alone."""
    items.sort(key=lambda item: item.path.parent.name != "processes")
