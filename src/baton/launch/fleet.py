"""The workers of `baton serve`, from their start to their end."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial

from baton.core.protocol.events import AddWorker, RemoveWorker, Unresponsive, WorkerRemoved
from baton.core.protocol.messages import Hello
from baton.core.router.placement import Worker
from baton.core.router.router import Router
from baton.errors import SetupError
from baton.launch.console import Loading
from baton.launch.keeper import Keeper

log = logging.getLogger(__name__)

Feed = Callable[[AddWorker | RemoveWorker], None]


class Fleet:
    def __init__(self, keepers: Sequence[Keeper]) -> None:
        self._keepers = {keeper.url: keeper for keeper in keepers}
        self._restarts: dict[str, asyncio.Task[None]] = {}

    @property
    def workers(self) -> list[AddWorker]:
        return [_introduce(keeper) for keeper in self._keepers.values()]

    def spawn(self) -> None:
        for keeper in self._keepers.values():
            keeper.spawn()

    async def start(self, router: Router, feed: Feed, stopped: asyncio.Task[None]) -> bool:
        """Wait until all are up, and restart them from then on. False if `stopped` came first.

        A worker that fails before then would only fail again, so that is an error.
        """
        keepers = list(self._keepers.values())
        with Loading([keeper.id for keeper in keepers]) as loading:
            ended = [asyncio.create_task(k.wait(partial(loading.update, k.id))) for k in keepers]
            while any(worker.link.is_starting for worker in router.workers.values()):
                done, _ = await asyncio.wait([stopped, *ended], timeout=0.02)
                if stopped in done:
                    return False
                for task in done:
                    raise SetupError(task.result())
        for keeper, end in zip(keepers, ended, strict=True):
            if worker := router.workers.get(keeper.url):
                log.info(f"{worker.id} is up at {worker.url}{_describe(worker.link.hello)}.")
                restart = keeper.keep_alive(end, worker, partial(self._move, router, feed))
                self._restarts[keeper.id] = asyncio.create_task(restart)
            else:
                keeper.terminate()  # An operator has removed it already.
        return True

    def end_process(self, verdict: Unresponsive | WorkerRemoved) -> None:
        if (keeper := self._keepers.get(verdict.url)) is None:
            return  # An operator added it, or it has moved.
        if isinstance(verdict, Unresponsive):
            keeper.kill(verdict.pid)
        elif keeper.id in self._restarts:
            keeper.retire()

    def stop(self) -> None:
        for keeper in self._keepers.values():
            keeper.terminate()
        for keeper in self._keepers.values():
            keeper.reap()

    def _move(self, router: Router, feed: Feed, old: Worker) -> Worker:
        """The new address comes first, so that waiting streams never lack a worker to wait for."""
        keeper = self._keepers.pop(old.url)
        self._keepers[keeper.url] = keeper
        log.info(f"{keeper.id} moves to {keeper.url}.")
        feed(_introduce(keeper))
        feed(RemoveWorker(old.url))
        return router.workers[keeper.url]


def _introduce(keeper: Keeper) -> AddWorker:
    return AddWorker(keeper.url, keeper.role, keeper.id, supervised=True)


def _describe(hello: Hello | None) -> str:
    assert hello is not None and hello.limits is not None
    return f": pid {hello.pid}, {hello.kernels} kernels, KV for {hello.limits.pool_tokens:,} tokens"
