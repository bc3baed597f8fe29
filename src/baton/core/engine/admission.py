"""Decides which requests get memory, and whether they fetch their KV or compute it."""

import math
from collections import OrderedDict

from baton.core.engine.ledger import Ledger
from baton.core.engine.preparation import Preparation
from baton.core.engine.receiver import Receiver
from baton.core.engine.request import Phase, Request
from baton.core.protocol.events import Log
from baton.core.protocol.messages import Started

PLACE_TO_RUN = "a place among the running (--max-num-seqs)"
LOAD_SLOT = "a load slot (--max-inflight-loads)"

_BACKPRESSURE_LOG_INTERVAL_S = 2.0
_NO_BLOCK = b""  # No block has this hash.


class Admission:
    def __init__(self, ledger: Ledger, receiver: Receiver, preparation: Preparation) -> None:
        self._ledger = ledger
        self._receiver = receiver
        self._preparation = preparation
        self._context = ledger.context
        self._limits = ledger.limits
        self._table = ledger.table
        self._pool = ledger.pool
        self._running = ledger.table.in_phase[Phase.RUNNING]
        self._waiting = ledger.table.in_phase[Phase.WAITING]
        self._backpressure_logged_at = -math.inf
        self._cached_by_room: OrderedDict[str, int] = OrderedDict()  # the newest few

    def admit(self) -> None:
        ready = self._table.in_phase[Phase.READY]
        while ready and len(self._running) < self._limits.max_running:
            self._run(ready[0])  # It holds memory, so it goes before all that wait.
        for request in [r for r in self._table.in_phase[Phase.FOLLOWING] if _is_released(r)]:
            request.leader = None
            self._table.move(request, Phase.WAITING)
        while self._waiting and self._has_load_slot and self._try_admit(self._waiting[0]):
            pass
        if not self._has_load_slot:
            self._admit_without_loads()
        if self._waiting:
            self._log_backpressure()

    def note_queued(self, request: Request) -> None:
        """Find the block that decides whether the request needs a handoff.

        If the cache has the prompt up to that block, the rest is too short to hand off. With its
        hash at hand, one lookup for each waiting request finds those that need no load slot.
        """
        if not request.may_hand_off:
            return
        length, limits = len(request.tokens), self._limits
        hashes = self._ledger.hashes_of(request)[: (length - 1) // limits.block_size]
        num_blocks = limits.blocks_for(length - limits.min_remote_tokens)
        is_unavoidable = request.is_fetch or num_blocks > len(hashes)
        request.handoff_block = _NO_BLOCK if is_unavoidable else hashes[num_blocks - 1]

    @property
    def _has_load_slot(self) -> bool:
        return len(self._table.loads) < self._limits.max_inflight_loads

    def _admit_without_loads(self) -> None:
        """Requests that this worker computes itself pass those that wait for a load slot."""
        cached = self._pool.block_of
        if self._waiting:
            self._waiting[0].shortage = LOAD_SLOT
        local = [r for r in self._waiting if r.handoff_block is None or r.handoff_block in cached]
        for request in local:
            if not self._try_admit(request) and request.shortage != LOAD_SLOT:
                return

    def _try_admit(self, request: Request) -> bool:
        """Reserve a seat, the prompt's blocks, room to advance and the adapter: all or nothing.

        False if the request stays in the queue; its `shortage` then says why. No later request is
        admitted past it, so a popular adapter cannot keep its slot for ever.
        """
        limits, length = self._limits, len(request.tokens)
        request.shortage = self._find_crowding(request)
        if request.shortage and not (request.may_hand_off and request.peers):
            return False
        num_reusable = length if request.is_fetch else length - 1  # Sampling needs a row.
        if request.scores is not None:
            num_reusable = 0
        hashes = self._ledger.hashes_of(request)[: num_reusable // limits.block_size]
        prefix = self._pool.match(hashes)
        if self._follow(request, hashes, len(prefix)):
            return True
        stored = self._ledger.host.match(hashes[len(prefix) : (length - 1) // limits.block_size])
        start = (len(prefix) + len(stored)) * limits.block_size
        peers = request.peers if request.may_hand_off else ()
        peer = self._receiver.choose_peer(request, start, peers)
        if (stored or peer) and not self._has_load_slot:
            request.shortage = LOAD_SLOT
            return False
        if request.shortage and not peer:
            return False
        if self._preparation.await_adapter(request):
            return True
        allocated = self._pool.allocate(
            prefix,
            limits.blocks_for(min(length + 1, request.max_length)),
            num_spare=sum(not holder.is_fetch for holder in self._table.holders),
            adapter=request.adapter.digest if request.adapter else None,
        )
        if isinstance(allocated, str):
            request.shortage = allocated
            return False
        request.allocation, request.shortage = allocated, None
        self._context.deadlines.clear(("queue", request))
        request.num_scheduled = request.num_computed = len(prefix) * limits.block_size
        if stored or peer:
            self._table.move(request, Phase.RECEIVING)
        if stored:
            self._ledger.restore(request, stored)
        if peer:
            self._receiver.open(request, peer, peers)
            return True
        request.cap_cached(start)
        self._join_room(request)
        if start == length:
            self._table.move(request, Phase.SENDING)
        elif not stored:
            self._run(request)
        return True

    def _follow(self, request: Request, hashes: list[bytes], num_cached_blocks: int) -> bool:
        """Step aside if the next block is on its way for another request, no less urgent."""
        block_size, index = self._limits.block_size, num_cached_blocks
        if index == len(hashes):
            return False
        for other in self._table.holders:
            if other.priority > request.priority:
                break
            is_on_its_way = other.num_computed < (index + 1) * block_size
            if is_on_its_way and other.hashes[index : index + 1] == hashes[index : index + 1]:
                num_shared = sum(a == b for a, b in zip(hashes, other.hashes, strict=False))
                request.leader = (other, num_shared * block_size)
                self._table.move(request, Phase.FOLLOWING)
                return True
        return False

    def _join_room(self, request: Request) -> None:
        """The second leg of a request finds what the first computed, and that is no cache hit."""
        if request.room is not None:
            request.cap_cached(self._cached_by_room.setdefault(request.room, request.num_cached))
            if (
                len(self._cached_by_room)
                > self._limits.max_queued_requests + self._limits.num_seats
            ):
                self._cached_by_room.popitem(last=False)

    def _find_crowding(self, request: Request) -> str | None:
        """Memory is not reserved for a request that the next step could not reach."""
        if len(self._running) >= self._limits.max_running:
            return PLACE_TO_RUN
        ahead = sum(r.num_unscheduled for r in self._running if r.rank < request.rank)
        is_full = ahead >= self._limits.max_num_batched_tokens
        return "the prompts before it (--max-num-batched-tokens)" if is_full else None

    def _run(self, request: Request) -> None:
        self._table.move(request, Phase.RUNNING)
        if not (request.is_fetch or request.has_started):
            request.has_started = True
            self._context.send(request.link, Started(request.id, request.num_cached))

    def _log_backpressure(self) -> None:
        now, limits = self._context.now, self._limits
        if now - self._backpressure_logged_at < _BACKPRESSURE_LOG_INTERVAL_S:
            return
        if now - self._waiting[0].born_at < _BACKPRESSURE_LOG_INTERVAL_S:
            return  # A short wait is how batching works.
        self._backpressure_logged_at = now
        text = (
            f"Backpressure: {len(self._waiting)} waiting, "
            f"{len(self._running)}/{limits.max_running} running, "
            f"{len(self._table.loads)}/{limits.max_inflight_loads} loads, "
            f"{len(self._pool.held)}/{limits.num_blocks} blocks held."
        )
        self._context.emit(Log(text))


def _is_released(request: Request) -> bool:
    assert request.leader is not None
    leader, end = request.leader
    return leader.allocation is None or leader.num_computed >= end
