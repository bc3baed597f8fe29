"""The prefill end of a handoff: offers each chunk of KV while the next is computed.

The sender moves no bytes. It names the blocks of a chunk in an `Offer`, holds them, and confirms
once the receiver reports that it has read them. When a fetch ends early, its offers are withdrawn
at once, so a reader that is slow, frozen or dead keeps no memory here. See `receiver.py`.
"""

from baton.core.engine.in_flight import CopyKind, InFlight
from baton.core.engine.kv_cache import KVCache
from baton.core.engine.request import Request, RequestTable
from baton.core.protocol.context import Context
from baton.core.protocol.events import EngineEffect, ExpectReads
from baton.core.protocol.limits import Limits
from baton.core.protocol.messages import Confirmed, Offer

CHUNK_BYTES = 8 << 20
"""Large enough that its messages cost little, and small enough that handoffs take turns."""

MAX_OFFERS = 4
"""The open offers of each fetch.

While one chunk waits for its confirmation, the others are being read.
"""


class Sender:
    def __init__(
        self,
        context: Context[EngineEffect],
        limits: Limits,
        table: RequestTable,
        cache: KVCache,
        in_flight: InFlight,
        kv_bytes_per_token: int,
    ) -> None:
        self._context = context
        self._limits = limits
        self._table = table
        self._cache = cache
        self._in_flight = in_flight
        self._chunk_tokens = max(limits.block_size, CHUNK_BYTES // kv_bytes_per_token)

    def offer_computed(self) -> None:
        for request in self._table.loads:
            while request.is_fetch and (end := self._end_of_chunk(request)) > request.num_offered:
                if len(self._in_flight.copies_of(CopyKind.OFFER, request)) == MAX_OFFERS:
                    break
                self._offer(request, end)

    def confirm(self, request: Request, end: int) -> None:
        """Confirms and releases the offers up to `end`.

        They were held even through a preemption.
        """
        for id, offer in self._in_flight.copies_of(CopyKind.OFFER, request).items():
            if offer.end <= end:
                self._in_flight.end_copy(id)
        self._context.send(request.link, Confirmed(request.id, end))

    def _end_of_chunk(self, request: Request) -> int:
        """All chunks but the last end with a block, so that whole pages can be read."""
        end = min(request.num_computed, request.num_offered + self._chunk_tokens)
        if interval := self._limits.handoff_snapshot_interval:
            end = min(end, (request.num_offered // interval + 1) * interval)
        return end if end == len(request.tokens) else end - end % self._limits.block_size

    def _offer(self, request: Request, end: int) -> None:
        start, request.num_offered = request.num_offered, end
        interval = self._limits.handoff_snapshot_interval
        has_state = interval and (end == len(request.tokens) or end % interval == 0)
        state = self._cache.snapshots.find(request, end) if has_state else ()
        starts = tuple([max(start, wanted) for wanted in request.wanted_from])
        blocks = self._cache.blocks_of(request, starts, end, state)
        self._in_flight.begin_copy(CopyKind.OFFER, request, end, blocks.all)
        self._context.emit(ExpectReads())
        self._context.send(request.link, Offer(request.id, start, end, blocks, request.num_cached))
