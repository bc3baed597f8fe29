"""Knows which peers are alive and making progress, and redials those that are not.

A link is up once the peer has been authenticated and has sent its first heartbeat. Both ends send
four heartbeats for each peer timeout. A link is dropped when its connection closes, when the peer
is silent for the peer timeout, or when a dialed peer's heartbeat shows that its step is stuck.
The end that dialed then redials with back-off, and the other end forgets the link.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Never, assert_never

from baton.core.protocol.context import Context
from baton.core.protocol.events import Close, Dial, LinkDown, LinkUp, Log, Received
from baton.core.protocol.limits import Timeouts
from baton.core.protocol.messages import Heartbeat, Hello, Message

_BEATS_PER_TIMEOUT = 4
_FIRST_REDIAL_S = 0.05
_REDIAL_GROWTH = 1.3  # A peer that comes back is noticed at most this much later.
_LAST_REDIAL_S = 1.0
_STARTING_REDIAL_S = 0.1


@dataclass(eq=False, slots=True)
class Link:
    name: str
    wanted_until: float | None  # how long to keep redialing; None where the peer dialed us
    state: Literal["connecting", "up", "down"] = "connecting"
    hello: Hello | None = None  # This and the heartbeat are kept after the connection closes.
    heartbeat: Heartbeat | None = None
    problem: str | None = None  # why it is not up; None on the first try
    is_starting: bool = False  # The peer is known to be loading, so failed dials are not logged.
    was_just_up: bool = False  # The link is down, but no dial has failed: the peer may be alive.
    heard_at: float = 0.0
    redial_s: float = _FIRST_REDIAL_S

    @property
    def is_untried(self) -> bool:
        """Whether the first dial is still under way, so that nothing is known of the peer."""
        return not self.is_up and self.problem is None

    @property
    def is_up(self) -> bool:
        return self.state == "up"

    @property
    def title(self) -> str:
        """The peer's name in the log: its id, once that is known, and its address."""
        return f"{self.hello.id} ({self.name})" if self.hello else self.name


class Links:
    def __init__(
        self,
        context: Context[Never],
        timeouts: Timeouts,
        heartbeat_for: Callable[[str], Heartbeat],
        on_message: Callable[[str, Message], None],
        on_lost: Callable[[Link], None],
        on_up: Callable[[Link], None] = lambda link: None,
        on_connected: Callable[[Link], None] = lambda link: None,
    ) -> None:
        """Messages that `on_connected` sends arrive before the first heartbeat."""
        self.by_name: dict[str, Link] = {}
        self._context = context
        self._timeouts = timeouts
        self._heartbeat_for = heartbeat_for
        self._on_message = on_message
        self._on_up = on_up
        self._on_connected = on_connected
        self._on_lost = on_lost

    def handle(self, event: LinkUp | LinkDown | Received) -> None:
        match event:
            case Received():
                if self._hear(event):
                    self._on_message(event.link, event.message)
            case LinkUp():
                self._connected(event)
            case LinkDown():
                self.drop(self.by_name[event.link], event.problem)
            case _:
                assert_never(event)

    def want(self, url: str, for_s: float = math.inf) -> Link:
        """Dial `url` unless there is a link to it already, and keep redialing for `for_s`."""
        link = self.by_name.get(url)
        if link is None:
            link = self.by_name[url] = Link(url, wanted_until=None)
            self._dial(link)
        link.wanted_until = self._context.now + for_s
        return link

    def forget(self, link: Link) -> None:
        self._disconnect(link)
        del self.by_name[link.name]

    def beat(self) -> None:
        """Tell each peer that dialed us, at once, that our role, status or load has changed."""
        for link in self.by_name.values():
            if link.wanted_until is None:
                self._beat(link)

    def drop(self, link: Link, problem: str) -> None:
        self._disconnect(link)
        if link.wanted_until is not None and not link.is_starting and problem != link.problem:
            self._context.warn(f"No link to {link.title}: {problem}.")
        link.was_just_up, link.state, link.problem = link.is_up, "down", problem
        if link.wanted_until is None:
            del self.by_name[link.name]
        else:
            self._context.after(link.redial_s, ("redial", link), lambda: self._redial(link))
            longest_s = _STARTING_REDIAL_S if link.is_starting else _LAST_REDIAL_S
            link.redial_s = min(_REDIAL_GROWTH * link.redial_s, longest_s)
        self._on_lost(link)

    def _connected(self, event: LinkUp) -> None:
        link = self.by_name.get(event.link)
        if link is None:
            link = self.by_name[event.link] = Link(event.link, wanted_until=None)
        if link.hello is None or link.hello.boot_id != event.hello.boot_id:
            link.heartbeat = None
        link.hello = event.hello
        self._watch(link, heard_at=self._context.now)
        self._on_connected(link)
        self._beat(link)

    def _hear(self, event: Received) -> bool:
        """Note a sign of life. False if the message shows a stuck peer, whose link is dropped."""
        link = self.by_name[event.link]
        link.heard_at = self._context.now
        if not isinstance(beat := event.message, Heartbeat):
            return True
        link.heartbeat = beat
        if link.wanted_until is not None and beat.step_age_s > beat.step_timeout_s:
            self.drop(link, f"no step has ended for {beat.step_timeout_s:g} s")
            return False
        if not link.is_up:
            if link.problem is not None and not link.is_starting:
                self._context.emit(Log(f"{link.title} is reachable."))
            link.is_starting = link.was_just_up = False
            link.state, link.problem, link.redial_s = "up", None, _FIRST_REDIAL_S
            self._on_up(link)
        return True

    def _disconnect(self, link: Link) -> None:
        for kind in ("beat", "silence", "redial"):
            self._context.deadlines.clear((kind, link))
        self._context.emit(Close(link.name))

    def _redial(self, link: Link) -> None:
        assert link.wanted_until is not None
        if self._context.now < link.wanted_until:
            self._dial(link)
        else:
            self.forget(link)

    def _dial(self, link: Link) -> None:
        link.state = "connecting"
        self._context.emit(Dial(link.name))
        self._watch(link, heard_at=self._context.now)

    def _beat(self, link: Link) -> None:
        assert link.hello is not None
        self._context.send(link.name, self._heartbeat_for(link.name))
        interval_s = min(self._timeouts.peer_s, link.hello.peer_timeout_s) / _BEATS_PER_TIMEOUT
        self._context.after(interval_s, ("beat", link), lambda: self._beat(link))

    def _watch(self, link: Link, heard_at: float) -> None:
        link.heard_at = heard_at
        due = heard_at + self._timeouts.peer_s
        self._context.deadlines.set(("silence", link), due, lambda: self._check(link, due))

    def _check(self, link: Link, due: float) -> None:
        now, timeout_s = self._context.now, self._timeouts.peer_s
        if now - due > timeout_s / _BEATS_PER_TIMEOUT:
            # This check is late, so our own process was stopped. The peer's messages may be unread.
            self._watch(link, heard_at=now)
        elif link.heard_at + timeout_s > now:
            self._watch(link, link.heard_at)
        else:
            self.drop(link, f"silent for {timeout_s:g} s")
