"""A worker's end of all handoffs: an endpoint on each of its ranks."""

import asyncio
from collections.abc import Callable

import msgspec

from baton.core.protocol.events import ReadDone, Transfer
from baton.runner.endpoints import open_endpoint
from baton.runner.pool import KVPool
from baton.runner.ranks.group import Group
from baton.runner.ranks.transfers import RankTransfers
from baton.settings import Settings
from baton.transport.kv.doors import Door


class Transfers:
    def __init__(self, settings: Settings, pool: KVPool, host: str, group: Group | None) -> None:
        """`host` is the address to which the worker's port is bound. This blocks."""
        self.door = Door(host)
        self._post: Callable[[ReadDone], object] = lambda done: None
        followers = group.transfer_channels if group else []
        self._ranks = RankTransfers(followers, self._report)
        self._endpoint = open_endpoint(settings, pool, 0, self.door, self._ranks.note_done)
        pools = [self._endpoint.pool, *(group.open_pools(host) if group else [])]
        self.description = msgspec.msgpack.encode(pools)

    def report_to(self, feed: Callable[[ReadDone], None]) -> None:
        """From now on, call `feed` on the running event loop whenever a read ends."""
        loop = asyncio.get_running_loop()
        self._post = lambda done: loop.call_soon_threadsafe(feed, done)

    def perform(self, effect: Transfer) -> None:
        self._ranks.forward(effect)
        self._endpoint.perform(effect)

    def close(self) -> None:
        self._post = lambda done: None
        self._endpoint.close()

    def _report(self, done: ReadDone) -> None:
        self._post(done)
