"""What rank 0 needs from whoever starts its other ranks. The launcher supplies both types."""

from typing import Protocol

from baton.runner.ranks.messages import RankArgs


class RankProcess(Protocol):
    def ending(self) -> str | None:
        """How the process ended, as in "Rank 1 has died". None while it runs."""

    def kill(self) -> None: ...


class RankHost(Protocol):
    address: str  # of rank 0's machine, as the other ranks reach it

    def start(self, args: RankArgs) -> RankProcess:
        """Call this on a thread that lasts: a rank may die with the thread that started it."""
