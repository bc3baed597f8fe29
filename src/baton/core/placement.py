"""What a router knows of each worker, and how it picks one: by cached prefix and remaining work."""

from collections import OrderedDict
from dataclasses import dataclass, field

from baton.core.events import Timing
from baton.core.limits import Limits
from baton.core.links import Link
from baton.core.messages import Generation, Role, Status
from baton.core.request import remaining_work

PREFIX_BLOCK = 32
_MAX_PREFIX_BLOCKS = 1 << 16


@dataclass(eq=False, slots=True)
class Stream:
    """A generation as its client sees it, across all attempts."""

    id: int
    generation: Generation
    opened_at: float
    hashes: list[bytes]  # of the prompt, in blocks of PREFIX_BLOCK
    max_tokens: int = 0  # settled at each attempt, until there is output
    output: list[int] = field(default_factory=list)
    attempt: "Attempt | None" = None
    sibling: int | None = None
    started_at: float | None = None  # on any worker
    first_token_at: float | None = None
    handoff_s: float = 0.0
    num_cached: int = 0
    num_resumes: int = 0
    fingerprint: dict[str, str] | None = None  # of the worker that began its output
    full_workers: set[str] = field(default_factory=set)
    num_losses: int = 0  # workers that were lost while they had it
    num_strikes: int = 0  # of those, the ones that ran it, since its last token

    @property
    def length(self) -> int:
        return len(self.generation.prompt) + len(self.output)

    def timing(self, now: float) -> Timing:
        started_at = now if self.started_at is None else self.started_at
        first_token_at = now if self.first_token_at is None else self.first_token_at
        handoff_s = min(self.handoff_s, started_at - self.opened_at)
        queue_s = started_at - self.opened_at - handoff_s
        return Timing(queue_s, handoff_s, first_token_at - started_at, now - first_token_at)


@dataclass(eq=False, slots=True)
class Attempt:
    id: int
    stream: Stream
    worker: "Worker"
    num_uncached: int  # tokens still to compute before the next output
    prefill: "Worker | None" = None  # expected to compute them, until the attempt starts
    peers: tuple[str, ...] = ()
    has_started: bool = False

    @property
    def work(self) -> int:
        return remaining_work(self.num_uncached, self.stream.max_tokens - len(self.stream.output))


@dataclass(eq=False, slots=True)
class Worker:
    link: Link
    given_role: Role
    given_id: str | None
    supervised: bool
    is_leaving: bool = False
    attempts: dict[int, Attempt] = field(default_factory=dict)
    prefills: dict[int, int] = field(default_factory=dict)  # tokens expected, by attempt id
    prefixes: OrderedDict[bytes, None] = field(default_factory=OrderedDict)  # a guess, newest last

    @property
    def url(self) -> str:
        return self.link.name

    @property
    def id(self) -> str:
        return self.given_id or (self.link.hello.id if self.link.hello else self.url)

    @property
    def role(self) -> Role:
        beat = self.link.heartbeat
        return beat.role if beat and beat.role else self.given_role

    @property
    def status(self) -> Status | None:
        """None while it is not up."""
        if not self.link.is_up or self.link.heartbeat is None:
            return None
        return "draining" if self.is_leaving else self.link.heartbeat.status

    @property
    def takes_work(self) -> bool:
        return self.status in ("serving", "paused")

    @property
    def is_expected(self) -> bool:
        """Whether it will be back if it is down."""
        return self.supervised and not self.is_leaving

    @property
    def limits(self) -> Limits | None:
        """The last that are known, even while it is down."""
        return self.link.hello.limits if self.link.hello else None

    @property
    def fingerprint(self) -> dict[str, str]:
        return self.link.hello.fingerprint if self.link.hello else {}

    def can_continue(self, stream: Stream) -> bool:
        """Whether it would give the same text as the worker that began it, and has the room."""
        if not stream.output:
            return True
        assert self.limits is not None
        room = min(self.limits.max_model_len, self.limits.pool_tokens)
        fits = len(stream.generation.prompt) + stream.max_tokens <= room
        return fits and self.fingerprint == stream.fingerprint

    def count_uncached(self, stream: Stream) -> int:
        count = stream.length
        for digest in stream.hashes:
            if digest not in self.prefixes:
                break
            count -= PREFIX_BLOCK
        return count

    def cost(self, stream: Stream) -> tuple[bool, int]:
        """Our own count of its load is the fresher; its report includes other gateways' work."""
        assert self.link.heartbeat is not None
        counted = sum([a.work for a in self.attempts.values()]) + sum(self.prefills.values())
        load = max(counted, self.link.heartbeat.load)
        return self.status == "paused", load + self.count_uncached(stream)

    def remember(self, stream: Stream) -> None:
        assert self.limits is not None
        for digest in reversed(stream.hashes):  # A prefix outlasts its continuations.
            self.prefixes[digest] = None
            self.prefixes.move_to_end(digest)
        capacity = min(self.limits.pool_tokens // PREFIX_BLOCK, _MAX_PREFIX_BLOCKS)
        while len(self.prefixes) > capacity:
            self.prefixes.popitem(last=False)


def rank_workers(workers: list[Worker], stream: Stream) -> list[Worker]:
    """The best first."""
    return workers if len(workers) == 1 else sorted(workers, key=lambda w: w.cost(stream))
