"""The decode end of a handoff: asks for the KV that a request lacks, and keeps what arrives.

A request gets its blocks before it asks, so a prefill worker never waits for memory here. The
receiver sends a `Fetch` for the tokens from `num_scheduled` to the last but one. Each `Chunk` that
comes must begin where the one before it ended. It is written to the blocks as a copy in flight, and
the request is READY once its handoff is closed and all its copies have ended.

Only the receiver declares a handoff complete. When one fails, the chunks that came are kept, and
the rest comes from the next prefill worker or is computed here.

For example, a prompt has 100 tokens, of which 32 are cached here:

    Fetch(start=32) goes to prefill-0      scheduled 32, computed 32
    Chunk(32..64) comes                    scheduled 64, computed 32
    its copy ends                          scheduled 64, computed 64
    prefill-0 dies                         Fetch(start=64) goes to prefill-1
    Chunk(64..99) comes, its copy ends     scheduled 99, computed 99, READY
    a step computes the last token, and samples the first of the output
"""

from collections.abc import Sized
from dataclasses import dataclass

from baton.core.engine.in_flight import CopyKind, InFlight
from baton.core.engine.request import Request, RequestTable
from baton.core.protocol.context import Context
from baton.core.protocol.events import EngineEffect, WriteKV
from baton.core.protocol.limits import Limits, Timeouts
from baton.core.protocol.links import Links
from baton.core.protocol.messages import Cancel, Chunk, Fetch, Fetching, Heartbeat
from baton.core.protocol.state import Counters, HandoffEnd, Phase

_REDIAL_FOR_S = 600.0


@dataclass(eq=False, slots=True)
class Handoff:
    id: int
    request: Request
    peer: str
    untried: tuple[str, ...]
    has_begun: bool = False  # some KV has come


class Receiver:
    def __init__(
        self,
        context: Context[EngineEffect],
        limits: Limits,
        timeouts: Timeouts,
        table: RequestTable,
        in_flight: InFlight,
        links: Links,
        counters: Counters,
        kv_bytes_per_token: int,
    ) -> None:
        self.handoffs: dict[int, Handoff] = {}
        self.kv_bytes_per_token = kv_bytes_per_token
        self._context = context
        self._limits = limits
        self._timeouts = timeouts
        self._table = table
        self._in_flight = in_flight
        self._links = links
        self._counters = counters

    def choose_peer(self, request: Request, start: int, peers: tuple[str, ...]) -> str | None:
        """Whom to ask for the tokens from `start` on; None if it is better to compute them."""
        if _end(request) - start < self._limits.min_remote_tokens:
            return None
        usable = (url for url in peers if self._links.want(url, _REDIAL_FOR_S).problem is None)
        return next(usable, None)

    def open(self, request: Request, peer: str, peers: tuple[str, ...]) -> None:
        untried = peers[peers.index(peer) + 1 :]
        handoff = Handoff(self._context.mint_id(), request, peer, untried)
        self.handoffs[handoff.id] = handoff
        fetch = Fetch(
            id=handoff.id,
            labels=request.labels,
            tokens=request.tokens[: _end(request)],
            start=request.num_scheduled,
            is_long=request.is_long,
            priority=request.priority,
            salt=request.salt,
            adapter=request.adapter,
            room=request.room,
            age_s=self._context.now - request.born_at,
        )
        self._context.send(peer, fetch)
        self._context.send(request.link, Fetching(request.id, is_open=True))
        self._await_kv(handoff)

    def find(self, peer: str, id: int) -> Handoff | None:
        """None for a message that crossed the handoff's end."""
        handoff = self.handoffs.get(id)
        return handoff if handoff and handoff.peer == peer else None

    def receive(self, handoff: Handoff, chunk: Chunk, payload: Sized) -> None:
        request = handoff.request
        if not (
            request.num_scheduled == chunk.start < chunk.end <= _end(request)
            and len(payload) == (chunk.end - chunk.start) * self.kv_bytes_per_token
        ):
            self.fail(handoff, f"it sent {len(payload)} bytes for {chunk}, which was not due")
            return
        # A token counts as cached only if the prefill worker did not have to compute it either.
        request.cap_cached(chunk.num_cached)
        handoff.has_begun = True
        id, blocks = self._in_flight.begin_copy(CopyKind.WRITE, request, chunk.end)
        self._context.emit(WriteKV(id, blocks, chunk, payload))
        if chunk.end == _end(request):
            self._close(handoff, HandoffEnd.COMPLETED)
        else:
            self._await_kv(handoff)

    def settle(self, request: Request) -> None:
        """A request is ready once nothing more will come, and all that came is written."""
        if request.num_computed == request.num_scheduled and not self.handoff_of(request):
            self._table.move(request, Phase.READY)

    def check_known(self, peer: str, beat: Heartbeat) -> None:
        """A peer may be alive and yet have lost a handoff."""
        for handoff in self._handoffs_with(peer):
            if handoff.id <= beat.newest_id and handoff.id not in beat.handoffs:
                self.fail(handoff, "it no longer knows the handoff")

    def lose_peer(self, peer: str, problem: str) -> None:
        for handoff in self._handoffs_with(peer):
            self.fail(handoff, problem)

    def fail(self, handoff: Handoff, problem: str) -> None:
        """Keep what has arrived, and ask the next worker for the rest or compute it here."""
        request = handoff.request
        self._close(handoff, HandoffEnd.FAILED)
        peer = self.choose_peer(request, request.num_scheduled, handoff.untried)
        self._context.warn(
            f"The handoff of {request.labels.response_id} from {handoff.peer} failed: "
            f"{problem.rstrip('.')}. {peer or 'This worker'} will compute the rest."
        )
        if peer:
            self.open(request, peer, handoff.untried)
        else:
            self.settle(request)

    def reclaim(self, slack: float) -> bool:
        """Take back the last handoff in line, if this worker would be done with it first.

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
        self.settle(last.request)
        return True

    def cancel(self, request: Request) -> None:
        if handoff := self.handoff_of(request):
            self._close(handoff, HandoffEnd.CANCELLED)

    def handoff_of(self, request: Request) -> Handoff | None:
        return next((h for h in self.handoffs.values() if h.request is request), None)

    def _handoffs_with(self, peer: str) -> list[Handoff]:
        return [handoff for handoff in self.handoffs.values() if handoff.peer == peer]

    def _await_kv(self, handoff: Handoff) -> None:
        timeout_s = self._timeouts.queue_s
        problem = f"no KV came for {timeout_s:g} s"
        self._context.after(timeout_s, ("kv", handoff.request), lambda: self.fail(handoff, problem))

    def _close(self, handoff: Handoff, result: HandoffEnd) -> None:
        del self.handoffs[handoff.id]
        self._context.send(handoff.request.link, Fetching(handoff.request.id, is_open=False))
        self._context.deadlines.clear(("kv", handoff.request))
        self._counters.handoffs[result] += 1
        if result is not HandoffEnd.COMPLETED:
            handoff.request.cap_cached(handoff.request.num_scheduled)
            self._context.send(handoff.peer, Cancel(handoff.id))


def _end(request: Request) -> int:
    """Prefill stops one token short, so that only decode samples."""
    return len(request.tokens) - 1
