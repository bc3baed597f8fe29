"""The cluster's state: what operators have set, which all gateways must agree on.

Theory of operation

There is no leader and no database. The state is a small set of *facts*, each under a key, and every
gateway and every worker keeps a copy. When a link opens, both ends send all their facts. After
that, each passes on whatever changes its copy. Gateways do not know each other, so facts travel
between them through the workers, and the state lasts as long as any one process does.

Each fact has a stamp, and of two facts with one key the higher stamp wins. Copies therefore end up
equal whatever the order of the messages, and hearing an old fact again changes nothing. A *write*
is an operator's act, and counts one above every stamp that its gateway has seen. An *amendment* is
a gateway's own conclusion, such as that a roll of weights has ended. It keeps the count of the fact
that it amends, so it can never displace a later write.
"""

from collections.abc import Iterable
from typing import Literal, TypeVar

from msgspec import Struct

from baton.core.protocol.step import Adapter

MAX_REMOVALS = 1024
"""A removal is a fact too, or a stale copy would undo it. Only the newest are remembered."""


class Version(Struct, frozen=True):
    """One version of the model's weights."""

    digest: str  # of the tensors
    path: str  # where they were found

    @property
    def name(self) -> str:
        """What replies give as their `system_fingerprint`."""
        return f"fp_{self.digest[:16]}"


class _Fact(Struct, frozen=True, tag=True):
    @property
    def key(self) -> str:
        return type(self).__name__

    @property
    def is_removal(self) -> bool:
        return False


class Paused(_Fact, frozen=True):
    is_paused: bool


class NamedAdapter(_Fact, frozen=True):
    name: str
    adapter: Adapter | None  # None once it is unloaded

    @property
    def key(self) -> str:
        return f"adapter {self.name}"

    @property
    def is_removal(self) -> bool:
        return self.adapter is None


class Listing(_Fact, frozen=True):
    """An operator has added a worker, drained it, or undone the drain of a discovered one.

    A drain holds for one boot, since a later process at that address may be another pod.
    """

    url: str
    state: Literal["added", "drained", "kept"]
    boot_id: str = ""

    @property
    def key(self) -> str:
        return f"worker {self.url}"

    @property
    def is_removal(self) -> bool:
        return self.state != "added"


class Reloader(Struct, frozen=True):
    """A worker whose turn it is to reload. Gateways may know it by its id, or only by its URL."""

    id: str
    url: str
    boot_id: str  # of the process that was told to reload


class Target(_Fact, frozen=True, kw_only=True):
    """The weights that the workers should have. See `core/router/rollout.py`."""

    id: str  # A worker that has failed to load them tries again only for a target with another id.
    version: Version
    origins: frozenset[str]  # A worker that was started with another MODEL keeps that model.
    earlier: tuple[Version, ...] = ()  # During a roll, the versions that still serve.
    turn: tuple[Reloader, ...] = ()  # the worker or the group that is reloading
    problem: str | None = None  # why the last roll was undone


Fact = Paused | NamedAdapter | Listing | Target
_F = TypeVar("_F", Paused, NamedAdapter, Listing, Target)


class Stamp(Struct, frozen=True, order=True, array_like=True):
    count: int = 0
    writer: str = ""
    num_amendments: int = 0
    amender: str = ""


class Entry(Struct, frozen=True, array_like=True):
    stamp: Stamp
    fact: Fact


class ClusterState:
    """One process's copy of the cluster's state."""

    def __init__(self) -> None:
        self.entries: dict[str, Entry] = {}  # by key

    @property
    def is_paused(self) -> bool:
        return self._only(Paused) == Paused(True)

    @property
    def target(self) -> Target | None:
        return self._only(Target)

    def facts(self, kind: type[_F]) -> list[_F]:
        return [entry.fact for entry in self.entries.values() if isinstance(entry.fact, kind)]

    def stamp_of(self, fact: Fact) -> Stamp:
        """The stamp of whichever fact has this one's key."""
        entry = self.entries.get(fact.key)
        return entry.stamp if entry else Stamp()

    def merge(self, entries: Iterable[Entry]) -> list[Entry]:
        """Returns the entries that have changed this copy."""
        newer = [entry for entry in entries if entry.stamp > self.stamp_of(entry.fact)]
        self.entries |= {entry.fact.key: entry for entry in newer}
        if len(self.entries) > MAX_REMOVALS:
            removals = sorted(
                (e.stamp, key) for key, e in self.entries.items() if e.fact.is_removal
            )
            for _, key in removals[:-MAX_REMOVALS]:
                del self.entries[key]
        return [entry for entry in newer if entry.fact.key in self.entries]

    def _only(self, kind: type[_F]) -> _F | None:
        entry = self.entries.get(kind.__name__)
        return entry.fact if entry and isinstance(entry.fact, kind) else None
