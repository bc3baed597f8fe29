"""/v1/chat/completions and /v1/completions."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from typing import Any

from aiohttp import web

from baton.api import json_pieces
from baton.api.body import parse_body
from baton.api.choice import Delta
from baton.api.errors import ApiError
from baton.api.prepared import PreparedRequest
from baton.api.replies import Reply
from baton.api.schemas import ChatBody, CompletionBody
from baton.api.served import ServedModel
from baton.core.protocol import outcomes
from baton.core.protocol.messages import Reason
from baton.server.bodies import BodyReader
from baton.server.exchange import Exchange, log_name
from baton.server.external_router import ExternalRouter
from baton.server.http import MAX_CLIENT_ID, is_client_id
from baton.server.metrics import Metrics
from baton.server.reply_writer import ReplyWriter
from baton.server.router_shell import RouterShell
from baton.settings import Settings
from baton.transport.listener import format_url

log = logging.getLogger(__name__)

_LAST_WRITE_S = 5.0
_REFUSALS = {429: Reason.OVERLOADED, 503: Reason.UNAVAILABLE, 504: Reason.DEADLINE}
_EVENT_STREAM = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class GenerationRoutes:
    def __init__(
        self,
        shell: RouterShell,
        model: ServedModel,
        reader: BodyReader,
        metrics: Metrics,
        settings: Settings,
    ) -> None:
        self._shell = shell
        self._model = model
        self._reader = reader
        self._metrics = metrics
        self._external_router = ExternalRouter(shell.router, settings.cluster_secret)

    @property
    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self.chat),
            web.post("/v1/completions", self.completion),
        ]

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, ChatBody)

    async def completion(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, CompletionBody)

    async def _generate(
        self, request: web.Request, kind: type[ChatBody] | type[CompletionBody]
    ) -> web.StreamResponse:
        arrived_at, client_id = time.monotonic(), request.headers.get("X-Request-Id")
        if client_id and not is_client_id(client_id):
            raise ApiError(400, f"X-Request-Id may have {MAX_CLIENT_ID} printable characters.")

        def prepare(raw: bytes) -> PreparedRequest:
            body: Any = parse_body(raw, kind)
            return self._model.prepare(body, client_id)

        try:
            async with self._reader.request_timeout() as deadline:
                prepared = await self._reader.read(request, prepare)
                await self._model.check_grammar(prepared)
        except ApiError as error:  # Its message may quote the prompt, so it is not logged.
            reason = _REFUSALS.get(error.status, Reason.INVALID)
            self._metrics.count_refusal(reason)
            log.info(f"{log_name('refused', client_id)} outcome={reason} status={error.status}")
            raise
        prepared = self._external_router.adapt(prepared)
        exchange = Exchange(
            prepared, Reply(prepared, self._model.tokenizer), self._shell, self._metrics
        )
        headers = {"X-Request-Id": client_id or prepared.id}
        response = web.StreamResponse(headers=headers)
        # A client that never reads would hold this task and its socket for ever.
        try:
            async with asyncio.timeout_at(deadline + _LAST_WRITE_S):
                with exchange.open(age_s=time.monotonic() - arrived_at) as deltas:
                    send = self._stream if prepared.body.stream else self._whole
                    await send(request, response, exchange, deltas)
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
        return response

    async def _whole(
        self,
        request: web.Request,
        response: web.StreamResponse,
        exchange: Exchange,
        deltas: AsyncIterator[Delta],
    ) -> None:
        reply = exchange.reply
        wholes = [Delta(choice.index) for choice in reply.choices]
        async for delta in deltas:
            wholes[delta.index].extend(_unless_aborted(delta))
        num_cached = reply.usage()["prompt_tokens_details"]["cached_tokens"]
        extras = self._external_router.extras(
            exchange.prepared, lambda: _own_url(request), num_cached
        )
        response.content_type = "application/json"
        await ReplyWriter(request, response).end(json_pieces.encode(reply.whole(wholes) | extras))

    async def _stream(
        self,
        request: web.Request,
        response: web.StreamResponse,
        exchange: Exchange,
        deltas: AsyncIterator[Delta],
    ) -> None:
        reply = exchange.reply
        first = _unless_aborted(await anext(deltas))  # Until then, a failure is a status code.
        response.headers.update(_EVENT_STREAM)
        writer = ReplyWriter(request, response)
        await writer.write(_events(*reply.opening_chunks(), reply.chunk(first)))
        try:
            async for delta in deltas:
                await writer.write(_events(reply.chunk(delta)))
            last = reply.closing_chunks()
        except ApiError as error:
            last = [error.body]
        await writer.end([*_events(*last), b"data: [DONE]\n\n"])


def _own_url(request: web.Request) -> str:
    """The address at which the router has reached us. Unlike a header, no client can forge it."""
    assert request.transport is not None
    return format_url(*request.transport.get_extra_info("sockname")[:2])


def _unless_aborted(delta: Delta) -> Delta:
    if delta.finish_reason == Reason.ABORT:
        raise ApiError.from_outcome(outcomes.ABORTED)
    return delta


def _events(*payloads: Any) -> Iterator[bytes]:
    for payload in payloads:
        yield b"data: "
        yield from json_pieces.encode(payload)
        yield b"\n\n"
