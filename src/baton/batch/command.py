"""Starts a server on loopback, and sends it the requests of a file."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import aiohttp

from baton.batch.files import Json, Line, Results, read_requests
from baton.core.protocol.outcomes import SHUTTING_DOWN
from baton.errors import SetupError
from baton.launch.serve import serve
from baton.settings.sources import Configuration

log = logging.getLogger(__name__)

_PROGRESS_EVERY_S = 5.0


async def run_batch(configuration: Configuration, source: Path, target: Path) -> None:
    lines = read_requests(source)
    results = Results(target, lines)
    if results.by_id:
        log.info(f"{target} has {len(results.by_id):,} of the {len(lines):,} answers already.")
    for line in lines:
        if line.problem:
            error = {"code": "invalid_request", "message": f"Line {line.number}: {line.problem}."}
            results.add(line.result(None, error))
    if len(results.by_id) < len(lines):
        logging.getLogger("baton.server.exchange").setLevel(logging.WARNING)
        key = secrets.token_hex(32)  # Other users of this machine can reach loopback too.
        private = {"host": "127.0.0.1", "port": 0, "api_key": key}
        own = replace(configuration, shared=configuration.shared.model_copy(update=private))
        await serve(own, partial(_send_all, lines, results, key))
    if len(results.by_id) < len(lines):
        raise SetupError(f"Stopped at {_progress(results, lines)}. The same command goes on there.")
    results.sort()
    log.info(f"Wrote {target}: {_progress(results, lines)}.")


async def _send_all(
    lines: list[Line], results: Results, key: str, url: str, num_at_once: int
) -> None:
    """No more requests are sent than can run, so none waits for the queue timeout."""
    logged_at = time.monotonic()

    async def send_some(session: aiohttp.ClientSession, waiting: Iterator[Line]) -> None:
        nonlocal logged_at
        for line in waiting:
            if not (result := await _send(session, line)):
                return
            results.add(result)
            if time.monotonic() - logged_at > _PROGRESS_EVERY_S:
                logged_at = time.monotonic()
                log.info(f"{_progress(results, lines)}.")

    waiting = iter([line for line in lines if line.id not in results.by_id])
    async with aiohttp.ClientSession(
        url,
        headers={"Authorization": f"Bearer {key}"},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
    ) as session:
        await asyncio.gather(*(send_some(session, waiting) for _ in range(num_at_once)))


async def _send(session: aiohttp.ClientSession, line: Line) -> Json | None:
    """The line's result, or None if the server is shutting down."""
    try:
        async with session.post(line.request["url"], json=line.request["body"]) as reply:
            body = json.loads(await reply.read())
    except aiohttp.ClientError as error:
        message = f"Line {line.number}: the connection failed ({error})."
        return line.result(None, {"code": "connection_error", "message": message})
    response = {"status_code": reply.status, "request_id": body.get("id"), "body": body}
    if reply.ok:
        return line.result(response)
    if (cause := body["error"])["message"] == SHUTTING_DOWN.message:
        return None
    code = cause.get("code") or cause["type"]
    return line.result(response, {"code": code, "message": cause["message"]})


def _progress(results: Results, lines: list[Line]) -> str:
    return (
        f"{len(results.by_id):,} of {len(lines):,} requests, of which {results.num_failed:,} failed"
    )
