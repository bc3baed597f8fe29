"""Gives a stream's events their ids, and finds the place again when a client sends one back.

Theory of operation

No gateway stores a reply. A client that has lost its stream sends the same request again with
`Last-Event-ID`, and whichever gateway gets it generates the reply anew and leaves out what the
client has. That is a *replay*. It works because a reply is a function of its request and of one
random number, the *nonce*: the response id, the seed and the ids of tool calls all derive from
those two, and each token becomes its events by itself, however the tokens were batched.

An event's id has the nonce, the name of the weights, the number of events sent in each *lane* (the
opening events, each choice, and the closing events), and a digest of the output behind those
events. A replay sends nothing until it has reached those counts and found the same digest. If it
finds another, as it may on a GPU, the client gets an error and no text.

The id is of no use without the request. Everything is derived with a key that covers the body and
the API key, so an id neither opens another client's reply nor tells anything of its text.
"""

import re
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from hashlib import blake2b
from operator import xor

import msgspec

from baton.api.errors import ApiError
from baton.api.output import Delta
from baton.api.prepared import PreparedRequest

HEADER = "Last-Event-ID"
END_OF_EVENT = b"\n\n"
"""A dialect yields this as a piece of its own. An event that ends otherwise gets no id."""

MAX_REPLAYED_CHOICES = 32
"""An id holds a count for each choice. A request with more gets one total, and no replay."""

_FORM = re.compile(
    r"([0-9a-f]{20})([0-9a-f]{8})([0-9a-f]{8})([0-9a-f]{0,16})"
    rf"\.(\d{{1,9}}(?:-\d{{1,9}}){{0,{MAX_REPLAYED_CHOICES + 1}}})\.([0-9a-f]{{16}})",
    re.ASCII,
)
_BYTES_PER_TURN = 64 << 10


@dataclass(frozen=True)
class Bookmark:
    """What an event's id says. A new reply has only the first two fields."""

    nonce: str = field(default_factory=lambda: secrets.token_hex(10))
    created: int = field(default_factory=lambda: int(time.time()))
    request_check: str = ""
    version: str | None = None
    counts: tuple[int, ...] = ()
    digest: int = 0

    @classmethod
    def parse(cls, text: str) -> "Bookmark":
        if not (found := _FORM.fullmatch(text.strip())):
            raise _refuse("this is not the id of an event that Baton has sent")
        nonce, created, check, version, counts, digest = found.groups()
        name = f"fp_{version}" if version else None
        lanes = tuple(map(int, counts.split("-")))
        return cls(nonce, int(created, 16), check, name, lanes, int(digest, 16))

    def derive_key(self, *parts: bytes) -> bytes:
        return blake2b(msgspec.msgpack.encode([self.nonce, *parts]), digest_size=32).digest()


class Cursor:
    """Adds ids to a stream's events.

    In a replay, it drops the events up to and including `last`.
    """

    def __init__(
        self, last: Bookmark, key: bytes, prepared: PreparedRequest, *, sends_ids: bool
    ) -> None:
        """This hashes the prompts, so it must run off the event loop."""
        self._last = last
        self._key = key
        self._sends_ids = sends_ids
        self.version = last.version
        num_choices = len(prepared.generations)
        self.is_replay = self.is_catching_up = bool(last.counts)
        needs_check = prepared.stream and (sends_ids or self.is_replay)
        self._check = _check_request(key, prepared) if needs_check else ""
        self._has_lanes = num_choices <= MAX_REPLAYED_CHOICES
        self._counts = [0] * (num_choices + 2)
        self._made = [0] * len(self._counts)  # For each lane, the digest of its output so far,
        self._sent = [0] * len(self._counts)  # and of the output behind its last event.
        # New events wait here until every lane has caught up with `last`.
        self._held: list[tuple[int, int, bytes]] = []
        self._prefix = ""
        if not self.is_replay:
            return
        if not prepared.stream:
            raise _refuse("only a streamed request can go on after an event")
        if last.request_check != self._check:
            raise _refuse(
                "the event belongs to another request. Send the same body with the same key, "
                "to a server with the same chat template, sampling defaults and adapters"
            )
        if not self._has_lanes or len(last.counts) != len(self._counts):
            raise _refuse(f"a reply with more than {MAX_REPLAYED_CHOICES} choices cannot go on")

    def open(self, pieces: Iterable[bytes], version: str | None) -> Iterator[bytes]:
        last, digits = self._last, (version or "").removeprefix("fp_")
        self._prefix = f"{last.nonce}{last.created:08x}{self._check}{digits}"
        return self._pass(0, pieces)

    def advance(self, delta: Delta, pieces: Iterable[bytes]) -> Iterator[bytes]:
        lane = 1 + delta.index
        if self._sends_ids or self.is_catching_up:
            output = (lane, self._made[lane], [token.id for token in delta.tokens], delta.events)
            digest = blake2b(repr(output).encode(), digest_size=8, key=self._key).digest()
            self._made[lane] = int.from_bytes(digest)
        return self._pass(lane, pieces)

    def close(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        yield from self._pass(len(self._counts) - 1, pieces)
        if self.is_catching_up:
            raise _diverged()

    def _pass(self, lane: int, pieces: Iterable[bytes]) -> Iterator[bytes]:
        rest = iter(pieces)
        if self.is_catching_up:
            yield from self._catch_up(lane, rest)
        for piece in rest:
            yield self._end_event(lane, self._made[lane]) if piece == END_OF_EVENT else piece

    def _catch_up(self, lane: int, pieces: Iterator[bytes]) -> Iterator[bytes]:
        """Skips the events that the client has.

        No socket write yields to the event loop meanwhile, so an empty piece now and then asks the
        writer to yield.
        """
        event = bytearray()
        for piece in pieces:
            if piece != END_OF_EVENT:
                event += piece
                if len(event) % _BYTES_PER_TURN < len(piece):
                    yield b""
                continue
            if self._counts[lane] < self._last.counts[lane]:
                self._count(lane, self._made[lane])
            else:
                self._held.append((lane, self._made[lane], bytes(event)))
            event.clear()
            if tuple(self._counts) == self._last.counts:
                yield from self._release()
                return

    def _release(self) -> Iterator[bytes]:
        if reduce(xor, self._sent) != self._last.digest:
            raise _diverged()
        self.is_catching_up = False
        for lane, digest, event in self._held:
            yield event + self._end_event(lane, digest)
        self._held.clear()

    def _count(self, lane: int, digest: int) -> None:
        self._counts[lane] += 1
        self._sent[lane] = digest

    def _end_event(self, lane: int, digest: int) -> bytes:
        if not self._sends_ids:
            return END_OF_EVENT
        if not self._has_lanes:
            self._count(0, digest)
            return f"\nid: {self._prefix}.{self._counts[0]}.{digest:016x}\n\n".encode()
        self._count(lane, digest)
        counts = "-".join(map(str, self._counts))
        return f"\nid: {self._prefix}.{counts}.{reduce(xor, self._sent):016x}\n\n".encode()


def _check_request(key: bytes, prepared: PreparedRequest) -> str:
    """A digest of the prompts, sampling and adapter, which depend on the gateway's settings too."""
    first, prompts = prepared.generations[0], prepared.generations[:: prepared.n]
    made = [[own.prompt for own in prompts], first.sampling, first.adapter and first.adapter.digest]
    return blake2b(msgspec.msgpack.encode(made), digest_size=4, key=key).hexdigest()


def _refuse(problem: str) -> ApiError:
    return ApiError(400, f"{HEADER}: {problem}.", param=HEADER, code="invalid_event_id")


def _diverged() -> ApiError:
    problem = (
        "The reply cannot go on: generated again, it differs from what was sent before. "
        f"Send the request without {HEADER} for a new reply."
    )
    return ApiError(409, problem, code="replay_differs", would_recur=True)
