"""Gives the engine's transfer effects to the ranks, so that each reads its own share of the KV.

A latent cache is the same on all tensor shards, and crosses between two workers only once. The
first shard of each stage reads it from the peer, and the others then read it from that shard.
"""

import contextlib
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection

from msgspec.structs import replace

from baton.core.protocol.events import OpenReader, ReadDone, ReadKV, Transfer
from baton.runner.ranks import messages


@dataclass
class _Read:
    num_waiting: int  # the ranks that have yet to report
    relay: ReadKV | None  # the read that follows within this worker
    problem: str | None = None


class RankTransfers:
    """A broken connection is ignored here. The group's monitor sees it too, and ends the worker."""

    def __init__(self, followers: list[Connection], on_done: Callable[[ReadDone], None]) -> None:
        """`on_done` is called from any thread, once a read has ended on all ranks."""
        self._followers = followers
        self._on_done = on_done
        self._relayed: list[Connection] = []
        self._own_link = ""
        self._reads: dict[int, _Read] = {}
        self._lock = threading.Lock()
        self._sending = ThreadPoolExecutor(1, "transfers")  # A frozen rank would block the loop.
        for connection in followers:
            threading.Thread(target=self._listen, args=[connection], daemon=True).start()

    def relay(self, tensor_size: int, own_pool: OpenReader) -> None:
        """From now on, all tensor shards but the first read from this worker's own pool."""
        self._relayed = [c for rank, c in enumerate(self._followers, 1) if rank % tensor_size]
        self._followers = [c for c in self._followers if c not in self._relayed]
        self._own_link = own_pool.link
        self._send(own_pool, self._relayed)

    def forward(self, effect: Transfer) -> None:
        """Call this before rank 0 performs the effect."""
        if isinstance(effect, ReadKV):
            offer = replace(effect.offer, blocks=effect.blocks)
            relay = replace(effect, link=self._own_link, offer=offer) if self._relayed else None
            with self._lock:
                self._reads[effect.id] = _Read(1 + len(self._followers), relay)
        self._send(effect, self._followers)

    def note_done(self, done: ReadDone) -> None:
        """One rank has ended its share of a read. Rank 0 reports here too."""
        with self._lock:
            read = self._reads[done.id]
            read.num_waiting, read.problem = read.num_waiting - 1, read.problem or done.problem
            if read.num_waiting:
                return
            if read.relay and not read.problem:
                self._reads[done.id] = _Read(len(self._relayed), None)
                self._send(read.relay, self._relayed)
                return
            del self._reads[done.id]
        self._on_done(ReadDone(done.id, read.problem))

    def _send(self, effect: Transfer, connections: Collection[Connection]) -> None:
        for connection in connections:
            self._sending.submit(messages.send, connection, effect)

    def _listen(self, connection: Connection) -> None:
        with contextlib.suppress(OSError, EOFError):
            while isinstance(done := messages.receive(connection), ReadDone):
                self.note_done(done)
