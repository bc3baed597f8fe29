"""`baton worker` and `baton gateway`: one process each, for someone else to supervise."""

import logging
import os
import socket
import sys
from contextlib import AsyncExitStack
from functools import partial
from typing import NoReturn

from msgspec import Struct, json
from msgspec.structs import replace

from baton.core.protocol.events import AddWorker
from baton.core.protocol.messages import Role
from baton.errors import SetupError
from baton.host import Neighbours
from baton.launch import output
from baton.launch.console import Loading, announce
from baton.launch.light_imports import importing_quickly
from baton.server.restart import FIRST_START, Reloading, Start
from baton.settings import Settings
from baton.transport.listener import bind, is_loopback, url_of

log = logging.getLogger(__name__)

_RESTART_VARIABLE = "_BATON_RESTART"


class _Restart(Struct, frozen=True):
    """What a worker passes to itself across `execve`, when it restarts to load weights."""

    port: int
    role: Role
    start: Start = FIRST_START
    fallback: Start | None = None  # used if the weights in `start` cannot be loaded


async def run_worker(
    settings: Settings, role: Role, prefill_urls: list[str], neighbours: Neighbours
) -> None:
    _check_group(settings, neighbours)
    told = os.environ.pop(_RESTART_VARIABLE, None)
    this = json.decode(told, type=_Restart) if told else _Restart(settings.port, role)
    sock = bind(settings.host, this.port)  # A taken port fails before the slow imports.
    with importing_quickly():
        from baton.launch.local_ranks import LocalRanks
        from baton.server.front_end import run_until_stopped
        from baton.server.worker import open_worker

    host, port = "" if is_loopback(sock) else f"{socket.gethostname()}-", sock.getsockname()[1]
    id, is_up = f"{role}-{host}{port}", False
    try:
        async with AsyncExitStack() as stack:
            with Loading([id]) as loading:
                arguments = id, this.role, settings, sock, prefill_urls, partial(loading.update, id)
                opening = open_worker(*arguments, LocalRanks(), neighbours, start=this.start)
                drivers, is_up = await stack.enter_async_context(opening), True
            log.info(f"{id} is up at {url_of(sock)}.")
            await run_until_stopped(drivers, settings)
    except Reloading as stop:
        log.info(str(stop))
        fallback = Start(stop.former, failed=replace(stop.update, phase="failed"))
        _start_again(_Restart(port, stop.role, Start(stop.update.version, is_exact=True), fallback))
    except Exception as error:
        if is_up or not (this.fallback and this.fallback.failed):
            raise
        log.warning(f"{id} cannot load the new weights, and goes back to its last ones. {error}")
        failed = replace(this.fallback.failed, problem=str(error) or repr(error))
        _start_again(_Restart(port, this.role, Start(this.fallback.version, failed=failed)))


def _start_again(restart: _Restart) -> NoReturn:
    """Restarts with `execve`, which frees all memory and shows the supervisor no exit."""
    output.flush()
    environment = os.environ | {_RESTART_VARIABLE: json.encode(restart).decode()}
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def _check_group(settings: Settings, neighbours: Neighbours) -> None:
    size, count = settings.data_parallel_size, len(neighbours.member_urls)
    if settings.num_members == 1 and (size > 1 or count or neighbours.member):
        raise SetupError(
            "`baton worker` takes the --data-parallel flags only with --enable-expert-parallel and "
            "a --data-parallel-size above 1. Workers that share no experts need none of them."
        )
    if size > 1 and count != size:
        raise SetupError(
            f"--data-parallel-size {size} needs a --data-parallel-url for each of the {size} "
            f"members, in the order of their ranks. This worker has {count}."
        )
    if neighbours.member >= size:
        raise SetupError(f"--data-parallel-rank must be below --data-parallel-size ({size}).")


async def run_gateway(settings: Settings, urls: dict[Role, list[str]]) -> None:
    sock = bind(settings.host, settings.port)
    with importing_quickly():
        from baton.api.served import ServedModel
        from baton.model.checkpoint import Checkpoint
        from baton.server.front_end import run_until_stopped
        from baton.server.gateway import open_gateway

    model = ServedModel(settings, Checkpoint.find(settings.model, settings.revision))
    workers = [AddWorker(url, role) for role in urls for url in urls[role]]
    async with open_gateway(settings, model, sock, workers) as shell:
        announce(url_of(sock), model.name, needs_key=bool(settings.api_key))
        await run_until_stopped([shell.driver], settings)
