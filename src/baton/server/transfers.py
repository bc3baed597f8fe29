"""A worker's end of all handoffs: an endpoint on each of its ranks."""

import asyncio
from collections.abc import Callable
from ipaddress import ip_address

import msgspec
from yarl import URL

from baton.core.protocol.events import OpenReader, ReadDone, Transfer
from baton.runner.endpoints import open_endpoint
from baton.runner.pool import KVPool
from baton.runner.ranks.group import Group
from baton.runner.ranks.transfers import RankTransfers
from baton.settings import Settings
from baton.transport.kv.doors import Door


class Transfers:
    def __init__(
        self, settings: Settings, pool: KVPool, address: tuple[str, int], group: Group | None
    ) -> None:
        """The worker's port is bound to `address`. This blocks."""
        host, port = address
        self.door = Door(host)
        self._post: Callable[[ReadDone], object] = lambda done: None
        followers = group.transfer_channels if group else []
        self._ranks = RankTransfers(followers, self._report)
        self._endpoint = open_endpoint(settings, pool, 0, self.door, self._ranks.note_done)
        pools = [self._endpoint.pool, *(group.open_pools(host) if group else [])]
        self.description = msgspec.msgpack.encode(pools)
        if group and pool.spec.is_replicated:
            own_host = group.address if ip_address(host).is_unspecified else host
            url = URL.build(scheme="http", host=own_host, port=port)
            self._ranks.relay(group.shard.tensor_size, OpenReader(str(url), self.description))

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
