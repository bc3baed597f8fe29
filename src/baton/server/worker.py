"""A worker process: an engine, its peers and its own front end, all on one port."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from baton.api.served import ServedModel
from baton.core.engine.audit import check_seats
from baton.core.protocol.events import AddWorker
from baton.core.protocol.messages import Role
from baton.core.router.policy import LocalPolicy
from baton.errors import SetupError
from baton.host import ALONE, Neighbours
from baton.model.checkpoint import Checkpoint
from baton.model.tokenizer import Tokenizer
from baton.runner.load import load_runner
from baton.runner.preflight import for_prefill
from baton.runner.ranks.collectives import RankLost
from baton.runner.ranks.group import Group
from baton.runner.ranks.hosts import RankHost
from baton.runner.runner import Runner
from baton.server.discovery import introduce
from baton.server.driver import EngineDriver, RouterDriver, make_hello
from baton.server.engine_shell import EngineShell
from baton.server.front_end import front_end
from baton.server.membership import Membership
from baton.server.restart import FIRST_START, Reloading, Start
from baton.server.router_shell import RouterShell
from baton.server.tracing import Tracing
from baton.server.transfers import Transfers
from baton.server.versions import Versions, find_checkpoint, open_copies
from baton.settings import Settings
from baton.transport.kv.nixl import import_nixl
from baton.transport.listener import is_loopback, listen, split_port, url_of


@asynccontextmanager
async def open_worker(
    id: str,
    role: Role,
    settings: Settings,
    sock: socket.socket,
    prefill_urls: list[str],
    on_progress: Callable[[float], None],
    rank_host: RankHost,
    neighbours: Neighbours = ALONE,
    tokenizer: Tokenizer | None = None,
    start: Start = FIRST_START,
) -> AsyncIterator[list[EngineDriver | RouterDriver]]:
    """Raises `Reloading` on leaving, if the worker has stopped in order to load new weights."""
    if not (settings.cluster_secret or is_loopback(sock)):
        raise SetupError("Beyond loopback, a worker needs --cluster-secret to know its peers.")
    if settings.kv_transport == "nixl":
        import_nixl()  # If NIXL is missing, say so before the model takes minutes to load.
    if role == "prefill":
        settings = for_prefill(settings)
    loop, url = asyncio.get_running_loop(), url_of(sock)
    step_thread = ThreadPoolExecutor(1, "step")
    origin, copies = settings.origin, open_copies(settings)
    checkpoint = find_checkpoint(settings, copies, start.version)
    model = ServedModel(settings, checkpoint, tokenizer)
    if start.version:  # The other ranks find the checkpoint by the settings.
        settings = settings.model_copy(update={"model": checkpoint.name, "revision": None})
    async with AsyncExitStack() as stack:
        tracing = Tracing(settings.otlp_traces_endpoint, id)
        stack.push_async_callback(tracing.close)
        versions = Versions(settings, copies, checkpoint, model.tokenizer)
        stack.callback(versions.close)
        group = Group(id, rank_host) if settings.num_ranks > 1 else None
        if group:
            stack.callback(group.close)
        load = partial(
            _load, settings, checkpoint, on_progress, group, neighbours, sock.getsockname()[:2]
        )
        loading = loop.run_in_executor(step_thread, load)
        if group:  # If a rank is lost while the ranks connect, the loading thread never returns.
            failure = asyncio.wrap_future(group.failure)
            either: list[asyncio.Future[Any]] = [loading, failure]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if loading.cancel():
                raise SetupError(failure.result())
        runner, fingerprint, transfers = await loading
        stack.callback(transfers.close)
        fingerprint |= model.fingerprint | {"KV transport": settings.kv_transport}
        hello = make_hello(id, settings, fingerprint, runner.limits, runner.decoder.kernels.name)
        version = versions.name_running(fingerprint["weights"], start.version)
        if start.is_exact and version != start.version:
            raise SetupError(f"The files in {version.path} have changed since they were checked.")
        hello, membership = replace(hello, version=version, origin=origin), None
        if settings.num_members > 1:
            membership = Membership(id, neighbours, runner)
            hello = replace(hello, group=membership.group_name)
        vocabulary = model.tokenizer.grammar_vocabulary
        if role == "decode":  # Building it holds the GIL, which would stall every stream later.
            with suppress(ValueError):  # Then the model is served without grammars.
                vocabulary()
        engine = EngineShell(
            role,
            hello,
            settings,
            runner,
            vocabulary,
            step_thread,
            group,
            transfers,
            membership,
            versions,
            start.failed,
            tracing,
        )
        front = RouterShell(
            make_hello(id, settings, fingerprint),
            settings,
            LocalPolicy(url),
            model.adapters,
            in_process={url: engine.driver.accept_in_process},
        )
        known = [AddWorker(url, role), *(AddWorker(own, "prefill") for own in prefill_urls)]
        stack.callback(introduce(known, front.driver.feed).cancel)
        routes = front_end(front, model, settings, tracing, on_loopback=is_loopback(sock))
        on_http = partial(loop.connect_accepted_socket, await stack.enter_async_context(routes))
        listen(sock)
        stack.callback(engine.driver.close)
        accepting = split_port(sock, on_http, engine.driver.accept, transfers.door.admit)
        stack.callback(asyncio.create_task(accepting).cancel)
        yield [engine.driver, front.driver]
    if (update := engine.engine.updates.state) and update.phase == "reloading":
        raise Reloading(id, engine.engine.role, update, version)


def _load(
    settings: Settings,
    checkpoint: Checkpoint,
    on_progress: Callable[[float], None],
    group: Group | None,
    neighbours: Neighbours,
    address: tuple[str, int],
) -> tuple[Runner, dict[str, str], Transfers]:
    try:
        with group.step_clock.running() if group else nullcontext():
            runner, fingerprint = load_runner(settings, checkpoint, on_progress, group, neighbours)
            transfers = Transfers(settings, runner.pool, address, group)
    except RankLost as error:
        assert group is not None
        raise SetupError(group.explain(error)) from error
    if problem := check_seats(runner.limits, runner.seat_buffers):
        raise SetupError(problem)
    return runner, fingerprint, transfers
