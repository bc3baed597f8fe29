"""What a router knows of each worker, and how it picks one: by cached prefix and remaining work."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from baton.core.protocol.events import AttemptSpan, Timing
from baton.core.protocol.limits import Limits
from baton.core.protocol.links import Link
from baton.core.protocol.messages import Generation, Role, Status, Update, remaining_work

PREFIX_BLOCK = 32
_MAX_PREFIX_BLOCKS = 1 << 16
_MAX_ATTEMPTS_KEPT = 16

Source = Literal["given", "operator", "dns", "stale"]
"""How a router knows of a worker. A stale one was found by DNS, which no longer names it."""


@dataclass(eq=False, slots=True)
class Binding:
    """Ties all streams of a request to one kind of worker, so that one version makes the reply.

    The first attempt sets it. It is firm once there is output, and until then it lapses whenever
    none of the streams is placed.
    """

    version: str | None = None
    fingerprint: dict[str, str] | None = None
    is_firm: bool = False
    is_replay: bool = False  # Another gateway has begun the reply, so only the version is known.
    num_attempts: int = 0

    def attach(self, worker: "Worker") -> None:
        self.version, self.fingerprint = worker.version, worker.fingerprint
        self.num_attempts += 1

    def detach(self) -> None:
        self.num_attempts -= 1
        if not (self.num_attempts or self.is_firm):
            self.version, self.fingerprint = self.version if self.is_replay else None, None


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
    handoff_opened_at: float = 0.0  # of the last one, whether or not the stream had started
    num_cached: int = 0
    num_resumes: int = 0
    binding: Binding = field(default_factory=Binding)
    past_attempts: tuple[AttemptSpan, ...] = ()
    full_workers: set[str] = field(default_factory=set)  # URLs that refused it as overloaded
    num_losses: int = 0  # workers that were lost while they had it
    num_strikes: int = 0  # workers that were lost while running it, since its last token
    # The boot ids of workers that are about to exit: each has returned this stream as unavailable,
    # or shared experts with a worker that was lost.
    doomed: frozenset[str] = frozenset()

    @property
    def length(self) -> int:
        return len(self.generation.prompt) + len(self.output)

    def describe_attempts(self, now: float, *, is_lost: bool = False) -> tuple[AttemptSpan, ...]:
        """The last few attempts, including the present one."""
        if not (attempt := self.attempt):
            return self.past_attempts
        start_s, end_s = attempt.placed_at - self.opened_at, now - self.opened_at
        span = AttemptSpan(attempt.worker.id, start_s, end_s, is_lost)
        return (*self.past_attempts, span)[-_MAX_ATTEMPTS_KEPT:]

    def note_handoff(self, now: float, peer: str, *, has_failed: bool) -> None:
        start_s, end_s = self.handoff_opened_at - self.opened_at, now - self.opened_at
        span = AttemptSpan(peer, start_s, end_s, has_failed, is_handoff=True)
        self.past_attempts = (*self.past_attempts, span)[-_MAX_ATTEMPTS_KEPT:]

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
    placed_at: float
    # Until the attempt starts, those tokens count as this worker's load.
    prefill: "Worker | None" = None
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
    source: Source = "given"
    is_leaving: bool = False
    is_drained: bool = False  # It has left, and is listed only because DNS names it.
    last_boot_id: str = ""  # of the last process that was up
    last_role: Role | None = None  # in its last heartbeat
    num_restarts: int = 0
    # `Reloads` maintains the next five fields. Versions are given by their names.
    wanted_version: str | None = None  # the cluster's, if the worker has yet to load it
    next_version: str | None = None  # set while it drains or restarts in order to load this one
    is_stray: bool = False
    num_lost_loads: int = 0  # the times that it came back without the cluster's version
    load_problem: str | None = None  # why it cannot get that version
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
        return "draining" if self.is_leaving or self.is_changing else self.link.heartbeat.status

    @property
    def version(self) -> str | None:
        hello = self.link.hello
        return hello.version.name if hello and hello.version else None

    @property
    def update(self) -> Update | None:
        return self.link.heartbeat.update if self.link.heartbeat else None

    @property
    def is_changing(self) -> bool:
        """Whether the worker is out of service until it has loaded other weights."""
        is_next = self.is_stray and self.link.is_up and not self.load_problem
        return self.next_version is not None or (is_next and not self.is_terminating)

    @property
    def is_terminating(self) -> bool:
        """Whether the worker drains in order to exit, as after SIGTERM."""
        beat = self.link.heartbeat
        return beat is not None and beat.status == "draining" and self.next_version is None

    @property
    def takes_bound_work(self) -> bool:
        """Whether it would continue a begun reply, although it drains for new weights."""
        is_draining = self.link.is_up and self.next_version is not None
        return is_draining and not (self.is_leaving or self.group)

    @property
    def takes_work(self) -> bool:
        return self.status in ("serving", "paused")

    @property
    def is_expected(self) -> bool:
        """Whether the worker will be back if it exits: by a supervisor, or with new weights."""
        return (self.supervised or self.is_changing) and not self.is_leaving

    @property
    def may_return(self) -> bool:
        """Whether the worker will be restarted, or may be alive and only lack a connection."""
        link = self.link
        was_staying = link.heartbeat is not None and not self.is_terminating
        is_unreached = link.is_untried or (link.was_just_up and was_staying)
        return self.is_expected or (is_unreached and not self.is_leaving)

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

    def awaits_group_reload(self, workers: Iterable["Worker"]) -> bool:
        """Whether its group has come back with mixed weights, and will be told to load again."""
        if self.status != "starting" or not self.wanted_version or self.load_problem:
            return False
        return all(own.link.is_up or own.is_expected for own in self.find_group(workers))

    @property
    def _capacity(self) -> int:
        assert self.limits is not None
        return min(self.limits.max_model_len, self.limits.pool_tokens)

    def find_group(self, workers: Iterable["Worker"]) -> list["Worker"]:
        """This worker, and those with which it shares its experts."""
        if not (group := self.group):
            return [self]
        others = (worker for worker in workers if worker.group == group)
        return list(dict.fromkeys([self, *others]))

    def max_tokens_for(self, stream: Stream) -> int:
        """How much of the stream's output fits here. A restart may have left a smaller pool."""
        return min(stream.max_tokens, self._capacity - len(stream.generation.prompt))

    def find_obstacle(self, stream: Stream) -> str | None:
        """Why this worker cannot continue the stream. None if no reason is known."""
        binding = stream.binding
        if self.limits is None:
            return None
        if binding.version not in (None, self.version):
            return f"{self.id} has the weights {self.version}, not {binding.version}"
        begun = binding.fingerprint or self.fingerprint
        differences = [
            f"{name} ({value}, not {begun.get(name)})"
            for name, value in self.fingerprint.items()
            if value != begun.get(name)
        ]
        if differences:
            return f"{self.id} differs in its {' and '.join(differences)}"
        if stream.output and (max_tokens := self.max_tokens_for(stream)) <= len(stream.output):
            capacity = len(stream.generation.prompt) + max_tokens
            return f"{self.id} holds only {capacity:,} tokens of a request"
        return None

    def find_lasting_obstacle(self, stream: Stream) -> str | None:
        """Like `find_obstacle`, but for a worker that may be on its way to other weights."""
        version = stream.binding.version
        is_restarting = self.is_changing or not self.link.is_up
        coming = self.wanted_version if is_restarting and not self.load_problem else None
        if version and version != self.version and version in (self.next_version, coming):
            return None
        if self.next_version not in (None, version) and not self.takes_bound_work:
            return f"{self.id} is changing to the weights {self.next_version}"
        return self.find_obstacle(stream)

    def has_room_for(self, stream: Stream, *, whole: bool = False) -> bool:
        """Whether the stream's next token fits here or, with `whole`, its whole reply."""
        num_more = stream.generation.max_tokens if whole else 1
        return num_more is not None and stream.length + num_more <= self._capacity

    def count_uncached(self, stream: Stream) -> int:
        count = stream.length
        for digest in stream.hashes:
            if digest not in self.prefixes:
                break
            count -= PREFIX_BLOCK
        return count

    def cost(self, stream: Stream) -> tuple[bool, bool, bool, bool, int]:
        """A sort key: the worker with the lowest cost gets the stream.

        The gateway's own count of the worker's load is fresher than the worker's report, but only
        the report includes the work of other gateways. So the larger of the two counts.
        """
        assert self.link.heartbeat is not None
        counted = sum([a.work for a in self.attempts.values()]) + sum(self.prefills.values())
        load = max(counted, self.link.heartbeat.load)
        is_short = bool(stream.output) and self.max_tokens_for(stream) < stream.max_tokens
        is_doomed = self.boot_id in stream.doomed
        work = load + self.count_uncached(stream)
        return self.is_stray, self.status == "paused", is_doomed, is_short, work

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
