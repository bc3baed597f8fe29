"""The prefill end of a handoff: sends each chunk while the next is computed."""

from baton.core.engine.ledger import Ledger, Work
from baton.core.engine.scheduler import Scheduler
from baton.core.protocol.events import SendKV
from baton.core.protocol.messages import Chunk, Outcome, Reason

CHUNK_BYTES = 4 << 20
"""Large enough to cost little, and small enough not to hold up the link's other messages."""


class Sender:
    def __init__(self, ledger: Ledger, scheduler: Scheduler, kv_bytes_per_token: int) -> None:
        self._ledger = ledger
        self._scheduler = scheduler
        self._chunk_tokens = max(1, CHUNK_BYTES // kv_bytes_per_token)

    def send_computed(self) -> None:
        """One chunk of a fetch is on its way at a time, which bounds the bytes in flight."""
        ledger = self._ledger
        for request in ledger.table.loads:
            if not request.is_fetch or request.num_sent >= request.num_computed:
                continue
            if any(work.request is request for work in ledger.sends.values()):
                continue
            end = min(request.num_computed, request.num_sent + self._chunk_tokens)
            id, blocks = ledger.begin_copy(request, end, ledger.sends)
            chunk = Chunk(request.id, request.num_sent, end, request.num_cached)
            ledger.context.emit(SendKV(id, blocks, chunk, request.link))

    def sent(self, work: Work) -> None:
        """This counts even after a preemption: the send held its blocks to the end."""
        work.request.num_sent = work.end
        if work.end == len(work.request.tokens):
            self._scheduler.finish(work.request, Outcome(Reason.STOP))
