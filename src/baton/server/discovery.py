"""Follows the DNS names of workers, as `--decode dns+http://NAME:PORT` gives them."""

import asyncio
import logging
import socket
from collections.abc import Callable
from urllib.parse import urlsplit

from baton.core.protocol.events import AddWorker, Discovered
from baton.core.protocol.messages import Role
from baton.transport.listener import DNS_PREFIX, format_url

log = logging.getLogger(__name__)

INTERVAL_S = 2.0

_NO_ADDRESS = (socket.EAI_NONAME, getattr(socket, "EAI_NODATA", socket.EAI_NONAME))


def introduce(
    workers: list[AddWorker], feed: Callable[[AddWorker | Discovered], None]
) -> asyncio.Task[None]:
    """Adds the workers that have addresses. The task follows the names until it is cancelled."""
    names = {own.url: own.role for own in workers if own.url.startswith(DNS_PREFIX)}
    for worker in (own for own in workers if own.url not in names):
        feed(worker)
    return asyncio.create_task(_follow(names, feed))


async def _follow(names: dict[str, Role], feed: Callable[[Discovered], None]) -> None:
    found: dict[str, list[str]] = {name: [] for name in names}
    problems: dict[str, str | None] = {}
    while names:
        for name in names:
            urls, problem = await _resolve(name)
            found[name] = found[name] if urls is None else urls
            if problem and problem != problems.get(name):
                log.warning(f"Cannot find the workers of {name}: {problem}.")
            problems[name] = problem
        feed(Discovered({url: names[name] for name, urls in found.items() for url in urls}))
        await asyncio.sleep(INTERVAL_S)


async def _resolve(name: str) -> tuple[list[str] | None, str | None]:
    """The URLs are None if DNS itself has failed, which must not drain the workers."""
    url = urlsplit(name.removeprefix(DNS_PREFIX))
    try:
        records = await asyncio.to_thread(
            socket.getaddrinfo, url.hostname, url.port, type=socket.SOCK_STREAM
        )
    except OSError as error:
        return [] if error.errno in _NO_ADDRESS else None, error.strerror
    # A worker with addresses of both families would count twice.
    records = [record for record in records if record[0] == socket.AF_INET] or records
    return sorted({format_url(str(address[0]), int(address[1])) for *_, address in records}), None
