"""What a shell tells the core (events), and what the core has it do (effects).

A shell carries out effects in order. Steps end in the order of their launch. Stores and
restores of KV run in one order of their own. Reads of KV from a peer may end in any order.
After `LinkDown` or `Close`, nothing more arrives from that connection, and sends to it are dropped.
"""

from msgspec import Struct

from baton.core.protocol.facts import NamedAdapter, Version
from baton.core.protocol.messages import (
    Command,
    Generation,
    Hello,
    Labels,
    Member,
    Message,
    Offer,
    Outcome,
    Reply,
    Role,
)
from baton.core.protocol.state import TimelineState
from baton.core.protocol.step import Adapter, Blocks, Result, Step, Token


class _Record(Struct, frozen=True):
    pass


# Events for the engine and the router. A dialed link is named by its URL.


class Tick(_Record, frozen=True):
    """`next_deadline` has come."""


class LinkUp(_Record, frozen=True):
    link: str
    hello: Hello


class LinkDown(_Record, frozen=True):
    link: str
    problem: str


class Received(_Record, frozen=True):
    link: str
    message: Message


class Drain(_Record, frozen=True):
    """Take no more requests, give the present ones this long, and exit."""

    timeout_s: float


# Events for the engine.


class StepDone(_Record, frozen=True):
    results: list[Result]  # one for each slice
    duration_s: float  # without its wait behind earlier steps; 0 if it was abandoned
    core_share: float = 1.0  # how much of the shared cores it had, on average


class CopyDone(_Record, frozen=True):
    """A store or a restore no longer touches its blocks."""

    id: int


class ReadDone(_Record, frozen=True, tag=True):
    """A read no longer touches its blocks. After a problem, they may hold anything."""

    id: int
    problem: str | None = None


class GrammarCompiled(_Record, frozen=True):
    """A grammar that is faulty compiles too. It fails its request at the first token."""

    grammar: str


class AdapterLoaded(_Record, frozen=True):
    slot: int
    has_failed: bool = False


class WeightsChecked(_Record, frozen=True):
    id: int
    version: Version | None
    problem: str | None = None


class JoinGroup(_Record, frozen=True):
    """The first event of a worker that shares its experts with others."""

    member: Member
    urls: tuple[str, ...]  # of all members, by rank


class GroupConnected(_Record, frozen=True):
    pass


class StepStalled(_Record, frozen=True):
    """The answer to `CheckStep`. It also comes unasked when an exchange with a member fails."""

    is_waiting: bool  # for another member of the group
    id: int | None = None  # of the step that was checked, which may have ended since


# Events for the router.


class OpenStream(_Record, frozen=True):
    stream: int
    generation: Generation
    sibling: int | None = None  # an earlier choice for the same prompt
    age_s: float = 0.0  # how long the request's upload and preparation have taken
    first: int | None = None  # the request's first stream. All its streams use one version.
    version: str | None = None  # the name of that version, if the reply was begun elsewhere


class CloseStream(_Record, frozen=True):
    stream: int
    outcome: Outcome


class Operate(_Record, frozen=True):
    """An operator's command for all workers, or for the one at `url`."""

    id: int
    command: Command
    url: str | None = None


class AddWorker(_Record, frozen=True):
    url: str
    role: Role
    id: str | None = None  # until the worker names itself
    supervised: bool = False  # A supervisor restarts the worker if it dies.
    group: str | None = None  # A launcher knows this before the worker says it in its hello.
    by_operator: bool = False  # If True, every gateway adds the worker or undoes its drain.


class RemoveWorker(_Record, frozen=True):
    """An operator drains a worker and its group, on every gateway."""

    url: str
    has_moved: bool = False  # The worker has another URL now, and only this one is dropped.


class Discovered(_Record, frozen=True):
    """All the workers that DNS names at present."""

    roles: dict[str, Role]  # by URL


class SetAdapter(_Record, frozen=True):
    """An operator has loaded or unloaded an adapter."""

    named: NamedAdapter


class UpdateWeights(_Record, frozen=True):
    id: int
    path: str


# Effects of the engine and the router.


class Dial(_Record, frozen=True):
    """Connect. Messages that are sent meanwhile wait until the peer is authenticated."""

    link: str


class Send(_Record, frozen=True):
    link: str
    message: Message


class Close(_Record, frozen=True):
    link: str


class Log(_Record, frozen=True):
    text: str
    warning: bool = False


class Exit(_Record, frozen=True):
    problem: str | None = None
    is_stuck: bool = False


# Effects of the engine.


class Launch(_Record, frozen=True):
    step: Step


class AbandonStep(_Record, frozen=True):
    """Nobody needs this launched step any more, so it may stop early. It still ends in its turn."""

    id: int


class ConnectGroup(_Record, frozen=True):
    """Connect the group's collectives, before any step."""

    store: str


class CheckStep(_Record, frozen=True):
    """A step of a group is overdue. Find out whether this worker computes, or only waits."""

    id: int


class CompileGrammar(_Record, frozen=True):
    """Compile a grammar off the step thread, so that no step waits for it."""

    grammar: str


class DropGrammar(_Record, frozen=True):
    """Forget a compiled grammar, once the steps that are already launched have run."""

    grammar: str


class LoadAdapter(_Record, frozen=True):
    """Load an adapter off the step thread. No step uses this slot meanwhile."""

    slot: int
    adapter: Adapter


class CheckWeights(_Record, frozen=True):
    """Off the step thread, check that this worker could load a checkpoint, and keep a copy."""

    id: int
    path: str
    digest: str | None  # the digest that the checkpoint must have, if that is known


class Trace(_Record, frozen=True):
    """A request that is traced has ended on this worker."""

    labels: Labels
    timeline: TimelineState


class ExpectReads(_Record, frozen=True, tag=True):
    """A peer is about to read from our pool. Some transports have to poll for that."""


class OpenReader(_Record, frozen=True, tag=True):
    link: str
    description: bytes  # of the peer's pool


class ReadKV(_Record, frozen=True, tag=True):
    """Read what a peer has offered into `blocks`. The state is left out if it has no blocks here.

    The read may overwrite the rest of a table's last block, but nothing before the table's start.
    """

    id: int
    link: str
    offer: Offer
    starts: tuple[int, ...]  # For each table, the first token. Its first block holds it.
    blocks: Blocks


class CloseReader(_Record, frozen=True, tag=True):
    """Cancel the reads from this peer, if the transport can. Each still reports its end."""

    link: str


class StoreKV(_Record, frozen=True, tag=True):
    """Copy each of these blocks to its slot in the host tier."""

    id: int
    blocks: tuple[int, ...]
    slots: tuple[int, ...]


class RestoreKV(_Record, frozen=True, tag=True):
    id: int
    blocks: tuple[int, ...]
    slots: tuple[int, ...]


# Effects of the router.


class Timing(_Record, frozen=True):
    """Where a stream's time went. The parts add up to its age."""

    queue_s: float
    handoff_s: float
    prefill_s: float  # on the decode worker, until the first token
    decode_s: float

    @property
    def total_s(self) -> float:
        return self.queue_s + self.handoff_s + self.prefill_s + self.decode_s


class AttemptSpan(_Record, frozen=True):
    """The time that a stream spent on one worker, in seconds since the stream was opened."""

    worker: str
    start_s: float
    end_s: float
    is_lost: bool = False  # The worker was lost, or else the handoff failed.
    is_handoff: bool = False  # The worker computed the prompt for another.


class DeliverPromptLogprobs(_Record, frozen=True):
    stream: int
    tokens: tuple[Token, ...]


class Deliver(_Record, frozen=True):
    stream: int
    tokens: tuple[Token, ...]
    num_cached: int
    version: str | None = None  # the name of the weights


class StreamEnded(_Record, frozen=True):
    """Comes exactly once for each stream, with its last tokens."""

    stream: int
    outcome: Outcome
    tokens: tuple[Token, ...]
    num_cached: int
    timing: Timing
    version: str | None = None
    num_resumes: int = 0
    attempts: tuple[AttemptSpan, ...] = ()


class Answered(_Record, frozen=True):
    id: int
    aborted: frozenset[str]  # response ids
    replies: dict[str, Reply | None]  # by URL; None where none came in time
    refusal: str | None = None  # why the command went to nobody


class Unresponsive(_Record, frozen=True):
    """This process went silent and has not come back."""

    url: str
    pid: int


class WorkerRemoved(_Record, frozen=True):
    url: str


class AdapterChanged(_Record, frozen=True):
    """An operator has loaded or unloaded an adapter, through this gateway or another."""

    named: NamedAdapter


class UpdateEnded(_Record, frozen=True):
    """Comes exactly once for each `UpdateWeights`: with the new version, or with the problem."""

    id: int
    version: Version | None
    problem: str | None


Copy = StoreKV | RestoreKV
Transfer = ExpectReads | OpenReader | ReadKV | CloseReader
SharedEvent = Tick | LinkUp | LinkDown | Received | Drain
GroupEvent = JoinGroup | GroupConnected | StepStalled
Prepared = GrammarCompiled | AdapterLoaded | WeightsChecked
EngineEvent = SharedEvent | StepDone | CopyDone | ReadDone | Prepared | GroupEvent
RosterEvent = AddWorker | RemoveWorker | Discovered
OperatorEvent = Operate | SetAdapter | UpdateWeights
RouterEvent = SharedEvent | OpenStream | CloseStream | RosterEvent | OperatorEvent
SharedEffect = Dial | Send | Close | Log | Exit
StepEffect = Launch | AbandonStep | ConnectGroup | CheckStep
Prepare = CompileGrammar | DropGrammar | LoadAdapter | CheckWeights
EngineEffect = StepEffect | Copy | Transfer | Prepare | Trace
StreamEffect = DeliverPromptLogprobs | Deliver | StreamEnded
RouterEffect = StreamEffect | Answered | UpdateEnded | AdapterChanged | Unresponsive | WorkerRemoved
Effect = SharedEffect | EngineEffect | RouterEffect
