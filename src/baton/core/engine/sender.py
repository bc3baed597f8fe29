"""The prefill end of a handoff: sends each chunk while the next is computed."""

from baton.core.engine.in_flight import CopyKind, InFlight
from baton.core.engine.request import RequestTable
from baton.core.protocol.context import Context
from baton.core.protocol.events import EngineEffect, SendKV
from baton.core.protocol.messages import Chunk

CHUNK_BYTES = 4 << 20
"""Large enough to cost little, and small enough not to hold up the link's other messages."""


class Sender:
    def __init__(
        self,
        context: Context[EngineEffect],
        table: RequestTable,
        in_flight: InFlight,
        kv_bytes_per_token: int,
    ) -> None:
        self._context = context
        self._table = table
        self._in_flight = in_flight
        self._chunk_tokens = max(1, CHUNK_BYTES // kv_bytes_per_token)

    def send_computed(self) -> None:
        """One chunk of a fetch is on its way at a time, which bounds the bytes in flight."""
        for request in self._table.loads:
            if not request.is_fetch or request.num_sent >= request.num_computed:
                continue
            if any(copy.request is request for copy in self._in_flight.copies_of(CopyKind.SEND)):
                continue
            end = min(request.num_computed, request.num_sent + self._chunk_tokens)
            id, blocks = self._in_flight.begin_copy(CopyKind.SEND, request, end)
            chunk = Chunk(request.id, request.num_sent, end, request.num_cached)
            self._context.emit(SendKV(id, blocks, chunk, request.link))
