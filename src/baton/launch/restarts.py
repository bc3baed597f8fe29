"""Restarts workers when they die. The members of a group restart together, as one *unit*."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence

from baton.core.router.placement import Worker
from baton.errors import SetupError
from baton.launch.supervisor import Supervisor

log = logging.getLogger(__name__)

_FIRST_BACK_OFF_S = 0.1
_LAST_BACK_OFF_S = 30.0
_STABLE_AFTER_S = 10.0
_LOAD_TIME_FACTOR = 10  # A restart may take this many times as long as the first start,
_MIN_LOAD_TIMEOUT_S = 60.0  # or this long, since it may have to import or pack what that did not.
_FOLLOW_S = 2.0  # When a member ends, the others get this long to end by themselves.

Unit = Sequence[Supervisor]
"""One worker, or the members of a group in the order of their ranks."""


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
) -> None:
    """Restart the unit whenever it ends, in the role that it last had, until it retires.

    `move` tells the router of a supervisor's new `url`.
    """
    back_off_s, started_at = _FIRST_BACK_OFF_S, time.monotonic()
    load_timeout_s = max(_LOAD_TIME_FACTOR * (started_at - unit[0].spawned_at), _MIN_LOAD_TIMEOUT_S)
    problem = await _await_end(unit, ends, workers)
    while not _is_leaving(workers):
        if time.monotonic() - started_at > _STABLE_AFTER_S + back_off_s:
            back_off_s = _FIRST_BACK_OFF_S
        log.warning(f"{problem} Restarting {', '.join(s.id for s in unit)} in {back_off_s:g} s.")
        await asyncio.sleep(back_off_s)
        back_off_s, started_at = min(2 * back_off_s, _LAST_BACK_OFF_S), time.monotonic()
        try:
            for supervisor in unit:
                await supervisor.find_place()
            if _is_leaving(workers):
                return
            for index, supervisor in enumerate(unit):
                supervisor.role = workers[0].role
                if supervisor.url != workers[index].url:
                    workers[index] = move(workers[index])
            spawn(unit)
        except (SetupError, OSError) as error:
            problem = str(error)
        else:
            pairs = zip(unit, workers, strict=True)
            ends = [asyncio.create_task(s.watch(worker, load_timeout_s)) for s, worker in pairs]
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
