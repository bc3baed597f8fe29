"""A worker process: an engine, its peers and its own front end, all on one port."""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

from baton.api.served import ServedModel
from baton.core.audit import check_seats
from baton.core.events import AddWorker
from baton.core.messages import Role
from baton.errors import SetupError
from baton.model.checkpoint import Checkpoint
from baton.runner.load import load_runner
from baton.server.driver import Driver, make_hello
from baton.server.engine_shell import EngineShell
from baton.server.front_end import front_end
from baton.server.router_shell import RouterShell
from baton.settings import Settings
from baton.transport.listener import is_loopback, listen, split_port, url_of


@asynccontextmanager
async def open_worker(
    id: str,
    role: Role,
    settings: Settings,
    sock: socket.socket,
    prefill_urls: list[str],
    on_progress: Callable[[float], None],
) -> AsyncIterator[list[Driver]]:
    if not (settings.cluster_secret or is_loopback(sock)):
        raise SetupError("Beyond loopback, a worker needs --cluster-secret to know its peers.")
    if role == "prefill":  # It never samples. After a switch of role it drafts by n-grams.
        drafting = {"speculative_model": None, "speculative_tokens": settings.max_drafts}
        settings = settings.model_copy(update=drafting)
    loop, url = asyncio.get_running_loop(), url_of(sock)
    step_thread = ThreadPoolExecutor(1, "step")
    checkpoint = Checkpoint.find(settings.model, settings.revision)
    model = ServedModel(settings, checkpoint)
    runner, fingerprint = await loop.run_in_executor(
        step_thread, load_runner, settings, checkpoint, on_progress
    )
    runner.steering.vocabulary = model.tokenizer.grammar_vocabulary
    if problem := check_seats(runner.limits, runner.seat_buffers):
        raise SetupError(problem)
    fingerprint |= model.fingerprint
    hello = make_hello(id, settings, fingerprint, runner.limits, runner.decoder.kernels.name)
    engine = EngineShell(role, hello, settings, runner, step_thread)
    front = RouterShell(make_hello(id, settings, fingerprint), settings, home=url)
    front.driver.neighbours[url] = engine.driver
    front.driver.feed(AddWorker(url, role))
    for prefill_url in prefill_urls:
        front.driver.feed(AddWorker(prefill_url, "prefill"))
    async with front_end(front, model, settings, on_loopback=is_loopback(sock)) as http:
        listen(sock)
        on_http = partial(loop.connect_accepted_socket, http)
        accepting = asyncio.create_task(split_port(sock, on_http, engine.driver.accept))
        try:
            yield [engine.driver, front.driver]
        finally:
            accepting.cancel()
            engine.driver.close()
