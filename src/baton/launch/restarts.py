"""Restarts workers when they die. The members of a group restart together, as one *unit*."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from baton.core.protocol.facts import Target, Version
from baton.core.protocol.messages import Update
from baton.core.router.placement import Worker
from baton.errors import SetupError
from baton.launch.supervisor import Supervisor
from baton.server.restart import Start

log = logging.getLogger(__name__)

_FIRST_BACK_OFF_S = 0.1
_LAST_BACK_OFF_S = 30.0
_STABLE_AFTER_S = 10.0
_LOAD_TIME_FACTOR = 10  # A restart may take this many times as long as the first start,
_MIN_LOAD_TIMEOUT_S = 60.0  # or this long, since it may have more to import or to pack.
_TRIES_OF_NEW_WEIGHTS = 2  # One start may have been killed for another reason.
_FOLLOW_S = 2.0  # When a member ends, the others get this long to end by themselves.

Unit = Sequence[Supervisor]
"""One worker, or the members of a group in the order of their ranks."""


class _WeightsChoice:
    """A unit that cannot load new weights goes back to its last ones, and reports the failure."""

    def __init__(self) -> None:
        self._last: Version | None = None  # the weights that the unit last served
        self._problems: list[str] = []  # of the starts that have failed since
        self._failed: Update | None = None

    def note_end(self, worker: Worker, problem: str, *, has_been_up: bool) -> None:
        if has_been_up and worker.link.hello:
            self._last, self._problems = worker.link.hello.version, []
        else:
            self._problems = [*self._problems, problem][-_TRIES_OF_NEW_WEIGHTS:]

    def choose(self, target: Target | None) -> Start:
        if not (target and self._last) or target.version.digest == self._last.digest:
            return Start(target.version if target else self._last)
        if len(self._problems) == _TRIES_OF_NEW_WEIGHTS:
            self._failed = Update("failed", target.id, target.version, self._problems[-1])
        if self._failed and self._failed.is_for(target):
            return Start(self._last, failed=self._failed)
        return Start(target.version, is_exact=True)


def spawn(unit: Unit) -> None:
    """Call `find_place` first, unless this is the first start."""
    urls = tuple(supervisor.url for supervisor in unit) if len(unit) > 1 else ()
    for supervisor in unit:
        supervisor.spawn(urls)


async def keep_alive(
    unit: Unit,
    ends: list[asyncio.Task[str]],
    workers: list[Worker],
    move: Callable[[Worker], Worker],
    find_target: Callable[[], Target | None] = lambda: None,
    warn: Callable[[str], None] = log.warning,
    new_weights_timeout_s: float = 0.0,
) -> None:
    """Restart the unit whenever it ends, until it retires.

    It gets the role that it last had, and the cluster's weights.
    `move` tells the router of a supervisor's new `url`.
    """
    back_off_s, started_at = _FIRST_BACK_OFF_S, time.monotonic()
    load_timeout_s = max(_LOAD_TIME_FACTOR * (started_at - unit[0].spawned_at), _MIN_LOAD_TIMEOUT_S)
    problem, choice = await _await_end(unit, ends, workers), _WeightsChoice()
    while not _is_leaving(workers):
        has_been_up = all(map(Supervisor.has_been_up, unit, workers))
        choice.note_end(workers[0], problem, has_been_up=has_been_up)
        if time.monotonic() - started_at > _STABLE_AFTER_S + back_off_s:
            back_off_s = _FIRST_BACK_OFF_S
        if not (has_been_up and any(worker.next_version for worker in workers)):
            warn(f"{problem} Restarting {', '.join(s.id for s in unit)} in {back_off_s:g} s.")
            await asyncio.sleep(back_off_s)
            back_off_s = min(2 * back_off_s, _LAST_BACK_OFF_S)
        started_at = time.monotonic()
        try:
            for supervisor in unit:
                await supervisor.find_place()
            if _is_leaving(workers):
                return
            role, start = workers[0].role, choice.choose(find_target())
            for index, supervisor in enumerate(unit):
                supervisor.role, supervisor.start = role, start
                if supervisor.url != workers[index].url:
                    workers[index] = move(workers[index])
            spawn(unit)
        except (SetupError, OSError) as error:
            problem = str(error)
        else:
            pairs = zip(unit, workers, strict=True)
            timeout_s = max(load_timeout_s, new_weights_timeout_s * start.is_exact)
            ends = [asyncio.create_task(s.watch(worker, timeout_s)) for s, worker in pairs]
            problem = await _await_end(unit, ends, workers)


async def _await_end(unit: Unit, ends: list[asyncio.Task[str]], workers: list[Worker]) -> str:
    """Wait until one process ends, end the others, and return the sentences that say why."""
    await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    await asyncio.wait(ends, timeout=_FOLLOW_S)
    for supervisor, end in zip(unit, ends, strict=True):
        if not (end.done() or _is_leaving(workers)):  # It is frozen, or has not finished loading.
            supervisor.kill(supervisor.pid)
    return " ".join(dict.fromkeys(await asyncio.gather(*ends)))


def _is_leaving(workers: list[Worker]) -> bool:
    return any(worker.is_leaving for worker in workers)
