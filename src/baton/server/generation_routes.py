"""/v1/chat/completions and /v1/completions."""

import asyncio
import logging
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from aiohttp import web

from baton.api.body import parse_body
from baton.api.choice import Delta
from baton.api.errors import ApiError
from baton.api.order import Order
from baton.api.replies import Reply
from baton.api.schemas import ChatBody, CompletionBody
from baton.api.served import ServedModel
from baton.core import outcomes
from baton.core.messages import Reason
from baton.server.exchange import Exchange, log_name
from baton.server.http import MAX_CLIENT_ID, BodyReader, is_client_id
from baton.server.legs import Legs
from baton.server.metrics import Metrics
from baton.server.router_shell import RouterShell
from baton.settings import Settings
from baton.transport.listener import format_url

log = logging.getLogger(__name__)

_LAST_WRITE_S = 5.0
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
        self._timeout_s = settings.request_timeout
        self._legs = Legs(shell.router, settings.cluster_secret)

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
        client_id = request.headers.get("X-Request-Id")
        if client_id and not is_client_id(client_id):
            raise ApiError(400, f"X-Request-Id may have {MAX_CLIENT_ID} printable characters.")

        def prepare(raw: bytes) -> Order:
            body: Any = parse_body(raw, kind)
            return self._model.prepare(body, client_id)

        try:
            order = self._legs.adapt(await self._reader.read(request, prepare))
        except ApiError as error:  # Its message may quote the prompt, so it is not logged.
            reason = Reason.OVERLOADED if error.status == 429 else Reason.INVALID
            self._metrics.count_refusal(reason)
            log.info(f"{log_name('refused', client_id)} outcome={reason} status={error.status}")
            raise
        exchange = Exchange(order, Reply(order, self._model.tokenizer), self._shell, self._metrics)
        headers = {"X-Request-Id": client_id or order.id}
        response = web.StreamResponse(headers=headers)
        # A client that never reads would hold this task and its socket for ever.
        try:
            async with asyncio.timeout(self._timeout_s + _LAST_WRITE_S):
                with exchange.open() as deltas:
                    send = self._stream if order.body.stream else self._whole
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
        extras = self._legs.extras(exchange.order, lambda: _own_url(request), num_cached)

        def encode() -> bytes:
            return msgspec.json.encode(reply.whole(wholes) | extras)

        has_logprobs = exchange.order.generations[0].sampling.logprobs is not None
        body = await asyncio.to_thread(encode) if has_logprobs else encode()  # They can be many.
        response.content_type, response.content_length = "application/json", len(body)
        await response.prepare(request)
        await response.write_eof(body)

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
        await response.prepare(request)
        await response.write(_events(*reply.opening_chunks()) + await _event(reply, first))
        try:
            async for delta in deltas:
                await response.write(await _event(reply, delta))
            last = reply.closing_chunks()
        except ApiError as error:
            last = [error.body]
        await response.write_eof(_events(*last) + b"data: [DONE]\n\n")


def _own_url(request: web.Request) -> str:
    """The address at which the router has reached us. Unlike a header, no client can forge it."""
    assert request.transport is not None
    return format_url(*request.transport.get_extra_info("sockname")[:2])


def _unless_aborted(delta: Delta) -> Delta:
    if delta.finish_reason == Reason.ABORT:
        raise ApiError.from_outcome(outcomes.ABORTED)
    return delta


async def _event(reply: Reply, delta: Delta) -> bytes:
    if delta.echoed:  # A prompt's logprobs can be many.
        return await asyncio.to_thread(lambda: _events(reply.chunk(delta)))
    return _events(reply.chunk(delta))


def _events(*payloads: Any) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(payload) for payload in payloads)
