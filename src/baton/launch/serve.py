"""`baton serve`: a gateway that starts and supervises its workers."""

import asyncio
import logging
import os
import secrets
import signal
import socket
from collections.abc import Callable, Coroutine
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from baton.core.protocol.events import Drain
from baton.core.protocol.messages import Role
from baton.errors import SetupError
from baton.launch.console import announce
from baton.launch.devices import may_use_gpus, means_gpu
from baton.launch.fleet import Fleet
from baton.launch.fork_server import ForkServer
from baton.launch.light_imports import import_libraries_lightly
from baton.launch.local import LocalPlacement
from baton.launch.supervisor import Placement, WorkerSpec
from baton.settings import Settings
from baton.settings.sources import Configuration
from baton.system import absolute_path
from baton.transport.listener import bind, listen, url_of

if TYPE_CHECKING:  # The fork server is started before any slow import.
    from baton.model.checkpoint import Checkpoint
    from baton.server.router_shell import RouterShell

log = logging.getLogger(__name__)

Job = Callable[[str, int], Coroutine[Any, Any, None]]
"""A job gets the gateway's URL, and the number of requests that the workers can run at once."""


async def serve(configuration: Configuration, job: Job | None = None) -> None:
    """With a job, the server ends when that is done."""
    # Until the gateway is up there is nothing to drain, and SIGTERM is as good as Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = configuration.shared
    sock = bind(settings.host, settings.port)
    listen(sock)
    if settings.distributed_executor_backend == "ray":
        await _serve(configuration, sock, None, job)
        return
    devices = [own.device for own in configuration.by_role.values()]
    forks = ForkServer(preloads=not may_use_gpus(devices))  # It imports while the gateway does.
    try:
        await _serve(configuration, sock, forks, job)
    finally:
        forks.stop()


async def _serve(
    configuration: Configuration, sock: socket.socket, forks: ForkServer | None, job: Job | None
) -> None:
    """Without a fork server, the workers run on Ray."""
    import_libraries_lightly()
    from baton.model.checkpoint import Checkpoint

    settings = configuration.shared
    checkpoint = Checkpoint.find(settings.model, settings.revision)
    log.info(f"Loading {settings.model}.")
    shared = _share(settings, checkpoint, on_ray=forks is None)
    by_role = _settle_roles(configuration, shared)
    fleet = Fleet(
        LocalPlacement(forks) if forks else _place_on_ray(settings), by_role, settings.port
    )
    counts: dict[Role, int] = {"prefill": settings.num_prefill, "decode": settings.num_decode}
    specs = [
        spec
        for role, own in by_role.items()
        for _ in range(counts[role] * own.data_parallel_size // own.num_members)
        for spec in fleet.name_unit(role)
    ]
    _check_model(checkpoint, specs, is_local=forks is not None)
    if forks:
        checkpoint.weight_files()  # Download the weights once, and not in each worker.
    try:
        await fleet.spawn(specs)
        # The context limit comes from the workers, whose roles may override the shared one.
        own = settings.model_copy(update=shared | {"max_model_len": None})
        await _run_gateway(own, checkpoint, sock, fleet, job)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        fleet.stop()


def _check_model(checkpoint: "Checkpoint", specs: list[WorkerSpec], *, is_local: bool) -> None:
    """Refuse a model before its weights are downloaded and before any worker starts."""
    from baton.runner.preflight import check_deterministic, check_draft, check_model, for_prefill

    for role, settings in {spec.role: spec.settings for spec in specs}.items():
        own = for_prefill(settings) if role == "prefill" else settings
        model = check_model(own, checkpoint)
        check_draft(own, checkpoint)
        if is_local and own.deterministic and means_gpu(own.device):
            check_deterministic(model)


def _share(settings: Settings, checkpoint: "Checkpoint", *, on_ray: bool) -> dict[str, Any]:
    is_on_hub, adapters = not _find_local(settings.model), settings.lora_modules or {}
    source = settings.generation_config
    return {  # Another node has another working directory, and a download cache of its own.
        "model": settings.model if on_ray and is_on_hub else str(checkpoint.path),
        "lora_modules": {name: absolute_path(path) for name, path in adapters.items()},
        "chat_template": settings.chat_template and absolute_path(settings.chat_template),
        "generation_config": source if source in ("auto", "vllm") else absolute_path(source),
        "served_model_name": settings.served_model_name or settings.model,
        "cluster_secret": settings.cluster_secret or secrets.token_hex(32),
    }


def _find_local(model: str | None) -> str | None:
    return path if model and os.path.exists(path := absolute_path(model)) else None


def _settle_roles(configuration: Configuration, shared: dict[str, Any]) -> dict[Role, Settings]:
    from baton.runner.preflight import has_trained_drafter

    decode = configuration.by_role["decode"]
    # A drafter's KV is handed off, so both roles need the same drafter.
    if any(map(has_trained_drafter, configuration.by_role.values())):
        shared = shared | decode.model_dump(include={"speculative_method", "speculative_model"})
    by_role: dict[Role, Settings] = {}
    for role in ("prefill", "decode"):
        own = configuration.by_role[role].model_copy(update=shared)
        path = _find_local(own.speculative_model)
        by_role[role] = own.model_copy(update={"speculative_model": path}) if path else own
    return by_role


def _place_on_ray(settings: Settings) -> Placement:
    if not find_spec("ray"):
        raise SetupError(
            "--distributed-executor-backend ray needs Ray: pip install 'baton-serve[ray]'"
        )
    from baton.launch.ray.placement import RayPlacement

    return RayPlacement(settings.queue_timeout)


async def _run_gateway(
    settings: Settings, checkpoint: "Checkpoint", sock: socket.socket, fleet: Fleet, job: Job | None
) -> None:
    await asyncio.sleep(0)  # The first worker is asked for before the slow imports below.
    from baton.api.served import ServedModel
    from baton.server.front_end import run_until_stopped
    from baton.server.gateway import open_gateway

    model = ServedModel(settings, checkpoint)
    async with open_gateway(settings, model, sock, fleet.workers, fleet) as shell:
        fleet.attach(shell)
        stopped = asyncio.create_task(run_until_stopped([shell.driver], settings))
        if await fleet.start(stopped):
            if job:
                await _run_job(job, url_of(sock), shell, stopped)
            else:
                announce(url_of(sock), model.name, needs_key=bool(settings.api_key))
        await stopped


async def _run_job(job: Job, url: str, shell: "RouterShell", stopped: asyncio.Task[None]) -> None:
    decoders = (w.link.hello for w in shell.router.workers.values() if w.role == "decode")
    num_places = sum(hello.limits.max_num_seqs for hello in decoders if hello and hello.limits)
    running = asyncio.create_task(job(url, max(1, num_places)))
    await asyncio.wait([running, stopped], return_when=asyncio.FIRST_COMPLETED)
    if not running.cancel():
        shell.driver.feed(Drain(0))
        running.result()
