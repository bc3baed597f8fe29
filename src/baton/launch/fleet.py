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
from baton.launch import restarts
from baton.launch.console import Loading
from baton.launch.supervisor import Supervisor

log = logging.getLogger(__name__)

Feed = Callable[[AddWorker | RemoveWorker], None]


class Fleet:
    def __init__(self, supervisors: Sequence[Supervisor]) -> None:
        self._supervisors = {supervisor.url: supervisor for supervisor in supervisors}
        self._units: list[list[Supervisor]] = []
        for supervisor in supervisors:
            self._units += [] if supervisor.member else [[]]
            self._units[-1].append(supervisor)
        self._restarts: dict[str, asyncio.Task[None]] = {}  # by each worker's id

    @property
    def workers(self) -> list[AddWorker]:
        return [self._introduce(supervisor) for supervisor in self._supervisors.values()]

    def spawn(self) -> None:
        for unit in self._units:
            restarts.spawn(unit)

    async def start(self, router: Router, feed: Feed, stopped: asyncio.Task[None]) -> bool:
        """Wait until all workers are up, then keep them running. False if `stopped` came first.

        A worker that fails on its first start would only fail again, so that raises SetupError.
        """
        supervisors = list(self._supervisors.values())
        with Loading([supervisor.id for supervisor in supervisors]) as loading:
            ends = {
                s: asyncio.create_task(s.wait(partial(loading.update, s.id))) for s in supervisors
            }
            while router.starting:
                done, _ = await asyncio.wait([stopped, *ends.values()], timeout=0.02)
                if stopped in done:
                    return False
                for task in done:
                    raise SetupError(task.result())
        for unit in self._units:
            workers = [router.workers[s.url] for s in unit if s.url in router.workers]
            if len(workers) < len(unit):  # An operator has removed it already.
                for supervisor in unit:
                    supervisor.terminate()
                continue
            for worker in workers:
                log.info(f"{worker.id} is up at {worker.url}{_describe(worker.link.hello)}.")
            move = partial(self._move, router, feed)
            restart = restarts.keep_alive(unit, [ends[s] for s in unit], workers, move)
            self._restarts |= dict.fromkeys((s.id for s in unit), asyncio.create_task(restart))
        return True

    def end_process(self, verdict: Unresponsive | WorkerRemoved) -> None:
        if (supervisor := self._supervisors.get(verdict.url)) is None:
            return  # An operator added this worker, or it has moved to another URL.
        if isinstance(verdict, Unresponsive):
            supervisor.kill(verdict.pid)
        elif supervisor.id in self._restarts:
            supervisor.retire()

    def stop(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.terminate()
        for supervisor in self._supervisors.values():
            supervisor.reap()

    def _move(self, router: Router, feed: Feed, old: Worker) -> Worker:
        """The new URL is added first, or waiting streams would end for lack of a worker."""
        supervisor = self._supervisors.pop(old.url)
        self._supervisors[supervisor.url] = supervisor
        log.info(f"{supervisor.id} moves to {supervisor.url}.")
        feed(self._introduce(supervisor))
        feed(RemoveWorker(old.url, with_group=False))
        return router.workers[supervisor.url]

    def _introduce(self, supervisor: Supervisor) -> AddWorker:
        first, *others = next(unit for unit in self._units if supervisor in unit)
        group = first.id if others else None
        return AddWorker(supervisor.url, supervisor.role, supervisor.id, True, group)


def _describe(hello: Hello | None) -> str:
    assert hello is not None and hello.limits is not None
    return f": pid {hello.pid}, {hello.kernels} kernels, KV for {hello.limits.pool_tokens:,} tokens"
