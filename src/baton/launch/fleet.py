"""The local workers of `baton serve`, from their start to their end."""

import asyncio
import logging
from functools import partial

from baton.core.events import AddWorker, Unresponsive, WorkerRemoved
from baton.core.messages import Hello
from baton.core.router import Router
from baton.errors import SetupError
from baton.launch.console import Loading
from baton.launch.supervisor import Supervisor

log = logging.getLogger(__name__)


class Fleet:
    def __init__(self, supervisors: list[Supervisor]) -> None:
        self._supervisors = {supervisor.url: supervisor for supervisor in supervisors}
        self._restarts: dict[str, asyncio.Task[None]] = {}

    @property
    def workers(self) -> list[AddWorker]:
        return [AddWorker(s.url, s.role, s.id, supervised=True) for s in self._supervisors.values()]

    def spawn(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.spawn()

    async def start(self, router: Router, stopped: asyncio.Task[None]) -> bool:
        """Wait until all are up, and restart them from then on. False if `stopped` came first.

        A worker that fails before then would only fail again, so that is an error.
        """
        supervisors = list(self._supervisors.values())
        with Loading([supervisor.id for supervisor in supervisors]) as loading:
            ended = [
                asyncio.create_task(s.wait(partial(loading.update, s.id))) for s in supervisors
            ]
            while any(worker.link.is_starting for worker in router.workers.values()):
                done, _ = await asyncio.wait([stopped, *ended], timeout=0.02)
                if stopped in done:
                    return False
                for task in done:
                    raise SetupError(task.result())
        for supervisor, end in zip(supervisors, ended, strict=True):
            if worker := router.workers.get(supervisor.url):
                log.info(f"{worker.id} is up at {worker.url}{_describe(worker.link.hello)}.")
                restart = supervisor.keep_alive(end, worker)
                self._restarts[supervisor.url] = asyncio.create_task(restart)
            else:
                supervisor.terminate()  # An operator has removed it already.
        return True

    def obey(self, verdict: Unresponsive | WorkerRemoved) -> None:
        if isinstance(verdict, Unresponsive):
            self._supervisors[verdict.url].kill(verdict.pid)
        elif verdict.url in self._restarts:
            self._supervisors[verdict.url].retire()

    def stop(self) -> None:
        for supervisor in self._supervisors.values():
            supervisor.terminate()
        for supervisor in self._supervisors.values():
            supervisor.reap()


def _describe(hello: Hello | None) -> str:
    assert hello is not None and hello.limits is not None
    return f": pid {hello.pid}, {hello.kernels} kernels, KV for {hello.limits.pool_tokens:,} tokens"
