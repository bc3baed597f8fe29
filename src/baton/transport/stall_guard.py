"""Bounds the connections on which a server waits for its client, in time and in number.

A server waits for a first byte, for headers, for a body, and for the next request. Each such wait
has a timeout. When too many connections wait at once, the server evicts those that have stalled
longest. It never refuses a new connection, so stalled clients cannot lock others out.

A healthy client also waits for a moment, and thousands may arrive together. A connection therefore
counts as stalled only after `STALLED_AFTER_S`, and until then the number may exceed the capacity.
`MAX_IN_BURST` bounds that excess, and with it the memory that a flood can take.
"""

import asyncio
import resource
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

MAX_WAITING = 4096
MAX_IN_BURST = 4 * MAX_WAITING
STALLED_AFTER_S = 1.0

_SWEEP_INTERVAL_S = 0.1
_SHARE_OF_DESCRIPTORS = 8  # A worker has four kinds of wait, and needs descriptors for work too.

Evict = Callable[[], object]
"""Ends one connection's wait. The function also serves as the connection's key."""


@dataclass(slots=True)
class _Wait:
    timeout: asyncio.TimerHandle
    progressed_at: float


class StallGuard:
    """The connections in one kind of wait."""

    def __init__(self, timeout_s: float) -> None:
        num_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.capacity = MAX_WAITING
        if num_descriptors != resource.RLIM_INFINITY:
            self.capacity = min(MAX_WAITING, num_descriptors // _SHARE_OF_DESCRIPTORS)
        self._timeout_s = timeout_s
        self._waits: OrderedDict[Evict, _Wait] = OrderedDict()  # the longest stalled first
        self._next_sweep: asyncio.TimerHandle | None = None

    def enter(self, evict: Evict) -> None:
        """Begin a wait. A connection that is waiting already keeps its place and its deadline."""
        if evict in self._waits:
            return
        if len(self._waits) >= MAX_IN_BURST:
            self._evict(next(iter(self._waits)))
        loop = asyncio.get_running_loop()
        timeout = loop.call_later(self._timeout_s, self._evict, evict)
        self._waits[evict] = _Wait(timeout, loop.time())
        self._plan_sweep()

    def note_progress(self, evict: Evict) -> None:
        """The connection has made progress, so it is not stalled. Its deadline stays."""
        if wait := self._waits.get(evict):
            wait.progressed_at = asyncio.get_running_loop().time()
            self._waits.move_to_end(evict)

    def leave(self, evict: Evict) -> None:
        if wait := self._waits.pop(evict, None):
            wait.timeout.cancel()

    def _plan_sweep(self) -> None:
        """The cutoff is fixed now and applied later, so that the event loop reads in between.

        Otherwise a server that was busy for a second would evict clients whose bytes lie unread.
        """
        if self._next_sweep is None and len(self._waits) > self.capacity:
            loop = asyncio.get_running_loop()
            cutoff = loop.time() - STALLED_AFTER_S
            self._next_sweep = loop.call_later(_SWEEP_INTERVAL_S, self._sweep, cutoff)

    def _sweep(self, cutoff: float) -> None:
        while len(self._waits) > self.capacity:
            evict, wait = next(iter(self._waits.items()))
            if wait.progressed_at > cutoff:
                break
            self._evict(evict)
        self._next_sweep = None
        self._plan_sweep()

    def _evict(self, evict: Evict) -> None:
        self.leave(evict)
        evict()
