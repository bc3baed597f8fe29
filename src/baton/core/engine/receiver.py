"""The decode end of a handoff: asks for the KV that a request lacks, and reads it from the peer.

A request gets its blocks before it asks, so a prefill worker never waits for memory here. The
receiver sends a `Fetch` for the tokens from `num_scheduled` to the last but one. The prefill worker
offers them in chunks, and the receiver reads each chunk from that worker's pool into its own.

A read that ended well may still be wrong: the sender may have given up the fetch and reused the
blocks meanwhile. So after a read the receiver sends `Taken`, and the KV counts only when the sender
answers `Confirmed`. For example, a prompt has 100 tokens, of which 32 are cached here:

    Fetch(start=32) goes to prefill-0           scheduled 32, computed 32
    Offer(32..64) comes, and a read begins      scheduled 64, computed 32
    Offer(64..99) comes, and a read begins      scheduled 99, computed 32
    the first read ends; Taken(64) goes out     scheduled 99, computed 32
    Confirmed(64) comes                         scheduled 99, computed 64
    the second read ends; Taken(99) goes out    scheduled 99, computed 64
    prefill-0 dies                              scheduled 64, computed 64

When a handoff fails, the confirmed KV is kept, and the rest comes from the next prefill worker or
is computed here. If a read is still in flight then, the request cannot stay in blocks that the read
may overwrite. It is admitted again, and finds its confirmed blocks in the prefix cache.

Windows and recurrent state arrive only as they are after the last token, apart from a snapshot now
and then. A request of such a model is therefore always admitted again when its handoff ends early,
and goes on from the last position for which the prefix cache has everything.
"""

from collections.abc import Callable
from dataclasses import dataclass

from baton.core.engine.kv_cache import KVCache
from baton.core.engine.reads import Reads
from baton.core.engine.request import Request, RequestTable
from baton.core.protocol.context import Context
from baton.core.protocol.events import EngineEffect
from baton.core.protocol.limits import Limits, Timeouts
from baton.core.protocol.links import Links
from baton.core.protocol.messages import Cancel, Fetch, Fetching, Heartbeat, Offer, Taken
from baton.core.protocol.state import Counters, HandoffEnd, Phase

_REDIAL_FOR_S = 600.0


@dataclass(eq=False, slots=True)
class Handoff:
    id: int
    request: Request
    peer: str
    untried: tuple[str, ...]
    start: int  # the first token that was asked for
    num_taken: int  # The tokens before this one have been read, and the peer has been told.

    @property
    def has_begun(self) -> bool:
        return self.request.num_scheduled > self.start


class Receiver:
    def __init__(
        self,
        context: Context[EngineEffect],
        limits: Limits,
        timeouts: Timeouts,
        table: RequestTable,
        cache: KVCache,
        reads: Reads,
        links: Links,
        counters: Counters,
        requeue: Callable[[Request], None],
    ) -> None:
        self.handoffs: dict[int, Handoff] = {}
        self._context = context
        self._limits = limits
        self._timeouts = timeouts
        self._table = table
        self._cache = cache
        self._reads = reads
        self._links = links
        self._counters = counters
        self._requeue = requeue

    def choose_peer(self, request: Request, start: int, peers: tuple[str, ...]) -> str | None:
        """The prefill worker to ask for the tokens from `start` on; None to compute them here."""
        if handoff_end(request) - start < self._limits.min_remote_tokens:
            return None
        usable = (url for url in peers if self._links.want(url, _REDIAL_FOR_S).problem is None)
        return next(usable, None)

    def open(self, request: Request, peer: str, peers: tuple[str, ...]) -> None:
        untried, start = peers[peers.index(peer) + 1 :], request.num_scheduled
        handoff = Handoff(self._context.mint_id(), request, peer, untried, start, start)
        self.handoffs[handoff.id] = handoff
        fetch = Fetch(
            id=handoff.id,
            labels=request.labels,
            tokens=request.tokens[: handoff_end(request)],
            start=start,
            next_token=request.tokens[-1],
            block_size=self._limits.block_size,
            is_long=request.is_long,
            priority=request.priority,
            salt=request.salt,
            system_length=request.system_length,
            adapter=request.adapter,
            room=request.room,
            age_s=self._context.now - request.born_at,
        )
        self._context.send(peer, fetch)
        self._context.send(request.link, Fetching(request.id, is_open=True))
        self._await_kv(handoff)

    def find(self, peer: str, id: int) -> Handoff | None:
        """The open handoff with this id. None if it has ended while the message was on its way."""
        handoff = self.handoffs.get(id)
        return handoff if handoff and handoff.peer == peer else None

    def read(self, handoff: Handoff, offer: Offer) -> None:
        request = handoff.request
        if not request.num_scheduled == offer.start < offer.end <= handoff_end(request):
            self.fail(handoff, f"it offered tokens {offer.start} to {offer.end} out of turn")
            return
        if self._limits.state_blocks and offer.end == handoff_end(request):
            assert request.allocation is not None
            state = request.allocation.blocks.state
        else:
            state = self._place_snapshot(request, offer)
        # A token counts as cached only if the prefill worker did not have to compute it either.
        request.cap_cached(offer.num_cached)
        windows = self._limits.window_starts(handoff_end(request))
        starts = tuple([max(offer.start, start) for start in windows])
        blocks = self._cache.blocks_of(request, starts, offer.end, state)
        self._reads.begin(request, handoff.peer, offer, starts, blocks)
        self._await_kv(handoff)

    def end_read(self, id: int, problem: str | None) -> None:
        read = self._reads.end(id)
        if handoff := self.handoffs.get(read.offer.id):
            if problem:
                self.fail(handoff, problem)
            else:
                self._counters.blocks_received += len(read.blocks)
                self.settle(handoff.request)

    def commit(self, handoff: Handoff, end: int) -> None:
        """The peer has confirmed the tokens up to `end`."""
        request = handoff.request
        if not max(handoff.start, request.num_computed) < end <= handoff.num_taken:
            self.fail(handoff, f"it confirmed {end} tokens out of turn")
            return
        self._cache.commit(request, end)
        if end == handoff_end(request):
            self._close(handoff, HandoffEnd.COMPLETED)
            self.settle(request)
        else:
            self._await_kv(handoff)

    def settle(self, request: Request) -> None:
        """Go on, after a read or a restore of the request has ended, or its handoff has closed."""
        if handoff := self.handoff_of(request):
            self._report_taken(handoff)
        elif request.num_computed == request.num_scheduled:
            self._table.move(request, Phase.READY)

    def check_known(self, peer: str, beat: Heartbeat) -> None:
        """A peer may be alive and yet have lost a handoff."""
        for handoff in self._handoffs_with(peer):
            if handoff.id <= beat.newest_id and handoff.id not in beat.handoffs:
                self.fail(handoff, "it no longer knows the handoff")

    def lose_peer(self, peer: str, problem: str) -> None:
        self._reads.cancel_from(peer)
        for handoff in self._handoffs_with(peer):
            self.fail(handoff, problem)

    def fail(self, handoff: Handoff, problem: str) -> None:
        """Keep what is confirmed, and ask the next worker for the rest or compute it here."""
        request = handoff.request
        self._close(handoff, HandoffEnd.FAILED)
        peer = self.choose_peer(request, request.num_scheduled, handoff.untried)
        self._context.warn(
            f"The handoff of {request.labels.response_id} from {handoff.peer} failed: "
            f"{problem.rstrip('.')}. {peer or 'This worker'} will compute the rest."
        )
        if self._reads.of_handoff(handoff.id) or not self._limits.can_resume_anywhere:
            request.peers, request.may_hand_off = handoff.untried, bool(peer)
            self._requeue(request)
        elif peer:
            self.open(request, peer, handoff.untried)
        else:
            self.settle(request)

    def reclaim(self, slack: float) -> bool:
        """Cancel the last handoff in the queue, if this worker could compute its prompt sooner.

        `slack` is the share of this worker's time that is free for prompts. All workers are
        assumed to be equally fast.
        """
        # A third-party router has its prefill worker compute the prompt in any case.
        unbegun = [h for h in self.handoffs.values() if not (h.has_begun or h.request.room)]
        if not unbegun:
            return False
        last = max(unbegun, key=lambda handoff: handoff.request.order_key)
        ours = sum(h.request.num_unscheduled for h in self._handoffs_with(last.peer))
        beat = self._links.by_name[last.peer].heartbeat
        running = self._table.in_phase[Phase.RUNNING]
        here = sum(len(r.tokens) - r.num_computed for r in (*running, last.request))
        if (ours + (beat.load_of_others if beat else 0)) * slack <= here:
            return False
        self._close(last, HandoffEnd.RECLAIMED)
        if self._limits.can_resume_anywhere:
            self.settle(last.request)
        else:
            last.request.may_hand_off = False
            self._requeue(last.request)
        return True

    def cancel(self, request: Request) -> None:
        if handoff := self.handoff_of(request):
            self._close(handoff, HandoffEnd.CANCELLED)

    def handoff_of(self, request: Request) -> Handoff | None:
        return next((h for h in self.handoffs.values() if h.request is request), None)

    def _handoffs_with(self, peer: str) -> list[Handoff]:
        return [handoff for handoff in self.handoffs.values() if handoff.peer == peer]

    def _place_snapshot(self, request: Request, offer: Offer) -> tuple[int, ...]:
        assert request.allocation is not None
        snapshots = self._cache.snapshots
        return snapshots.add(request.allocation, offer.end) if offer.blocks.state else ()

    def _report_taken(self, handoff: Handoff) -> None:
        """KV is committed in order, so a read waits for earlier ones and for the host tier."""
        request, running = handoff.request, self._reads.of_handoff(handoff.id)
        end = running[0].offer.start if running else request.num_scheduled
        if end > handoff.num_taken and request.num_computed >= handoff.start:
            handoff.num_taken = end
            self._context.send(handoff.peer, Taken(handoff.id, end))

    def _await_kv(self, handoff: Handoff) -> None:
        timeout_s = self._timeouts.queue_s
        problem = f"no KV came for {timeout_s:g} s"
        self._context.after(timeout_s, ("kv", handoff.request), lambda: self.fail(handoff, problem))

    def _close(self, handoff: Handoff, result: HandoffEnd) -> None:
        request = handoff.request
        del self.handoffs[handoff.id]
        has_failed = result is HandoffEnd.FAILED
        self._context.send(request.link, Fetching(request.id, False, handoff.peer, has_failed))
        self._context.deadlines.clear(("kv", request))
        self._counters.handoffs[result] += 1
        if result is not HandoffEnd.COMPLETED:
            request.num_scheduled = max(handoff.start, request.num_computed)
            # With only windows, a handoff may start beyond the cached tokens, at the last window.
            request.cap_cached(0 if self._limits.windows[0] else request.num_scheduled)
            self._context.send(handoff.peer, Cancel(handoff.id))


def handoff_end(request: Request) -> int:
    """Prefill stops one token short, so that only decode samples."""
    return len(request.tokens) - 1
