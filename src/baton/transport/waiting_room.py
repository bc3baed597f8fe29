"""Bounds the connections on which a server waits for its client, in time and in number."""

import asyncio
import resource
from collections import OrderedDict
from collections.abc import Callable

MAX_WAITING = 4096
_SHARE_OF_DESCRIPTORS = 8  # A worker has four rooms, and needs descriptors for its real work too.

PutOut = Callable[[], object]


class WaitingRoom:
    """A full room puts out its oldest member rather than refuse a new one.

    A client that behaves leaves again within moments, so stalled clients cannot lock it out. A
    member is known by the function that puts it out.
    """

    def __init__(self, timeout_s: float) -> None:
        num_descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        self.capacity = MAX_WAITING
        if num_descriptors != resource.RLIM_INFINITY:
            self.capacity = min(MAX_WAITING, num_descriptors // _SHARE_OF_DESCRIPTORS)
        self._timeout_s = timeout_s
        self._timers: OrderedDict[PutOut, asyncio.TimerHandle] = OrderedDict()

    def enter(self, member: PutOut) -> None:
        """A member that is inside already keeps its place and its deadline."""
        if member in self._timers:
            return
        if len(self._timers) >= self.capacity:
            self._put_out(next(iter(self._timers)))
        loop = asyncio.get_running_loop()
        self._timers[member] = loop.call_later(self._timeout_s, self._put_out, member)

    def move_to_back(self, member: PutOut) -> None:
        """Makes a member the last to be put out of a full room. Its deadline stays."""
        if member in self._timers:
            self._timers.move_to_end(member)

    def leave(self, member: PutOut) -> None:
        if timer := self._timers.pop(member, None):
            timer.cancel()

    def _put_out(self, member: PutOut) -> None:
        self.leave(member)
        member()
