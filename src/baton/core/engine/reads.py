"""The reads of KV from other workers that have begun and not ended.

A read writes straight into a request's blocks, and NIXL cannot cancel one. A read therefore holds
its blocks until it ends, however long that takes:

    running     Its link is up. If the oldest read from a peer does not end within the peer
                timeout, the link is dropped.
    cancelled   Its link is down, and the transport has been told to stop it.
    stranded    It did not stop. It keeps only the blocks that it may write to, and the rest of the
                allocation returns. Nobody waits for those blocks, and /state shows them.

Only an exit is sure to end a stranded read. A worker exits if it has too many, or if a request
lacks only the blocks that they keep. Its streams then resume elsewhere.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

from baton.core.engine.blocks import BlockPool
from baton.core.engine.in_flight import CopyKind, InFlight
from baton.core.engine.request import Request
from baton.core.protocol.context import Context
from baton.core.protocol.events import CloseReader, EngineEffect, Exit, ReadKV
from baton.core.protocol.limits import Limits, Timeouts
from baton.core.protocol.links import Links
from baton.core.protocol.messages import Offer
from baton.core.protocol.state import Wait
from baton.core.protocol.step import Blocks

_CANCEL_SHARE = 0.25  # A cancelled read has this share of the peer timeout to end.


@dataclass(eq=False, slots=True)
class Read:
    id: int
    peer: str
    offer: Offer
    blocks: tuple[int, ...]
    state: Literal["running", "cancelled", "stranded"] = "running"


class Reads:
    def __init__(
        self,
        context: Context[EngineEffect],
        limits: Limits,
        timeouts: Timeouts,
        pool: BlockPool,
        in_flight: InFlight,
        links: Links,
    ) -> None:
        self.by_id: dict[int, Read] = {}  # the oldest first
        self._context = context
        self._limits = limits
        self._timeout_s = timeouts.peer_s
        self._pool = pool
        self._in_flight = in_flight
        self._links = links

    @property
    def stranded(self) -> list[Read]:
        return [read for read in self.by_id.values() if read.state == "stranded"]

    @property
    def num_stranded_handoffs(self) -> int:
        return len({read.offer.id for read in self.stranded})

    def of_handoff(self, id: int) -> list[Read]:
        return [read for read in self.by_id.values() if read.offer.id == id]

    def begin(
        self, request: Request, peer: str, offer: Offer, starts: tuple[int, ...], blocks: Blocks
    ) -> None:
        id = self._in_flight.begin_copy(CopyKind.READ, request, offer.end, blocks.all)
        self.by_id[id] = Read(id, peer, offer, blocks.all)
        self._context.emit(ReadKV(id, peer, offer, starts, blocks))
        if len(self._running_from(peer)) == 1:
            self._watch(peer)

    def end(self, id: int) -> Read:
        read = self.by_id[id]
        was_oldest = self._running_from(read.peer)[:1] == [read]
        del self.by_id[id]
        self._context.deadlines.clear(("cancel", id))
        if read.state == "stranded":
            self._pool.unpin(read.blocks)
        else:
            self._in_flight.end_copy(id)
        if was_oldest:
            self._watch(read.peer)
        return read

    def cancel_from(self, peer: str) -> None:
        self._context.emit(CloseReader(peer))
        self._context.deadlines.clear(("read", peer))
        for read in self._running_from(peer):
            read.state = "cancelled"
            wait_s = _CANCEL_SHARE * self._timeout_s
            self._context.watch(wait_s, ("cancel", read.id), partial(self._strand, read))

    def watch_starvation(self, next_in_line: Request | None) -> None:
        """If no request holds memory and the next one lacks blocks, stranded reads have them."""
        context, deadline = self._context, ("starvation", None)
        if self._pool.allocations or not next_in_line or next_in_line.shortage != Wait.KV_BLOCKS:
            context.deadlines.clear(deadline)
        elif self.stranded and context.deadlines.when(deadline) is None:
            problem = "A request needs the blocks of KV transfers that cannot be cancelled."
            context.watch(self._timeout_s, deadline, lambda: context.emit(Exit(problem)))

    def _running_from(self, peer: str) -> list[Read]:
        return [r for r in self.by_id.values() if r.peer == peer and r.state == "running"]

    def _watch(self, peer: str) -> None:
        """Only the oldest read is timed, since the others may be waiting for their turn."""
        self._context.deadlines.clear(("read", peer))
        if self._running_from(peer):
            problem = f"a read of its KV has not ended in {self._timeout_s:g} s"
            drop = partial(self._links.drop, self._links.by_name[peer], problem)
            self._context.watch(self._timeout_s, ("read", peer), drop)

    def _strand(self, read: Read) -> None:
        read.state = "stranded"
        self._pool.pin(read.blocks)
        self._in_flight.end_copy(read.id)
        if (count := self.num_stranded_handoffs) > (limit := self._limits.max_inflight_loads):
            problem = f"{count} KV transfers neither end nor can be cancelled"
            self._context.emit(Exit(f"{problem}; --max-inflight-loads allows {limit}."))
