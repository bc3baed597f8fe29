"""What the parts of one state machine share: the time, the deadlines and the effects so far."""

from bisect import bisect_left, insort
from collections.abc import Callable, Hashable
from itertools import count
from typing import Generic, TypeVar

from baton.core.protocol.events import Log, Send, SharedEffect
from baton.core.protocol.messages import Message
from baton.core.protocol.state import NextDeadline

Action = Callable[[], None]
Deadline = tuple[str, Hashable]
"""A deadline's key: the kind of wait, and its owner."""

_OwnEffect = TypeVar("_OwnEffect", contravariant=True)

_CHECKS_PER_WATCH = 8
_ROUNDING_S = 1e-6


class Deadlines:
    """A cleared deadline leaves nothing behind, and expiry costs only what expires."""

    def __init__(self) -> None:
        self._entries: dict[Deadline, tuple[float, int, Deadline, Action]] = {}
        self._by_time: list[tuple[float, int, Deadline, Action]] = []
        self._serials = count()

    def __len__(self) -> int:
        return len(self._entries)

    def set(self, deadline: Deadline, when: float, action: Action) -> None:
        self.clear(deadline)
        entry = self._entries[deadline] = (when, next(self._serials), deadline, action)
        insort(self._by_time, entry)

    def clear(self, deadline: Deadline) -> None:
        if entry := self._entries.pop(deadline, None):
            del self._by_time[bisect_left(self._by_time, entry[:2])]

    def when(self, deadline: Deadline) -> float | None:
        entry = self._entries.get(deadline)
        return entry[0] if entry else None

    def pending(self) -> list[Deadline]:
        return list(self._entries)

    @property
    def next(self) -> float | None:
        return self._by_time[0][0] if self._by_time else None

    def expire(self, now: float) -> None:
        while self._by_time and self._by_time[0][0] <= now:
            _, _, deadline, action = self._by_time[0]
            self.clear(deadline)
            action()


class Context(Generic[_OwnEffect]):
    """A part that emits only the effects that both machines share takes a `Context[Never]`."""

    def __init__(self) -> None:
        self.now = 0.0
        self.deadlines = Deadlines()
        self._effects: list[SharedEffect | _OwnEffect] = []
        self._ids = count(1)
        self._stopped_s = 0.0

    @property
    def awake_s(self) -> float:
        """A clock that stands still while the process is stopped, as by SIGSTOP or a paused VM."""
        return self.now - self._stopped_s

    def set_time(self, now: float) -> None:
        """A running process ticks at each deadline, so any time past one counts as time stopped."""
        due = self.deadlines.next
        if due is not None and now > due:
            self._stopped_s += now - max(due, self.now)
        self.now = now

    def mint_id(self) -> int:
        return next(self._ids)

    def after(self, seconds: float, deadline: Deadline, action: Action) -> None:
        self.deadlines.set(deadline, self.now + seconds, action)

    def watch(self, seconds: float, deadline: Deadline, action: Action) -> None:
        """Like `after`, but time in which this process was stopped does not count.

        Use it for a deadline that ends a worker. It ticks several times on the way, because a stop
        shows only as a late tick.
        """
        end_s = self.awake_s + seconds

        def check() -> None:
            if (left_s := end_s - self.awake_s) < _ROUNDING_S:
                action()
            else:
                self.after(min(left_s, seconds / _CHECKS_PER_WATCH), deadline, check)

        self.after(seconds / _CHECKS_PER_WATCH, deadline, check)

    def next_deadline(self, *deadlines: Deadline) -> NextDeadline:
        """The first of these deadlines to come. At least one of them must be set."""
        due = ((self.deadlines.when(deadline), deadline[0]) for deadline in deadlines)
        when, kind = min((when, kind) for when, kind in due if when is not None)
        return NextDeadline(kind, when - self.now)

    def emit(self, effect: SharedEffect | _OwnEffect) -> None:
        self._effects.append(effect)

    def send(self, link: str, message: Message) -> None:
        self._effects.append(Send(link, message))

    def warn(self, text: str) -> None:
        self._effects.append(Log(text, warning=True))

    def take_effects(self) -> list[SharedEffect | _OwnEffect]:
        effects, self._effects = self._effects, []
        return effects
