import pytest

from tests.bench.mock import open_mock


@pytest.fixture
async def mock():
    async with open_mock() as server:
        yield server
