"""Restarts a worker when it dies. Subclasses run its process on this machine, or on Ray."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

from baton.awake import sleep_awake
from baton.core.protocol.messages import Role
from baton.core.router.placement import Worker
from baton.errors import SetupError
from baton.settings import Settings

log = logging.getLogger(__name__)

_FIRST_BACK_OFF_S = 0.1
_LAST_BACK_OFF_S = 30.0
_STABLE_AFTER_S = 10.0
_LOAD_TIME_FACTOR = 10  # A restart may take this many times as long as the first start,
_MIN_LOAD_TIMEOUT_S = 60.0  # or this long, since it may have to import or pack what that did not.


class WorkerSpec(NamedTuple):
    """A worker to start, before it has a device or a node."""

    id: str
    role: Role
    settings: Settings
    preferred_port: int


class Supervisor(ABC):
    id: str
    role: Role
    url: str
    _spawned_at = 0.0

    @property
    @abstractmethod
    def pid(self) -> int: ...

    @abstractmethod
    def spawn(self) -> None: ...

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

    async def keep_alive(
        self, ended: asyncio.Task[str], worker: Worker, move: Callable[[Worker], Worker]
    ) -> None:
        """Restart the process whenever it ends, in the role that it last had, until it retires.

        `move` tells the router of a new `url`.
        """
        back_off_s, started_at = _FIRST_BACK_OFF_S, time.monotonic()
        load_timeout_s = max(
            _LOAD_TIME_FACTOR * (started_at - self._spawned_at), _MIN_LOAD_TIMEOUT_S
        )
        problem = await ended
        while not worker.is_leaving:
            if time.monotonic() - started_at > _STABLE_AFTER_S + back_off_s:
                back_off_s = _FIRST_BACK_OFF_S
            log.warning(f"{problem} Restarting {self.id} in {back_off_s:g} s.")
            await asyncio.sleep(back_off_s)
            back_off_s, started_at = min(2 * back_off_s, _LAST_BACK_OFF_S), time.monotonic()
            try:
                await self.find_place()
                if worker.is_leaving:
                    return
                self.role = worker.role
                if self.url != worker.url:
                    worker = move(worker)
                self.spawn()
            except (SetupError, OSError) as error:
                problem = str(error)
            else:
                problem = await self._watch(worker, load_timeout_s)

    async def _watch(self, worker: Worker, load_timeout_s: float) -> str:
        """Wait until the process ends, and kill it if it is not up within `load_timeout_s`."""
        ended = asyncio.create_task(self.wait())
        overdue = asyncio.create_task(sleep_awake(load_timeout_s))
        try:
            await asyncio.wait([ended, overdue], return_when=asyncio.FIRST_COMPLETED)
        finally:
            overdue.cancel()
        link, pid = worker.link, self.pid
        if not (link.hello and link.hello.pid == pid and link.heartbeat):
            self.kill(pid)  # The router reports only workers that have been up as unresponsive.
        return await ended
