"""Connections that behave like TCP: ordered, and either late, silent or broken."""

from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from baton.core.protocol.events import LinkDown, LinkUp, Received, SharedEvent
from baton.core.protocol.messages import Hello, Message, find_mismatch
from baton.sim.world import Action, World


class Host(Protocol):
    name: str
    hello: Hello
    ends: dict[str, "End"]
    is_alive: bool
    is_silent: bool  # dead, with no kernel left to reset its connections

    def run(self, action: Action) -> None: ...

    def feed(self, event: SharedEvent) -> None: ...


@dataclass(eq=False)
class End:
    """One host's end of a connection."""

    host: Host
    link: str
    other: "End" = field(init=False)
    is_dialer: bool = False
    is_up: bool = False
    is_closed: bool = False
    unsent: list[Message] = field(default_factory=list)  # until the handshake ends
    incoming: deque[tuple[float, SharedEvent]] = field(default_factory=deque)


class Network:
    def __init__(self, world: World, delay_s: float) -> None:
        self.hosts: dict[str, Host] = {}
        self.delay_s = delay_s
        self._world = world
        self._partitions: list[tuple[str, str]] = []  # from, to
        self._stalled: list[End] = []
        self._callers = count(1)

    def dial(self, host: Host, url: str) -> None:
        ours = host.ends[url] = End(host, url, is_dialer=True)
        theirs = End(self.hosts[url], f"{host.name}#{next(self._callers)}")
        ours.other, theirs.other = theirs, ours
        self._post(theirs, LinkUp(theirs.link, host.hello))

    def send(self, end: End, message: Message) -> None:
        if end.is_up:
            self._post(end.other, Received(end.other.link, message))
        else:
            end.unsent.append(message)

    def close(self, end: End, *, notify: bool = True) -> None:
        end.is_closed = True
        if end.host.ends.get(end.link) is end:
            del end.host.ends[end.link]
        if notify:
            self.reset(end.other)

    def reset(self, end: End) -> None:
        self._post(end, LinkDown(end.link, "it closed the connection"))

    def connects(self, a: str, b: str) -> bool:
        return (a, b) not in self._partitions and (b, a) not in self._partitions

    def partition(self, source: str, target: str) -> None:
        self._partitions.append((source, target))

    def heal(self, source: str, target: str) -> None:
        self._partitions.remove((source, target))
        stalled, self._stalled = self._stalled, []
        for end in stalled:
            self._pump(end)

    def _post(self, end: End, event: SharedEvent) -> None:
        when = self._world.now + self._world.jitter(self.delay_s)
        end.incoming.append((when, event))
        self._world.at(when, lambda: self._pump(end))

    def _pump(self, end: End) -> None:
        if (end.other.host.name, end.host.name) in self._partitions:
            self._stalled.append(end)
        elif end.host.is_alive:
            end.host.run(lambda: self._read(end))
        elif not (end.host.is_silent or end.other.is_closed):
            self.reset(end.other)

    def _read(self, end: End) -> None:
        while end.incoming and end.incoming[0][0] <= self._world.now and end.host.is_alive:
            _, event = end.incoming.popleft()
            if not end.is_closed:
                self._deliver(end, event)

    def _deliver(self, end: End, event: SharedEvent) -> None:
        if isinstance(event, LinkDown):
            self.close(end, notify=False)
            if not (end.is_up or end.is_dialer):
                return  # The core never heard of this caller.
        elif isinstance(event, LinkUp):
            if mismatch := find_mismatch(event.hello.fingerprint, end.host.hello.fingerprint):
                self.close(end, notify=False)
                self._post(end.other, LinkDown(end.other.link, mismatch))
                return
            end.is_up, end.host.ends[end.link] = True, end
            if not end.is_dialer:
                self._post(end.other, LinkUp(end.other.link, end.host.hello))
            for message in end.unsent:
                self.send(end, message)
        end.host.feed(event)
