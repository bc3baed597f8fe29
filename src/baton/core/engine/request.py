"""A request on a worker, the phases it may pass through, and the table that owns it."""

import math
import sys
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from operator import attrgetter

from baton.core.engine.blocks import Allocation
from baton.core.protocol.context import Context
from baton.core.protocol.messages import Labels, remaining_work
from baton.core.protocol.step import Adapter, History, Sampling, Token

_HIT_WEIGHT = 0.25
_HOPE, _HOPE_WEIGHT = 0.9, 0.01
_MAX_ENTRIES = 32  # in a timeline; beyond that, the newest replaces the one before it
_NUM_REMEMBERED = 1024


class Phase(StrEnum):
    WAITING = "waiting"  # holds nothing
    PREPARING = "preparing"  # holds no memory, and waits for its grammar or its adapter
    FOLLOWING = "following"  # holds nothing, and waits for a prefix that another is computing
    RECEIVING = "receiving"  # a prefill worker or the host tier is filling its blocks
    READY = "ready"  # nothing more will arrive; waits for a place among the running
    RUNNING = "running"
    SENDING = "sending"  # a fetch that is computed and not yet sent
    FINISHED = "finished"


QUEUED = (Phase.WAITING, Phase.PREPARING, Phase.FOLLOWING)
"""The phases in which a request holds no memory."""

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
    """When a request entered each phase. It outlasts the request, and holds nothing of it."""

    response_id: str
    is_fetch: bool
    entries: list[tuple[Phase, float]]  # in seconds since the request's birth at its gateway

    def enter(self, phase: Phase, age_s: float) -> None:
        self.entries[_MAX_ENTRIES - 1 :] = [(phase, age_s)]


@dataclass(eq=False, slots=True, kw_only=True)
class Request:
    """A generation, or a fetch: a request that samples nothing and whose KV goes to its owner.

    Two counts chase len(tokens). `num_scheduled` tokens have KV or a step or write on its way,
    and `num_computed` have it written. Chunks, cache hits and received KV all just advance them.
    Follow-ons and drafts take `num_scheduled` past the known tokens; a miss takes it back.
    """

    link: str
    id: int
    labels: Labels
    tokens: list[int]
    max_length: int  # of `tokens`
    salt: str
    rank: tuple[int, float, int]  # priority, time of birth, serial; the lowest goes first
    may_hand_off: bool
    sampling: Sampling | None = None
    history: History | None = None
    adapter: Adapter | None = None
    room: str | None = None
    peers: tuple[str, ...] = ()
    # A model with long rope rotates all positions differently in a sequence that is longer than
    # its `short_context`. Such a sequence shares no KV with a short one, even its own past.
    is_long: bool = False

    phase: Phase = Phase.WAITING
    timeline: Timeline = field(init=False)
    shortage: str | None = None  # what admission lacked when it last tried
    handoff_block: bytes | None = None  # See `Admission.note_queued`.
    allocation: Allocation | None = None
    hashes: list[bytes] = field(default_factory=list)
    num_scheduled: int = 0
    num_computed: int = 0
    num_cached: int = sys.maxsize  # tokens that no worker had to compute, once admitted
    num_sent: int = 0
    scheduled_at: float = -math.inf  # when it last got a row in a step
    has_started: bool = False
    scores: list[Token] | None = None  # so far, while the prompt's logprobs are owed
    hit_rate: float = 0.8  # the chance that a draft is right, if those before it were
    leader: tuple["Request", int] | None = None  # whom it follows, and up to which token

    def cap_cached(self, num_tokens: int) -> None:
        """The count only falls: after a preemption, a request's own blocks are no cache hit."""
        self.num_cached = min(self.num_cached, num_tokens)

    def rate_drafts(self, num_drafted: int, num_hit: int) -> None:
        """While none are tried the rate creeps up, so that they are tried again."""
        if not num_drafted:
            self.hit_rate += _HOPE_WEIGHT * (_HOPE - self.hit_rate)
            return
        self.hit_rate = 1 - (1 - self.hit_rate) * (1 - _HIT_WEIGHT) ** num_hit
        if num_hit < num_drafted:
            self.hit_rate *= 1 - _HIT_WEIGHT

    @property
    def is_fetch(self) -> bool:
        return self.sampling is None

    @property
    def grammar(self) -> str | None:
        return self.sampling.grammar if self.sampling else None

    @property
    def priority(self) -> int:
        return self.rank[0]

    @property
    def born_at(self) -> float:
        return self.rank[1]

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


by_rank = attrgetter("rank")


class RequestTable:
    """Every unfinished request. The lists are views in rank order, and only `move` edits them."""

    def __init__(self, context: Context) -> None:
        self.by_link: dict[str, dict[int, Request]] = {}
        self.in_phase: dict[Phase, list[Request]] = {
            phase: [] for phase in Phase if phase is not Phase.FINISHED
        }
        self.holders: list[Request] = []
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
        """Of all requests, without a walk through the queue."""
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
            del view[bisect_left(view, request.rank, key=by_rank)]
        self._queued_work -= _queued_work(request)
        request.phase = phase
        self._note_phase(request)
        if phase is not Phase.FINISHED:
            self._enter(request)
            return
        self.ended.append(request.timeline)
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
            insort(view, request, key=by_rank)
        self._queued_work += _queued_work(request)


def _queued_work(request: Request) -> int:
    if request.phase not in QUEUED:
        return 0
    return remaining_work(len(request.tokens), request.max_length - len(request.tokens))
