"""A gateway process."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

from baton.api.served import ServedModel
from baton.core.protocol.events import AddWorker
from baton.core.router.policy import ClusterPolicy
from baton.server.discovery import introduce
from baton.server.driver import make_hello
from baton.server.front_end import front_end
from baton.server.router_shell import Launcher, RouterShell
from baton.server.tracing import Tracing
from baton.settings import Settings
from baton.transport.listener import BACKLOG, is_loopback, listen


@asynccontextmanager
async def open_gateway(
    settings: Settings,
    model: ServedModel,
    sock: socket.socket,
    workers: list[AddWorker],
    launcher: Launcher | None = None,
) -> AsyncIterator[RouterShell]:
    hello = make_hello("gateway", settings, model.fingerprint)
    shell = RouterShell(hello, settings, ClusterPolicy(), model.adapters, launcher=launcher)
    async with AsyncExitStack() as stack:
        tracing = Tracing(settings.otlp_traces_endpoint, "gateway")
        stack.push_async_callback(tracing.close)
        routes = front_end(shell, model, settings, tracing, on_loopback=is_loopback(sock))
        http = await stack.enter_async_context(routes)
        stack.callback(introduce(workers, shell.driver.feed).cancel)
        listen(sock)
        server = await asyncio.get_running_loop().create_server(http, sock=sock, backlog=BACKLOG)
        stack.callback(server.close)
        yield shell
