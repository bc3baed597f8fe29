"""`baton worker` and `baton gateway`: one process each, for someone else to supervise."""

import logging
import socket
from contextlib import AsyncExitStack
from functools import partial

from baton.core.protocol.events import AddWorker
from baton.core.protocol.messages import Role
from baton.errors import SetupError
from baton.host import Neighbours
from baton.launch.console import Loading, announce
from baton.launch.light_imports import import_transformers_without_torch
from baton.settings import Settings
from baton.transport.listener import bind, is_loopback, url_of

log = logging.getLogger(__name__)


async def run_worker(
    settings: Settings, role: Role, prefill_urls: list[str], neighbours: Neighbours
) -> None:
    _check_group(settings, neighbours)
    sock = bind(settings.host, settings.port)  # A taken port fails before the slow imports.
    import_transformers_without_torch()
    from baton.launch.local_ranks import LocalRanks
    from baton.server.front_end import run_until_stopped
    from baton.server.worker import open_worker

    host = "" if is_loopback(sock) else f"{socket.gethostname()}-"
    id = f"{role}-{host}{sock.getsockname()[1]}"
    async with AsyncExitStack() as stack:
        with Loading([id]) as loading:
            on_progress = partial(loading.update, id)
            drivers = await stack.enter_async_context(
                open_worker(
                    id, role, settings, sock, prefill_urls, on_progress, LocalRanks(), neighbours
                )
            )
        log.info(f"{id} is up at {url_of(sock)}.")
        await run_until_stopped(drivers, settings)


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
    import_transformers_without_torch()
    from baton.api.served import ServedModel
    from baton.model.checkpoint import Checkpoint
    from baton.server.front_end import run_until_stopped
    from baton.server.gateway import open_gateway

    model = ServedModel(settings, Checkpoint.find(settings.model, settings.revision))
    workers = [AddWorker(url, role) for role in urls for url in urls[role]]
    async with open_gateway(settings, model, sock, workers) as shell:
        announce(url_of(sock), model.name, needs_key=bool(settings.api_key))
        await run_until_stopped([shell.driver], settings)
