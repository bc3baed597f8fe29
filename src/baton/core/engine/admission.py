"""Decides which requests get memory, and where the KV of their prompts comes from.

Requests are admitted in the order of priority and age, and one that lacks something holds up all
behind it, so that a large request cannot starve. The exceptions are these:

- A request that lacks a load slot, or an adapter slot, is passed by those that need no such slot.
- A PREPARING or FOLLOWING request is passed until it is WAITING again, at its old place.
- A READY request, which already holds memory, runs before any that waits.
"""

import math
from collections import OrderedDict

from msgspec import Struct

from baton.core.engine.kv_cache import UNCACHEABLE, KVCache, Prefix
from baton.core.engine.preparation import Preparation
from baton.core.engine.receiver import Receiver, handoff_end
from baton.core.engine.request import Request, RequestTable
from baton.core.protocol.context import Context
from baton.core.protocol.events import EngineEffect, Log
from baton.core.protocol.limits import Limits
from baton.core.protocol.messages import Started
from baton.core.protocol.state import Phase, Wait

_BACKPRESSURE_LOG_INTERVAL_S = 2.0


class Sources(Struct, frozen=True):
    """Where a request's KV comes from: first the prefix, then the peer or this worker's steps."""

    prefix: Prefix
    peer: str | None

    @property
    def is_load(self) -> bool:
        return bool(self.prefix.host_slots or self.peer)


class Admission:
    def __init__(
        self,
        context: Context[EngineEffect],
        limits: Limits,
        table: RequestTable,
        cache: KVCache,
        receiver: Receiver,
        preparation: Preparation,
    ) -> None:
        self._context = context
        self._limits = limits
        self._table = table
        self._cache = cache
        self._receiver = receiver
        self._preparation = preparation
        self._running = table.in_phase[Phase.RUNNING]
        self._waiting = table.in_phase[Phase.WAITING]
        self._backpressure_logged_at = -math.inf
        self._cached_by_room: OrderedDict[str, int] = OrderedDict()  # the newest few

    def admit(self) -> None:
        ready = self._table.in_phase[Phase.READY]
        while ready and len(self._running) < self._limits.max_running:
            self._run(ready[0])
        for request in [r for r in self._table.in_phase[Phase.FOLLOWING] if _is_released(r)]:
            request.leader = None
            self._table.move(request, Phase.WAITING)
        if self._waiting:
            self._admit_waiting()
        if self._waiting:
            self._log_backpressure()

    def note_queued(self, request: Request) -> None:
        """Find the block that decides whether the request needs a handoff.

        If the cache has the prompt up to that block, the rest is too short to hand off. With its
        hash at hand, one lookup for each waiting request finds those that need no load slot.
        """
        if request.is_fetch:
            request.handoff_block = UNCACHEABLE
        elif request.may_hand_off:
            length = len(request.tokens) - self._limits.min_remote_tokens
            request.handoff_block = self._cache.hash_of_prefix(request, length)
        else:
            request.handoff_block = None

    @property
    def _has_load_slot(self) -> bool:
        return len(self._table.loads) < self._limits.max_inflight_loads

    def _admit_waiting(self) -> None:
        has_load_slot, has_adapter_slot, is_cached = self._has_load_slot, True, self._cache.has
        passed: set[str | None] = set()  # The adapters of passed requests must stay loaded.
        for request in self._waiting.copy():
            if not (has_load_slot or (block := request.handoff_block) is None or is_cached(block)):
                request.shortage = Wait.LOAD_SLOT
            elif has_adapter_slot or request.adapter is None:
                request.shortage = self._try_admit(request, passed)
                if request.shortage not in (None, Wait.LOAD_SLOT, Wait.ADAPTER_SLOT):
                    return
                has_load_slot = self._has_load_slot
                # Later requests for a loaded adapter wait too, or it could keep its slot for ever.
                has_adapter_slot &= request.shortage is not Wait.ADAPTER_SLOT
            if request.shortage and request.adapter:
                passed.add(request.adapter.digest)

    def _try_admit(self, request: Request, kept_adapters: set[str | None]) -> Wait | None:
        """Returns what the request lacks, or None if it is no longer WAITING."""
        crowding = self._find_crowding(request)
        if crowding and not (request.may_hand_off and request.peers):
            return crowding
        prefix = self._cache.match(request)
        if self._follow(request, prefix):
            return None
        sources = self._plan_sources(request, prefix)
        if sources.is_load and not self._has_load_slot:
            return Wait.LOAD_SLOT
        if crowding and not sources.peer:  # With a peer, its prompt needs no place in our steps.
            return crowding
        if wait := self._preparation.await_adapter(request, kept_adapters):
            return None if wait is Wait.ADAPTER else wait
        return self._commit(request, sources)

    def _plan_sources(self, request: Request, prefix: Prefix) -> Sources:
        peers = request.peers if request.may_hand_off else ()
        peer = self._receiver.choose_peer(request, prefix.length, peers)
        if peer and not self._limits.can_resume_anywhere:
            prefix = self._cache.match(request, handoff_end(request))
        return Sources(prefix, peer)

    def _commit(self, request: Request, sources: Sources) -> Wait | None:
        """Reserve the request's memory, and start whatever fills it."""
        num_growing = sum(not holder.is_fetch for holder in self._table.holders)
        if shortage := self._cache.reserve(request, sources.prefix, num_growing):
            return shortage
        self._context.deadlines.clear(("queue", request))
        if sources.peer:
            self._receiver.open(request, sources.peer, request.peers)
        else:
            request.cap_cached(sources.prefix.length)
            self._join_room(request)
        if sources.is_load:
            self._table.move(request, Phase.RECEIVING)
        elif sources.prefix.length == len(request.tokens):
            self._table.move(request, Phase.SENDING)
        else:
            self._run(request)
        return None

    def _follow(self, request: Request, prefix: Prefix) -> bool:
        """The request waits if another, at least as urgent, is about to cache its next block."""
        for other in self._table.holders:
            if other.priority > request.priority:
                break
            if length := self._cache.count_coming(request, prefix, other):
                request.leader = (other, length)
                self._table.move(request, Phase.FOLLOWING)
                return True
        return False

    def _join_room(self, request: Request) -> None:
        """A third-party router sends a request twice, under one room: to prefill and to decode.

        The second finds the KV that the first has computed, which must not count as a cache hit.
        """
        if request.room is not None:
            request.cap_cached(self._cached_by_room.setdefault(request.room, request.num_cached))
            if (
                len(self._cached_by_room)
                > self._limits.max_queued_requests + self._limits.num_seats
            ):
                self._cached_by_room.popitem(last=False)

    def _find_crowding(self, request: Request) -> Wait | None:
        """Memory is not reserved for a request that the next step could not reach."""
        if len(self._running) >= self._limits.max_running:
            return Wait.PLACE_TO_RUN
        ahead = sum(r.num_unscheduled for r in self._running if r.order_key < request.order_key)
        return Wait.EARLIER_PROMPTS if ahead >= self._limits.max_num_batched_tokens else None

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
            return  # Short waits are normal in batching.
        self._backpressure_logged_at = now
        text = (
            f"Backpressure: {len(self._waiting)} waiting, "
            f"{len(self._running)}/{limits.max_running} running, "
            f"{len(self._table.loads)}/{limits.max_inflight_loads} loads, "
            f"{len(self._cache.pool.held)}/{limits.num_blocks} blocks held."
        )
        self._context.emit(Log(text))


def _is_released(request: Request) -> bool:
    """Whether a FOLLOWING request's leader has computed the shared prefix, or never will."""
    assert request.leader is not None
    leader, end = request.leader
    return leader.allocation is None or leader.num_computed >= end
