"""What a router knows of each worker, and how it picks one: by cached prefix and remaining work."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field

from baton.core.protocol.events import Timing
from baton.core.protocol.limits import Limits
from baton.core.protocol.links import Link
from baton.core.protocol.messages import Generation, Role, Status, remaining_work

PREFIX_BLOCK = 32
_MAX_PREFIX_BLOCKS = 1 << 16


@dataclass(eq=False, slots=True)
class Stream:
    """A generation as its client sees it, across all attempts."""

    id: int
    generation: Generation
    opened_at: float
    hashes: list[bytes]  # of the prompt, in blocks of PREFIX_BLOCK
    max_tokens: int = 0  # the client's limit, or else the space that the context leaves
    output: list[int] = field(default_factory=list)
    attempt: "Attempt | None" = None
    sibling: int | None = None  # the stream of the first choice for the same prompt
    started_at: float | None = None  # when a worker first began to run it
    first_token_at: float | None = None
    handoff_s: float = 0.0  # the time spent in handoffs before the stream started
    fetching_since: float | None = None  # set while such a handoff is under way
    num_cached: int = 0
    num_resumes: int = 0
    fingerprint: dict[str, str] | None = None  # of the worker that began its output
    full_workers: set[str] = field(default_factory=set)  # URLs that refused it as overloaded
    num_losses: int = 0  # workers that were lost while they had it
    num_strikes: int = 0  # workers that were lost while running it, since its last token
    # The boots of the workers that share experts with the last one lost. They will end too.
    doomed: frozenset[str] = frozenset()

    @property
    def length(self) -> int:
        return len(self.generation.prompt) + len(self.output)

    def timing(self, now: float) -> Timing:
        started_at = now if self.started_at is None else self.started_at
        first_token_at = now if self.first_token_at is None else self.first_token_at
        queue_s = max(0.0, started_at - self.opened_at - self.handoff_s)
        return Timing(queue_s, self.handoff_s, first_token_at - started_at, now - first_token_at)

    def time_handoff(self, now: float, *, is_open: bool) -> None:
        if self.fetching_since is not None:
            self.handoff_s += now - self.fetching_since
        self.fetching_since = now if is_open and self.started_at is None else None


@dataclass(eq=False, slots=True)
class Attempt:
    """One submission of a stream to a decode worker."""

    id: int
    stream: Stream
    worker: "Worker"
    num_uncached: int  # tokens still to compute before the next output
    prefill: "Worker | None" = None  # the worker whose load includes them, until the attempt starts
    peers: tuple[str, ...] = ()  # the prefill workers that were suggested
    has_started: bool = False

    @property
    def work(self) -> int:
        return remaining_work(self.num_uncached, self.stream.max_tokens - len(self.stream.output))


@dataclass(eq=False, slots=True)
class Worker:
    """The router's view of a worker.

    Workers do not report what they have cached. `prefixes` is the router's guess: the block hashes
    of the prompts that it has sent there, with the most recent last.
    """

    link: Link
    given_role: Role
    given_id: str | None
    supervised: bool
    given_group: str | None = None
    is_leaving: bool = False
    attempts: dict[int, Attempt] = field(default_factory=dict)
    prefills: dict[int, int] = field(default_factory=dict)  # tokens to prefill, by attempt id
    prefixes: OrderedDict[bytes, None] = field(default_factory=OrderedDict)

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
        """None while the worker is not up."""
        if not self.link.is_up or self.link.heartbeat is None:
            return None
        return "draining" if self.is_leaving else self.link.heartbeat.status

    @property
    def takes_work(self) -> bool:
        return self.status in ("serving", "paused")

    @property
    def is_expected(self) -> bool:
        """Whether a supervisor will restart the worker if it dies."""
        return self.supervised and not self.is_leaving

    @property
    def may_return(self) -> bool:
        """Whether the worker will be restarted, or has perhaps only lost its connection."""
        beat = self.link.heartbeat
        was_staying = beat is not None and beat.status != "draining" and not self.is_leaving
        return self.is_expected or (self.link.was_just_up and was_staying)

    @property
    def limits(self) -> Limits | None:
        """The limits that the worker last announced. They are kept while it is down."""
        return self.link.hello.limits if self.link.hello else None

    @property
    def fingerprint(self) -> dict[str, str]:
        return self.link.hello.fingerprint if self.link.hello else {}

    @property
    def boot_id(self) -> str:
        return self.link.hello.boot_id if self.link.hello else ""

    @property
    def group(self) -> str | None:
        return self.given_group or (self.link.hello.group if self.link.hello else None)

    def find_group(self, workers: Iterable["Worker"]) -> list["Worker"]:
        """This worker, and those with which it shares its experts."""
        if not (group := self.group):
            return [self]
        others = (worker for worker in workers if worker.group == group)
        return list(dict.fromkeys([self, *others]))

    def max_tokens_for(self, stream: Stream) -> int:
        """How much of the stream's output fits here. A restart may have left a smaller pool."""
        assert self.limits is not None
        capacity = min(self.limits.max_model_len, self.limits.pool_tokens)
        return min(stream.max_tokens, capacity - len(stream.generation.prompt))

    def find_obstacle(self, stream: Stream) -> str | None:
        """Why this worker cannot continue the stream. None if no reason is known."""
        if stream.fingerprint is None or self.limits is None:
            return None
        differences = [
            f"{name} ({value}, not {stream.fingerprint.get(name)})"
            for name, value in self.fingerprint.items()
            if value != stream.fingerprint.get(name)
        ]
        if differences:
            return f"{self.id} differs in its {' and '.join(differences)}"
        if (max_tokens := self.max_tokens_for(stream)) <= len(stream.output):
            capacity = len(stream.generation.prompt) + max_tokens
            return f"{self.id} holds only {capacity:,} tokens of a request"
        return None

    def count_uncached(self, stream: Stream) -> int:
        count = stream.length
        for digest in stream.hashes:
            if digest not in self.prefixes:
                break
            count -= PREFIX_BLOCK
        return count

    def cost(self, stream: Stream) -> tuple[bool, bool, bool, int]:
        """A sort key: the worker with the lowest cost gets the stream.

        The gateway's own count of the worker's load is fresher than the worker's report, but only
        the report includes the work of other gateways. So the larger of the two counts.
        """
        assert self.link.heartbeat is not None
        counted = sum([a.work for a in self.attempts.values()]) + sum(self.prefills.values())
        load = max(counted, self.link.heartbeat.load)
        is_short = bool(stream.output) and self.max_tokens_for(stream) < stream.max_tokens
        is_doomed = self.boot_id in stream.doomed
        return self.status == "paused", is_doomed, is_short, load + self.count_uncached(stream)

    def remember(self, stream: Stream) -> None:
        """Assume that the worker now caches the stream's prompt."""
        assert self.limits is not None
        for digest in reversed(stream.hashes):  # The end of a prompt is forgotten before its start.
            self.prefixes[digest] = None
            self.prefixes.move_to_end(digest)
        capacity = min(self.limits.pool_tokens // PREFIX_BLOCK, _MAX_PREFIX_BLOCKS)
        while len(self.prefixes) > capacity:
            self.prefixes.popitem(last=False)


def sort_by_cost(workers: list[Worker], stream: Stream) -> list[Worker]:
    return workers if len(workers) == 1 else sorted(workers, key=lambda w: w.cost(stream))
