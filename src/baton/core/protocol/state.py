"""What a worker or a gateway reports of itself. The shell words it for /state and /metrics."""

from collections.abc import Iterable
from enum import StrEnum, auto
from typing import TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from baton.core.protocol.limits import Limits, Timeouts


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


class Wait(StrEnum):
    """What a request waits for."""

    # The shortages that keep a request from being admitted.
    SEAT = auto()
    KV_BLOCKS = auto()
    ADAPTER_SLOT = auto()
    LOAD_SLOT = auto()
    PLACE_TO_RUN = auto()
    EARLIER_PROMPTS = auto()
    # The other waits on a worker.
    TURN = auto()
    GRAMMAR = auto()
    ADAPTER = auto()
    GRAMMAR_AND_ADAPTER = auto()
    PREFIX = auto()
    REMOTE_KV = auto()
    KV_WRITE = auto()
    KV_SEND = auto()
    STEP_END = auto()
    NEXT_STEP = auto()
    PAUSE_END = auto()
    # The waits on a gateway.
    ANY_WORKER = auto()
    ANSWER = auto()


class HandoffEnd(StrEnum):
    COMPLETED = auto()
    FAILED = auto()
    CANCELLED = auto()
    RECLAIMED = auto()  # Decode took it back, since it would be done with the prompt sooner.


class Counters(Struct):
    """What has happened since the worker started."""

    steps: int = 0
    preemptions: int = 0
    drafts_run: int = 0
    drafts_accepted: int = 0
    blocks_restored: int = 0
    blocks_received: int = 0
    handoffs: dict[HandoffEnd, int] = field(default_factory=lambda: dict.fromkeys(HandoffEnd, 0))


class NextDeadline(Struct, frozen=True):
    kind: str
    in_s: float


class Waiter(Struct, frozen=True, kw_only=True):
    """A stream on a gateway, or a request on a worker."""

    id: str
    client_id: str | None
    phase: str
    age_s: float
    waits_for: Wait
    waits_on: str | None = None  # the worker or the request that `waits_for` refers to
    next_deadline: NextDeadline
    count: int | None = None  # how many choices this stands for, after `shorten`


class RequestState(Waiter, frozen=True, kw_only=True):
    num_tokens: int
    num_computed: int
    num_blocks: int
    holds: list[str]
    peer: str | None  # the prefill worker of its handoff


class PhaseSpan(Struct, frozen=True):
    phase: Phase
    start_s: float  # since the gateway took the request
    end_s: float


class TimelineState(Struct, frozen=True):
    """The phases of one choice in one attempt."""

    is_handoff: bool
    spans: list[PhaseSpan]


class StepRecord(Struct, frozen=True):
    """A past step: the terms of the cost model, and how long it took."""

    rows: int
    pairs: int
    context: int
    logit_rows: int
    duration_s: float
    core_share: float = 1.0


class HeldBlocks(Struct, frozen=True):
    """The blocks that requests hold, by their content. A shared block counts once."""

    full_attention: int
    windows: int
    state: int
    snapshots: int


class WorkerState(Struct, frozen=True, kw_only=True):
    limits: Limits
    timeouts: Timeouts
    kv_bytes_per_token: int
    counters: Counters
    num_requests: dict[Phase, int]
    num_loads: int
    num_held_seats: int
    num_free_blocks: int
    num_cached_blocks: int
    num_held_blocks: int
    held_blocks: HeldBlocks
    num_host_blocks: int
    num_held_adapter_slots: int
    num_stranded_transfers: int
    num_stranded_bytes: int
    peers: dict[str, str]  # for each prefill worker's URL, the state of the link or its problem
    # The rest is filled only where the `Inspect` command asks for it.
    requests: list[RequestState] | None = None
    timelines: list[TimelineState] | None = None
    recent_steps: list[StepRecord] | None = None
    violations: list[str] | None = None


_W = TypeVar("_W", bound=Waiter)


def shorten(waiters: Iterable[_W], limit: int | None) -> list[_W]:
    """Keep the first `limit` entries. A request's choices in one phase then count as one entry."""
    if limit is None:
        return list(waiters)
    kept: dict[tuple[str, str], _W] = {}
    for waiter in waiters:
        key = (waiter.id, waiter.phase)
        if key not in kept and len(kept) == limit:
            break
        first = kept.get(key, waiter)
        kept[key] = replace(first, count=(first.count or 0) + 1)
    return list(kept.values())
