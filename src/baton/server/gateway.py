"""A gateway process."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from baton.api.served import ServedModel
from baton.core.protocol.events import AddWorker
from baton.core.router.policy import ClusterPolicy
from baton.server.driver import make_hello
from baton.server.front_end import front_end
from baton.server.router_shell import RouterShell, Supervise
from baton.settings import Settings
from baton.transport.listener import BACKLOG, is_loopback, listen


@asynccontextmanager
async def open_gateway(
    settings: Settings,
    model: ServedModel,
    sock: socket.socket,
    workers: list[AddWorker],
    supervise: Supervise | None = None,
) -> AsyncIterator[RouterShell]:
    hello = make_hello("gateway", settings, model.fingerprint)
    shell = RouterShell(hello, settings, ClusterPolicy(), supervise=supervise)
    for worker in workers:
        shell.driver.feed(worker)
    async with front_end(shell, model, settings, on_loopback=is_loopback(sock)) as http:
        listen(sock)
        server = await asyncio.get_running_loop().create_server(http, sock=sock, backlog=BACKLOG)
        try:
            yield shell
        finally:
            server.close()
