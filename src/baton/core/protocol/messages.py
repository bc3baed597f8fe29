"""Everything that one process says to another.

Whoever dials a link owns the requests on it: a gateway submits generations to a decode worker, and
a decode worker fetches KV from a prefill worker. The owner mints a new id for each attempt. An id
means something only on its link, and a link joins two boots, so nothing stale can match one.
"""

import math
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from baton.core.protocol.facts import Entry, Target, Version
from baton.core.protocol.limits import Limits
from baton.core.protocol.pressure import Pressure
from baton.core.protocol.state import WorkerState
from baton.core.protocol.step import NO_TOKEN, Adapter, Blocks, Sampling, Token

Role = Literal["prefill", "decode"]
Status = Literal["starting", "serving", "paused", "draining"]
PauseMode = Literal["abort", "retract", "in_place"]

_WORK_HORIZON = 256  # Most requests stop long before max_tokens, so only this much output counts.


class Reason(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"  # by an operator
    CANCELLED = "cancelled"  # whoever wanted the result has left
    INVALID = "invalid"  # it can never fit
    OVERLOADED = "overloaded"
    UNAVAILABLE = "unavailable"  # another worker may be able to serve it
    DEADLINE = "deadline"
    ERROR = "error"


class Outcome(Struct, frozen=True):
    reason: Reason
    message: str = ""
    would_recur: bool = False  # A retry would most likely end the same way.


class Labels(Struct, frozen=True):
    """The names by which people know a request. Many requests may share them."""

    response_id: str
    client_id: str | None = None
    traceparent: str | None = None  # of the gateway's span, if the request is traced

    @property
    def names(self) -> list[str]:
        return [name for name in (self.response_id, self.client_id) if name is not None]


class Generation(Struct, frozen=True, kw_only=True):
    """One continuation of one prompt."""

    labels: Labels
    prompt: list[int]
    max_tokens: int | None  # None fills the context
    sampling: Sampling
    stop_ids: frozenset[int] = frozenset()
    priority: int = 0  # lower goes first
    salt: str = ""  # only requests with equal salts share cached blocks
    system_length: int = 0  # Other prompts probably share this many leading tokens.
    wants_prompt_logprobs: bool = False  # wants the logprobs of the prompt's tokens
    peer: str | None = None  # the prefill worker that a third-party router has warmed
    room: str | None = None  # that router's id for the request's prefill and decode legs
    adapter: Adapter | None = None


def remaining_work(num_to_compute: int, num_to_generate: int) -> int:
    """A request's share of a worker's load, in tokens."""
    return num_to_compute + min(num_to_generate, _WORK_HORIZON)


class Hello(Struct, frozen=True, kw_only=True):
    """Who is at the other end of a link. Only workers have limits."""

    id: str
    boot_id: str
    pid: int
    fingerprint: dict[str, str]
    peer_timeout_s: float
    limits: Limits | None = None
    kernels: str | None = None
    group: str | None = None  # Workers with the same name here share experts, and end together.
    version: Version | None = None
    origin: str = ""  # the MODEL that the worker was started with, whatever it has loaded since


def find_mismatch(ours: dict[str, str], theirs: dict[str, str]) -> str | None:
    """A gateway has no weights, so only what both fingerprints hold is compared."""
    differences = [
        f"{name} is {value} here and {theirs[name]} there"
        for name, value in ours.items()
        if theirs.get(name, value) != value
    ]
    return "; ".join(differences) or None


class _Message(Struct, frozen=True, tag=True):
    pass


# From a request's owner.


class Submit(_Message, frozen=True, kw_only=True):
    id: int
    generation: Generation
    output: list[int]  # what earlier attempts produced
    age_s: float
    queue_s: float | None  # how long it may still queue; None once it has run somewhere
    peers: tuple[str, ...]  # prefill workers, best first


class Fetch(_Message, frozen=True, kw_only=True):
    """Asks for the KV of tokens[start:] that the sequence still needs after its last token."""

    id: int
    labels: Labels
    tokens: list[int]
    start: int
    next_token: int = NO_TOKEN  # the one after `tokens`. See `Limits.has_drafter`.
    block_size: int  # the owner's block size, which decides where its windows start
    is_long: bool = False
    priority: int
    salt: str
    system_length: int = 0
    adapter: Adapter | None
    room: str | None
    age_s: float


class Taken(_Message, frozen=True):
    """The owner of a fetch has read all that was offered, up to token `end`."""

    id: int
    end: int


class Cancel(_Message, frozen=True):
    id: int


# To a request's owner.


class Fetching(_Message, frozen=True):
    """A handoff for the request has opened or closed. The gateway times the wait in between."""

    id: int
    is_open: bool
    peer: str = ""  # the prefill worker's URL
    has_failed: bool = False


class Started(_Message, frozen=True):
    id: int
    num_cached: int  # prompt tokens that no worker had to compute


class PromptLogprobs(_Message, frozen=True):
    """The logprobs of the prompt's tokens after the first. It comes before any output."""

    id: int
    tokens: tuple[Token, ...]


class Output(_Message, frozen=True):
    id: int
    tokens: tuple[Token, ...]


class PoolInfo(_Message, frozen=True):
    """How to read the sender's KV pool. It is sent once on a link, before the first offer."""

    description: bytes  # Only the transport reads it.


class Offer(_Message, frozen=True):
    """The KV of the tokens from `start` to `end` may be read from these blocks of the sender.

    A windowed table leaves out the tokens before the owner's last window. The recurrent state is
    that at `end`. It comes with the last offer, and with some of the others.
    """

    id: int
    start: int
    end: int
    blocks: Blocks
    num_cached: int


class Confirmed(_Message, frozen=True):
    """The answer to `Taken`: the sender held the blocks until then, so what was read is right."""

    id: int
    end: int


class Finished(_Message, frozen=True):
    """The last tokens travel with the outcome, so that a crash cannot separate the two."""

    id: int
    outcome: Outcome
    tokens: tuple[Token, ...] = ()


# Operators' commands.


class Abort(_Message, frozen=True):
    """Ends the requests that have a label that equals `rid` or begins with `prefix`."""

    rid: str | None = None
    prefix: str | None = None

    def matches(self, labels: Labels) -> bool:
        return any(
            name == self.rid or (self.prefix is not None and name.startswith(self.prefix))
            for name in labels.names
        )


class Pause(_Message, frozen=True):
    mode: PauseMode


class Continue(_Message, frozen=True):
    pass


class Flush(_Message, frozen=True):
    pass


class SetRole(_Message, frozen=True):
    role: Role


class Inspect(_Message, frozen=True):
    audit: bool = False
    num_requests: int | None = 0  # how many to describe, the oldest first; None for all
    timelines_of: str | None = None  # a response id
    recent_steps: bool = False


class Check(_Message, frozen=True):
    """Read a checkpoint beside the steps, and reply with its version or with what is wrong."""

    path: str


Command = Abort | Pause | Continue | Flush | SetRole | Inspect | Check


class Call(_Message, frozen=True):
    id: int
    command: Command
    is_for_cluster: bool = False  # A pause is then held in the cluster's state, not by the worker.


class Reply(_Message, frozen=True):
    id: int
    aborted: tuple[str, ...] = ()  # response ids
    num_flushed: int = 0
    state: WorkerState | None = None
    version: Version | None = None
    problem: str | None = None


class Reload(_Message, frozen=True):
    """Finish your requests, and start again with these weights, if you are ready for them."""

    digest: str


# Between the members of a group. See `core/engine/lockstep.py`.


class Member(_Message, frozen=True, kw_only=True):
    """The first message from each end."""

    id: str
    rank: int
    layout: str  # what all members must agree on, in words
    store: str | None = None  # Rank 0 says where the members meet to connect their collectives.


class MemberState(_Message, frozen=True):
    num_steps: int = 0  # The sender has launched at least this many.
    has_streams: bool = False  # The others then keep their steps short too.
    is_draining: bool = False
    is_drained: bool = False
    is_reloading: bool = False  # It drains in order to start again with new weights.


class GroupEnded(_Message, frozen=True):
    problem: str


# In both directions.


class Share(_Message, frozen=True):
    """Some or all of the sender's copy of the cluster's state."""

    entries: tuple[Entry, ...]


class Update(Struct, frozen=True):
    """How far a worker is on its way to another version of the weights."""

    phase: Literal["checking", "ready", "reloading", "failed"]
    target_id: str
    version: Version
    problem: str | None = None

    def is_for(self, target: Target) -> bool:
        return (self.target_id, self.version.digest) == (target.id, target.version.digest)


class Heartbeat(_Message, frozen=True, kw_only=True):
    role: Role | None = None  # None from a gateway
    status: Status = "serving"
    load: int = 0  # the work that remains, in tokens
    load_of_others: int = 0  # the part of `load` that is not fetches on this link
    update: Update | None = None
    pressure: Pressure | None = None
    step_age_s: float = 0.0  # how long the present step has run; 0 if there is none
    step_timeout_s: float = math.inf  # the sender's, which may be longer than the receiver's
    handoffs: tuple[int, ...] = ()  # the fetches on this link that are still known,
    newest_id: int = 0  # among those up to this one; later ones were still on their way


Message = (
    Submit
    | Fetch
    | Taken
    | Cancel
    | Fetching
    | Started
    | PromptLogprobs
    | Output
    | PoolInfo
    | Offer
    | Confirmed
    | Finished
    | Call
    | Reply
    | Reload
    | Share
    | Member
    | MemberState
    | GroupEnded
    | Heartbeat
)
