"""`baton serve`: a gateway that starts and supervises its workers."""

import asyncio
import logging
import secrets
import signal
import socket
from typing import Any

from baton.core.messages import Role
from baton.launch.console import announce
from baton.launch.fleet import Fleet
from baton.launch.supervisor import Supervisor
from baton.model.checkpoint import Checkpoint
from baton.settings import Settings
from baton.settings.sources import Configuration
from baton.transport.listener import bind, listen, url_of

log = logging.getLogger(__name__)


async def serve(configuration: Configuration) -> None:
    # Until the gateway is up there is nothing to drain, and SIGTERM is as good as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = configuration.shared
    sock = bind(settings.host, settings.port)
    listen(sock)
    checkpoint = Checkpoint.find(settings.model, settings.revision)
    log.info(f"Loading {settings.model}.")
    if not checkpoint.has_weights:
        from baton.model.config import read_config

        read_config(checkpoint)  # Refuse a model before downloading it.
        checkpoint.weight_files()
    shared = {
        "model": str(checkpoint.folder),
        "served_model_name": settings.served_model_name or settings.model,
        "cluster_secret": settings.cluster_secret or secrets.token_hex(32),
    }
    fleet = Fleet(_plan_workers(configuration, shared))
    try:
        fleet.spawn()
        # The context limit comes from the workers, whose roles may override the shared one.
        own = settings.model_copy(update=shared | {"max_model_len": None})
        await _run_gateway(own, checkpoint, sock, fleet)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        fleet.stop()


def _plan_workers(configuration: Configuration, shared: dict[str, Any]) -> list[Supervisor]:
    settings = configuration.shared
    counts: dict[Role, int] = {"prefill": settings.num_prefill, "decode": settings.num_decode}
    workers = [(f"{role}-{i}", role) for role, count in counts.items() for i in range(count)]
    devices = share_devices([configuration.by_role[role].device for _, role in workers])
    supervisors = []
    for index, ((id, role), device) in enumerate(zip(workers, devices, strict=True)):
        own = configuration.by_role[role]
        num_sharing = max(own.workers_per_device, devices.count(device))
        own = own.model_copy(update=shared | {"device": device, "workers_per_device": num_sharing})
        port = settings.port + 1 + index
        supervisors.append(Supervisor(id, role, own, port if settings.port and port < 65536 else 0))
    return supervisors


def share_devices(wishes: list[str], num_gpus: int | None = None) -> list[str]:
    """Each worker that names no particular GPU takes the one with the fewest workers."""
    if num_gpus is None and any(wish in ("auto", "cuda") for wish in wishes):
        import torch

        num_gpus = torch.cuda.device_count()
    gpus, devices = [f"cuda:{index}" for index in range(num_gpus or 0)], list(wishes)
    for index, wish in enumerate(wishes):
        if wish in ("auto", "cuda") and gpus:
            devices[index] = min(gpus, key=devices.count)
        elif wish == "auto":
            devices[index] = "cpu"
    return devices


async def _run_gateway(
    settings: Settings, checkpoint: Checkpoint, sock: socket.socket, fleet: Fleet
) -> None:
    # These imports take seconds, which the workers have already begun to use.
    from baton.api.served import ServedModel
    from baton.server.front_end import run_until_stopped
    from baton.server.gateway import open_gateway

    model = ServedModel(settings, checkpoint)
    async with open_gateway(settings, model, sock, fleet.workers) as shell:
        stopped = asyncio.create_task(run_until_stopped([shell.driver], settings))
        shell.on_verdict = fleet.obey
        if await fleet.start(shell.router, stopped):
            announce(url_of(sock), model.name, needs_key=bool(settings.api_key))
        await stopped
