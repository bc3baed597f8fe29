"""A request on a worker, the phases it may pass through, and the table that owns it."""

import math
import sys
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from operator import attrgetter

from baton.core.engine.blocks import Allocation
from baton.core.protocol.context import Context
from baton.core.protocol.events import EngineEffect, Trace
from baton.core.protocol.messages import Labels, remaining_work
from baton.core.protocol.state import QUEUED, Phase, PhaseSpan, TimelineState, Wait
from baton.core.protocol.step import NO_TOKEN, Adapter, Sampling, Token

_DRAFT_WEIGHT = 0.25  # of one draft in the moving average of a request's acceptance rate
_PRIOR_ACCEPTANCE_RATE, _PRIOR_WEIGHT = 0.9, 0.01
_MAX_ENTRIES = 32  # in a timeline; beyond that, the newest replaces the one before it
_NUM_REMEMBERED = 1024


TRANSITIONS = {
    Phase.WAITING: {*QUEUED[1:], Phase.RECEIVING, Phase.RUNNING, Phase.SENDING, Phase.FINISHED},
    Phase.PREPARING: {Phase.WAITING, Phase.FINISHED},
    Phase.FOLLOWING: {Phase.WAITING, Phase.FINISHED},
    Phase.RECEIVING: {Phase.READY, Phase.WAITING, Phase.FINISHED},
    Phase.READY: {Phase.RUNNING, Phase.WAITING, Phase.FINISHED},
    Phase.RUNNING: {Phase.SENDING, Phase.WAITING, Phase.FINISHED},
    Phase.SENDING: {Phase.WAITING, Phase.FINISHED},
    Phase.FINISHED: set(),
}


@dataclass(slots=True)
class Timeline:
    """When a request entered each phase. It is kept after the request has ended."""

    response_id: str
    is_fetch: bool
    entries: list[tuple[Phase, float]]  # in seconds since the request's birth at its gateway

    def enter(self, phase: Phase, age_s: float) -> None:
        self.entries[_MAX_ENTRIES - 1 :] = [(phase, age_s)]

    def describe(self, age_s: float = 0.0) -> TimelineState:
        """A request that is still open has its last phase end at `age_s`."""
        spans = [
            PhaseSpan(phase, start_s, end_s)
            for (phase, start_s), (_, end_s) in pairwise([*self.entries, (Phase.FINISHED, age_s)])
            if phase is not Phase.FINISHED
        ]
        return TimelineState(self.is_fetch, spans)


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    """A generation, or a fetch: a request that samples nothing and whose KV goes to its owner.

    Two counters say how far it has come. The first `num_computed` tokens have their KV written.
    The first `num_scheduled` have it written or on its way, in a step or a copy. Prompt chunks,
    cache hits and received KV all just advance these counters. Steps that are planned ahead, and
    drafts, take `num_scheduled` beyond the known tokens, and a rejected draft takes it back.
    """

    link: str
    id: int
    labels: Labels
    tokens: list[int]
    num_prompt_tokens: int
    max_length: int  # of `tokens`
    salt: str
    system_length: int = 0
    order_key: tuple[int, float, int]  # priority, time of birth, serial; the lowest goes first
    may_hand_off: bool
    sampling: Sampling | None = None
    stop_ids: frozenset[int] = frozenset()
    adapter: Adapter | None = None
    room: str | None = None
    peers: tuple[str, ...] = ()
    # A model with long rope rotates all positions differently in a sequence that is longer than
    # its `short_context`. Such a sequence shares no KV with a short one, even its own past.
    is_long: bool = False
    next_token: int = NO_TOKEN  # after a fetch's tokens
    wanted_from: tuple[int, ...] = ()  # for each table, the first token that a fetch's owner needs

    phase: Phase = Phase.WAITING
    timeline: Timeline = field(init=False)
    shortage: Wait | None = None  # what admission lacked when it last tried
    handoff_block: bytes | None = None  # See `Admission.note_queued`.
    allocation: Allocation | None = None
    hashes: list[bytes] = field(default_factory=list)
    branch_point: int = 0  # where its tokens left the cached KV, when it was admitted
    num_scheduled: int = 0
    num_computed: int = 0
    num_cached: int = sys.maxsize  # tokens that no worker had to compute, once admitted
    num_offered: int = 0  # of a fetch's tokens, including those that its owner already had
    scheduled_at: float = -math.inf  # when it last got a row in a step
    has_started: bool = False
    prompt_logprobs: list[Token] | None = None  # those so far; None if none are owed
    acceptance_rate: float = 0.8  # the chance that a draft is right, if those before it were
    # The request whose prefix it waits for, and that prefix's length.
    leader: tuple["Request", int] | None = None

    def cap_cached(self, num_tokens: int) -> None:
        """The count only falls: after a preemption, a request's own blocks are not a cache hit."""
        self.num_cached = min(self.num_cached, num_tokens)

    def rate_drafts(self, num_drafted: int, num_accepted: int) -> None:
        """While no drafts run, the rate drifts to its prior, so that drafts are tried again."""
        if not num_drafted:
            self.acceptance_rate += _PRIOR_WEIGHT * (_PRIOR_ACCEPTANCE_RATE - self.acceptance_rate)
            return
        self.acceptance_rate = 1 - (1 - self.acceptance_rate) * (1 - _DRAFT_WEIGHT) ** num_accepted
        if num_accepted < num_drafted:
            self.acceptance_rate *= 1 - _DRAFT_WEIGHT

    @property
    def is_fetch(self) -> bool:
        return self.sampling is None

    @property
    def grammar(self) -> str | None:
        return self.sampling.grammar if self.sampling else None

    @property
    def priority(self) -> int:
        return self.order_key[0]

    @property
    def born_at(self) -> float:
        return self.order_key[1]

    @property
    def num_unscheduled(self) -> int:
        return max(0, len(self.tokens) - self.num_scheduled)

    @property
    def has_prompt_left(self) -> bool:
        return len(self.tokens) - self.num_scheduled > 1

    @property
    def is_streaming(self) -> bool:
        return not (self.is_fetch or self.has_prompt_left)

    @property
    def awaits_tokens(self) -> bool:
        """Whether its client would notice a long step as a gap between two tokens."""
        return self.is_streaming and self.num_scheduled + 1 < self.max_length

    @property
    def work(self) -> int:
        return remaining_work(
            len(self.tokens) - self.num_computed, self.max_length - len(self.tokens)
        )


by_order = attrgetter("order_key")


class RequestTable:
    """Every unfinished request. The lists are sorted views, and only `move` edits them."""

    def __init__(self, context: Context[EngineEffect]) -> None:
        self.by_link: dict[str, dict[int, Request]] = {}
        self.in_phase: dict[Phase, list[Request]] = {
            phase: [] for phase in Phase if phase is not Phase.FINISHED
        }
        self.holders: list[Request] = []  # those that hold memory
        self.loads: list[Request] = []  # those that count against max_inflight_loads
        self.ended: deque[Timeline] = deque(maxlen=_NUM_REMEMBERED)
        self._context = context
        self._queued_work = 0

    def __iter__(self) -> Iterator[Request]:
        """A snapshot, so that a loop may finish what it visits."""
        return iter([*self.holders, *(r for phase in QUEUED[::-1] for r in self.in_phase[phase])])

    def __len__(self) -> int:
        return len(self.holders) + self.num_queued

    @property
    def num_queued(self) -> int:
        return sum([len(self.in_phase[phase]) for phase in QUEUED])

    @property
    def work(self) -> int:
        """The remaining work of all requests, found without a walk through the queue."""
        return self._queued_work + sum(request.work for request in self.holders)

    def find(self, link: str, id: int) -> Request | None:
        return self.by_link.get(link, {}).get(id)

    def on_link(self, link: str) -> list[Request]:
        return list(self.by_link.get(link, {}).values())

    def add(self, request: Request) -> None:
        self.by_link.setdefault(request.link, {})[request.id] = request
        request.timeline = Timeline(request.labels.response_id, request.is_fetch, [])
        self._note_phase(request)
        self._enter(request)

    def move(self, request: Request, phase: Phase) -> None:
        assert phase in TRANSITIONS[request.phase], f"{request.phase} cannot become {phase}"
        for view in self.views_of(request):
            del view[bisect_left(view, request.order_key, key=by_order)]
        self._queued_work -= _queued_work(request)
        request.phase = phase
        self._note_phase(request)
        if phase is not Phase.FINISHED:
            self._enter(request)
            return
        self.ended.append(request.timeline)
        if request.labels.traceparent:
            self._context.emit(Trace(request.labels, request.timeline.describe()))
        del self.by_link[request.link][request.id]
        if not self.by_link[request.link]:
            del self.by_link[request.link]

    def views_of(self, request: Request) -> list[list[Request]]:
        own = self.in_phase[request.phase]
        if request.phase in QUEUED:
            return [own]
        if request.phase is Phase.RUNNING and not request.is_fetch:
            return [own, self.holders]
        return [own, self.holders, self.loads]

    def _note_phase(self, request: Request) -> None:
        request.timeline.enter(request.phase, self._context.now - request.born_at)

    def _enter(self, request: Request) -> None:
        for view in self.views_of(request):
            insort(view, request, key=by_order)
        self._queued_work += _queued_work(request)


def _queued_work(request: Request) -> int:
    if request.phase not in QUEUED:
        return 0
    return remaining_work(len(request.tokens), request.max_length - len(request.tokens))
