"""The workers of `baton serve`, from their start to their end."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from baton.core.protocol.events import AddWorker, RemoveWorker, Unresponsive, WorkerRemoved
from baton.core.protocol.facts import Target
from baton.core.protocol.messages import Hello, Role
from baton.core.router.placement import Worker
from baton.errors import SetupError
from baton.launch import restarts
from baton.launch.console import Loading
from baton.launch.restarts import Unit
from baton.launch.supervisor import Placement, Supervisor, WorkerSpec
from baton.server.restart import Start
from baton.settings import Settings

if TYPE_CHECKING:  # The fork server is started before any slow import.
    from baton.server.router_shell import RouterShell

_POLL_S = 0.02


class Fleet:
    """A *unit* is one worker, or the members of a group. It starts and stops as a whole."""

    def __init__(self, placement: Placement, by_role: dict[Role, Settings], port: int) -> None:
        """Workers prefer the ports after `port`, unless that is 0."""
        self._placement = placement
        self._by_role = by_role
        self._load_timeout_s = by_role["decode"].load_timeout
        self._ports = count(port + 1) if port else None
        self._indexes = {role: count() for role in by_role}
        self._specs: dict[str, WorkerSpec] = {}  # by id
        self._units: list[Unit] = []
        self._stopped: list[Unit] = []
        self._keeping: dict[str, asyncio.Task[None]] = {}  # by each worker's id
        self._one_at_a_time = asyncio.Lock()

    @property
    def workers(self) -> list[AddWorker]:
        return [_introduce(unit, supervisor) for unit in self._units for supervisor in unit]

    @property
    def stopped(self) -> dict[str, Role]:
        return {supervisor.id: supervisor.role for unit in self._stopped for supervisor in unit}

    def has_stopped(self, name: str) -> bool:
        return _find_unit(self._stopped, name) is not None

    def name_unit(self, role: Role) -> list[WorkerSpec]:
        settings, specs = self._by_role[role], []
        for member in range(settings.num_members):
            id, port = f"{role}-{next(self._indexes[role])}", next(self._ports or iter([0]))
            specs.append(WorkerSpec(id, role, settings, port if port < 65536 else 0, member))
        self._specs |= {spec.id: spec for spec in specs}
        return specs

    async def spawn(self, specs: list[WorkerSpec]) -> None:
        """Starts the first workers."""
        units: list[list[Supervisor]] = []
        for supervisor in await self._placement.place(specs, []):
            units += [] if supervisor.member else [[]]
            units[-1].append(supervisor)
        self._units += units
        for unit in units:
            restarts.spawn(unit)

    def attach(self, shell: "RouterShell") -> None:
        """The gateway is built after the first workers are spawned, so that they load meanwhile."""
        self._shell = shell

    async def start(self, stopped: asyncio.Task[None]) -> bool:
        """Waits until all workers are up, then keeps them running. False if `stopped` came first.

        A worker that fails on its first start would only fail again, so that raises SetupError.
        """
        units = list(self._units)
        async with self._one_at_a_time:
            with Loading([supervisor.id for unit in units for supervisor in unit]) as loading:
                starting = asyncio.create_task(self._await_up(units, loading.update))
                await asyncio.wait([starting, stopped], return_when=asyncio.FIRST_COMPLETED)
            if starting.cancel():
                return False
            starting.result()
        return True

    def start_one(self, name: str | None, role: Role | None) -> asyncio.Task[str]:
        return asyncio.create_task(self._start_one(name, role))

    def end_process(self, verdict: Unresponsive | WorkerRemoved) -> None:
        if not (unit := _find_unit(self._units, verdict.url)):
            return  # An operator added this worker, or it has moved to another URL.
        if isinstance(verdict, Unresponsive):
            next(own for own in unit if own.url == verdict.url).kill(verdict.pid)
        elif not any(supervisor.url in self._shell.router.workers for supervisor in unit):
            self._units.remove(unit)
            self._stopped.append(unit)
            for supervisor in unit:
                supervisor.retire()

    def stop(self) -> None:
        supervisors = [own for unit in (*self._units, *self._stopped) for own in unit]
        for supervisor in supervisors:
            supervisor.terminate()
        for supervisor in supervisors:
            supervisor.reap()

    async def _start_one(self, name: str | None, role: Role | None) -> str:
        async with self._one_at_a_time:
            if name and (running := _find_unit(self._units, name)):
                return running[0].url  # An earlier call has started it meanwhile.
            of_role = (unit for unit in self._stopped if unit[0].role == role)
            old = _find_unit(self._stopped, name) if name else next(of_role, None)
            if old and (keeping := self._keeping.pop(old[0].id, None)):
                await keeping  # Its processes must have given up their ports and their memory.
            role = role or (old[0].role if old else "decode")
            specs = [self._specs[own.id] for own in old] if old else self.name_unit(role)
            running_ids = [own.id for unit in self._units for own in unit]
            unit = await self._placement.place(specs, running_ids)
            self._stopped = [own for own in self._stopped if own is not old]
            self._units.append(unit)
            await self._launch(unit, role)
            return unit[0].url

    async def _launch(self, unit: Unit, role: Role) -> None:
        feed, target = self._shell.driver.feed, self._find_target()
        for supervisor in unit:
            supervisor.role, supervisor.start = role, Start(target.version if target else None)
            feed(_introduce(unit, supervisor))
        restarts.spawn(unit)
        try:
            async with asyncio.timeout(self._load_timeout_s):
                await self._await_up([unit], lambda id, fraction: None)
        except (SetupError, TimeoutError) as error:
            for supervisor in unit:
                feed(RemoveWorker(supervisor.url, has_moved=True))
            cause = str(error) or f"It is not up after {self._load_timeout_s:g} s (--load-timeout)."
            raise SetupError(f"{unit[0].id} has not started. {cause}") from error
        if unit not in self._units:
            raise SetupError(f"{unit[0].id} was drained while it started.")

    async def _await_up(
        self, units: Sequence[Unit], on_progress: Callable[[str, float], None]
    ) -> None:
        router = self._shell.router
        ends = {
            own: asyncio.create_task(own.wait(partial(on_progress, own.id)))
            for unit in units
            for own in unit
        }
        while {supervisor.id for supervisor in ends} & set(router.starting):
            await asyncio.sleep(_POLL_S)
            for supervisor, end in ends.items():
                if end.done() and supervisor.url in router.workers:
                    raise SetupError(end.result())
        for unit in (own for own in units if own in self._units):  # The others were drained.
            workers = [router.workers[supervisor.url] for supervisor in unit]
            for worker in workers:
                self._shell.note(logging.INFO, _describe(worker, worker.link.hello))
            move, warn = partial(self._move, unit), partial(self._shell.note, logging.WARNING)
            keeping = restarts.keep_alive(
                unit,
                [ends[own] for own in unit],
                workers,
                move,
                self._find_target,
                warn,
                self._load_timeout_s,
            )
            self._keeping[unit[0].id] = asyncio.create_task(keeping)

    def _find_target(self) -> Target | None:
        """The cluster's weights, unless a gateway of other workers has chosen them."""
        target = self._shell.router.rollout.target
        return target if target and self._by_role["decode"].origin in target.origins else None

    def _move(self, unit: Unit, old: Worker) -> Worker:
        """The new URL is added first, or waiting streams would end for lack of a worker."""
        shell, supervisor = self._shell, next(own for own in unit if own.id == old.id)
        shell.note(logging.INFO, f"{supervisor.id} moves to {supervisor.url}.")
        shell.driver.feed(_introduce(unit, supervisor))
        shell.driver.feed(RemoveWorker(old.url, has_moved=True))
        new = shell.router.workers[supervisor.url]
        new.last_boot_id, new.num_restarts = old.last_boot_id, old.num_restarts
        new.next_version = old.next_version
        return new


def _find_unit(units: list[Unit], name: str) -> Unit | None:
    return next((unit for unit in units if any(name in (s.id, s.url) for s in unit)), None)


def _introduce(unit: Unit, supervisor: Supervisor) -> AddWorker:
    group = unit[0].id if len(unit) > 1 else None
    return AddWorker(supervisor.url, supervisor.role, supervisor.id, True, group)


def _describe(worker: Worker, hello: Hello | None) -> str:
    assert hello is not None and hello.limits is not None
    details = (
        f"pid {hello.pid}, {hello.kernels} kernels, KV for {hello.limits.pool_tokens:,} tokens"
    )
    return f"{worker.id} is up at {worker.url}: {details}."
