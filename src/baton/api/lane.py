"""Runs blocking work off the event loop, behind a bounded queue."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from baton.api.errors import ApiError
from baton.core.protocol import outcomes

_T = TypeVar("_T")


class Lane:
    """A small thread pool that runs work in its order of arrival.

    Callers wait on the event loop and not in the executor's queue, so a caller that is cancelled
    gives up its place and its memory at once. Work that has begun runs to its end.
    """

    def __init__(self, name: str, num_threads: int, max_pending: int) -> None:
        self.num_pending = 0
        self._max_pending = max_pending
        self._threads = ThreadPoolExecutor(num_threads, name)
        self._idle_threads = asyncio.Semaphore(num_threads)

    async def run(self, work: Callable[[], _T]) -> _T:
        if self.num_pending >= self._max_pending:
            raise ApiError.from_outcome(outcomes.queue_full(self._max_pending))
        self.num_pending += 1
        try:
            await self._idle_threads.acquire()
            running = asyncio.get_running_loop().run_in_executor(self._threads, work)
            running.add_done_callback(self._release_thread)
            return await asyncio.shield(running)
        finally:
            self.num_pending -= 1

    def _release_thread(self, done: asyncio.Future[_T]) -> None:
        self._idle_threads.release()
        done.exception()  # Otherwise asyncio logs an unread error, which may quote a prompt.
