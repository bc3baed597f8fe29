"""Starts and ends a worker's process. Subclasses run it on this machine, or on Ray."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from baton.awake import sleep_awake
from baton.core.protocol.messages import Role
from baton.core.router.placement import Worker
from baton.server.restart import FIRST_START
from baton.settings import Settings


class WorkerSpec(NamedTuple):
    """A worker to start, before it has a device or a node."""

    id: str
    role: Role
    settings: Settings
    preferred_port: int
    member: int = 0  # its rank in a group that shares experts. The members are listed in order.


class Supervisor(ABC):
    id: str
    role: Role
    url: str
    member: int
    start = FIRST_START  # of the next process
    spawned_at = 0.0

    @property
    @abstractmethod
    def pid(self) -> int: ...

    @abstractmethod
    def spawn(self, member_urls: tuple[str, ...] = ()) -> None: ...

    @abstractmethod
    async def wait(self, on_progress: Callable[[float], None] = lambda fraction: None) -> str:
        """Wait until the process ends, and return a sentence that says why it did."""

    @abstractmethod
    def kill(self, pid: int) -> None:
        """Kill the process, unless `pid` is an earlier one's: a successor may be loading by now."""

    @abstractmethod
    def terminate(self) -> None: ...

    @abstractmethod
    def retire(self) -> None:
        """End the worker for good. The router has already moved its requests elsewhere."""

    @abstractmethod
    def reap(self) -> None:
        """Wait for the process to exit after `terminate`. This blocks, for a short time at most."""

    @abstractmethod
    async def find_place(self) -> None:
        """Wait until there is a place for the next process. This may change `url`."""

    async def watch(self, worker: Worker, load_timeout_s: float) -> str:
        """Wait until the process ends, and kill it if it is not up within `load_timeout_s`."""
        ended = asyncio.create_task(self.wait())
        overdue = asyncio.create_task(sleep_awake(load_timeout_s))
        try:
            await asyncio.wait([ended, overdue], return_when=asyncio.FIRST_COMPLETED)
        finally:
            overdue.cancel()
        if not self.has_been_up(worker):
            # The router reports a worker as unresponsive only after it has been up.
            self.kill(self.pid)
        return await ended

    def has_been_up(self, worker: Worker) -> bool:
        """Whether the router has heard a heartbeat of the newest process."""
        link = worker.link
        return bool(link.hello and link.hello.pid == self.pid and link.heartbeat)


class Placement(Protocol):
    async def place(self, specs: list[WorkerSpec], running: list[str]) -> Sequence[Supervisor]:
        """Gives workers their devices and memory, beside those with the `running` ids."""
