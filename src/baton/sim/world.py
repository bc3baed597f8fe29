"""Virtual time, the one source of randomness, and the trace."""

import heapq
import random
from collections.abc import Callable
from itertools import count

Action = Callable[[], None]


class Violation(Exception):
    """A promise was broken."""


class World:
    def __init__(self, seed: int, *, traced: bool) -> None:
        self.now = 0.0
        self.random = random.Random(f"world {seed}")
        self.trace: list[str] | None = [] if traced else None
        self.num_events = 0
        self.after_event: Action = lambda: None
        self._agenda: list[tuple[float, int, Action]] = []
        self._serials = count()

    def after(self, seconds: float, action: Action) -> None:
        self.at(self.now + seconds, action)

    def at(self, when: float, action: Action) -> None:
        heapq.heappush(self._agenda, (max(when, self.now), next(self._serials), action))

    def run(self, seconds: float, until: Callable[[], bool] = lambda: False) -> bool:
        """True if `until` came true in time."""
        end = self.now + seconds
        while not until():
            if not self._agenda or self._agenda[0][0] > end:
                self.now = end
                return False
            self.now, _, action = heapq.heappop(self._agenda)
            action()
        return True

    def note(self, who: str, text: str) -> None:
        if self.trace is not None:
            self.trace.append(f"{self.now:9.4f} {who:<10} {text}")

    def jitter(self, seconds: float) -> float:
        return seconds * self.random.uniform(0.1, 1)
