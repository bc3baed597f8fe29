"""The HTTP server that a gateway runs, and that every worker also runs on its own port."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from importlib import metadata

from aiohttp import web

from baton.api.served import ServedModel
from baton.core.protocol.events import Drain
from baton.core.router.policy import ClusterPolicy
from baton.errors import SetupError
from baton.server.adapter_routes import AdapterRoutes
from baton.server.bodies import BodyReader
from baton.server.connections import KEEP_ALIVE_S, MAX_HEADER_BYTES, Connections, track_requests
from baton.server.cors import allow_origins
from baton.server.dashboard_routes import DashboardRoutes
from baton.server.driver import EngineDriver, RouterDriver
from baton.server.generation_routes import GenerationRoutes
from baton.server.http import (
    RequestHandler,
    is_worth_logging,
    json_response,
    openai_errors,
    require_keys,
)
from baton.server.metrics import Metrics
from baton.server.model_routes import ModelRoutes
from baton.server.operator_routes import OperatorRoutes, log_actions
from baton.server.router_shell import RouterShell
from baton.server.state_routes import StateRoutes
from baton.server.tracing import Tracing
from baton.server.worker_routes import WorkerRoutes
from baton.settings import Settings

_LAST_REPLIES_S = 1.0
_MIN_PENDING_BODIES = 1024


@asynccontextmanager
async def front_end(
    shell: RouterShell,
    model: ServedModel,
    settings: Settings,
    tracing: Tracing,
    *,
    on_loopback: bool,
) -> AsyncIterator[Callable[[], asyncio.Protocol]]:
    """Yields the factory that takes over HTTP connections."""
    # A small --max-queued-requests must not refuse a burst that the workers could run at once.
    reader = BodyReader(
        max(settings.max_queued_requests, _MIN_PENDING_BODIES), settings.request_timeout
    )
    metrics = Metrics(shell, model.name)
    state = StateRoutes(shell, metrics.activity)
    for_all = [web.get("/health", state.health), web.get("/metrics", metrics.scrape)]
    for_all += [web.route(method, "/ping", state.health) for method in ("GET", "POST")]
    for_all += [web.get("/ready", state.ready), web.get("/version", _version)]
    for_clients = [
        *GenerationRoutes(shell, model, reader, metrics, tracing, settings).routes,
        *ModelRoutes(shell.router, model, reader).routes,
        *state.routes,
    ]
    for_pages = [*for_all, *for_clients]
    for_operators = OperatorRoutes(shell, reader).routes
    for_operators += AdapterRoutes(shell, model.adapters, reader).routes
    if isinstance(shell.router.policy, ClusterPolicy):  # Only a gateway has these routes.
        for_operators += WorkerRoutes(shell, reader).routes
        dashboard = DashboardRoutes(shell, metrics.activity, model.name, settings.shutdown_timeout)
        for_all += dashboard.file_routes
        for_clients += dashboard.routes
    keys = require_keys(settings, for_all, for_operators, on_loopback=on_loopback)
    actions = log_actions(shell, for_operators)
    app = web.Application(middlewares=[track_requests, openai_errors, keys, actions])
    app.add_routes([*for_all, *for_clients, *for_operators])
    if settings.allowed_origins:
        allow_origins(app, for_pages, settings.allowed_origins)
    logging.getLogger("aiohttp.server").addFilter(is_worth_logging)
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=_LAST_REPLIES_S)
    await runner.setup()
    assert runner.server is not None
    new_handler = partial(
        RequestHandler,
        runner.server,
        loop=asyncio.get_running_loop(),
        access_log=None,  # type: ignore[arg-type]  # aiohttp takes None for no log.
        keepalive_timeout=KEEP_ALIVE_S,
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
    )
    try:
        yield Connections(new_handler).new
    finally:
        await runner.cleanup()
        shell.driver.close()


async def _version(request: web.Request) -> web.Response:
    return json_response({"version": metadata.version("baton-serve")})


async def run_until_stopped(
    drivers: Sequence[EngineDriver | RouterDriver], settings: Settings
) -> None:
    """SIGTERM gives requests the shutdown timeout to finish; Ctrl-C ends them at once."""
    is_draining = False

    def drain(timeout_s: float) -> None:
        nonlocal is_draining
        is_draining = True
        for driver in drivers:  # An engine that has exited in order to reload now stays down.
            driver.feed(Drain(timeout_s))

    gc.freeze()  # A full collection of all that was imported would stall every stream.
    gc.enable()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, drain, settings.shutdown_timeout)
    loop.add_signal_handler(signal.SIGINT, drain, 0)
    for exited in asyncio.as_completed([driver.exited for driver in drivers]):
        if problem := await exited:
            raise SetupError(problem)
        for driver in (own for own in drivers if not (is_draining or own.exited.done())):
            # When the engine has exited, the router drains too.
            driver.feed(Drain(settings.shutdown_timeout))
