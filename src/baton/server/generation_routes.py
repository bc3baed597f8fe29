"""The routes that generate text. One handler serves every dialect."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from functools import partial
from itertools import chain
from typing import Any

from aiohttp import web

from baton.api import json_pieces
from baton.api.dialects import DIALECTS
from baton.api.dialects.interface import Caller, Dialect
from baton.api.errors import ApiError
from baton.api.output import Delta, FinishReason
from baton.api.served import ServedModel
from baton.core.protocol import outcomes
from baton.core.protocol.messages import Reason
from baton.server.bodies import BodyReader
from baton.server.exchange import Exchange, log_name
from baton.server.external_router import ExternalRouter
from baton.server.http import EVENT_STREAM, MAX_CLIENT_ID, is_client_id
from baton.server.metrics import Metrics
from baton.server.reply_writer import ReplyWriter
from baton.server.router_shell import RouterShell
from baton.settings import Settings
from baton.transport.listener import format_url

log = logging.getLogger(__name__)

_LAST_WRITE_S = 5.0
_REFUSALS = {429: Reason.OVERLOADED, 503: Reason.UNAVAILABLE, 504: Reason.DEADLINE}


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
        self._keepalive_s = settings.sse_keepalive_interval
        self._external_router = ExternalRouter(shell.router, settings.cluster_secret)

    @property
    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, partial(self._generate, kind)) for path, kind in DIALECTS.items()]

    async def _generate(self, kind: type[Dialect[Any]], request: web.Request) -> web.StreamResponse:
        arrived_at, client_id = time.monotonic(), request.headers.get("X-Request-Id")
        if client_id and not is_client_id(client_id):
            raise ApiError(400, f"X-Request-Id may have {MAX_CLIENT_ID} printable characters.")
        caller = Caller(client_id, self._shell.router.streams.max_model_len)
        parse = partial(kind.parse, model=self._model, caller=caller)
        try:
            async with self._reader.request_timeout() as deadline:
                body, prepared = await self._reader.read(request, parse)
                await self._model.check_grammar(prepared)
        except ApiError as error:  # Its message may quote the prompt, so it is not logged.
            reason = _REFUSALS.get(error.status, Reason.INVALID)
            self._metrics.count_refusal(reason)
            log.info(f"{log_name('refused', client_id)} outcome={reason} status={error.status}")
            raise
        prepared = self._external_router.adapt(prepared)
        exchange = Exchange(prepared, self._model.tokenizer, self._shell, self._metrics)
        dialect = kind(body, prepared, self._model.tokenizer, exchange.usage)
        headers = {"X-Request-Id": client_id or prepared.id}
        response = web.StreamResponse(headers=headers)
        # Without this timeout, a client that never reads would hold its socket for ever.
        try:
            async with asyncio.timeout_at(deadline + _LAST_WRITE_S):
                with exchange.open(age_s=time.monotonic() - arrived_at) as deltas:
                    send = self._stream if prepared.stream else self._whole
                    await send(request, response, dialect, deltas)
        except ApiError as error:
            raise dialect.refusal(error) from None
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
        return response

    async def _whole(
        self,
        request: web.Request,
        response: web.StreamResponse,
        dialect: Dialect[Any],
        deltas: AsyncIterator[Delta],
    ) -> None:
        choices = [Delta(index) for index in range(len(dialect.prepared.generations))]
        async for delta in deltas:
            choices[delta.index].extend(_unless_aborted(delta))
        content = dialect.encode_whole(choices) | self._external_router.extras(
            dialect.prepared, lambda: _own_url(request), dialect.usage().num_cached_tokens
        )
        response.content_type = "application/json"
        await ReplyWriter(request, response).end(json_pieces.encode(content))

    async def _stream(
        self,
        request: web.Request,
        response: web.StreamResponse,
        dialect: Dialect[Any],
        deltas: AsyncIterator[Delta],
    ) -> None:
        """A failure gets its own status code, unless an event or a comment has been sent."""
        response.headers.update(EVENT_STREAM)
        writer, failure, start = ReplyWriter(request, response), None, dialect.encode_start
        has_begun = False
        try:
            with writer.keeping_alive(self._keepalive_s):
                first = _unless_aborted(await anext(deltas))
                has_begun = True
                await writer.write(chain(start(), dialect.encode_events(first)))
                async for delta in deltas:
                    await writer.write(dialect.encode_events(delta))
        except ApiError as error:
            if not response.prepared:
                raise
            failure = error
        await writer.end(chain(() if has_begun else start(), dialect.encode_end(failure)))


def _own_url(request: web.Request) -> str:
    """The local address of the connection. Unlike the Host header, no client can forge it."""
    assert request.transport is not None
    return format_url(*request.transport.get_extra_info("sockname")[:2])


def _unless_aborted(delta: Delta) -> Delta:
    if delta.finish_reason == FinishReason.ABORT:
        raise ApiError.from_outcome(outcomes.ABORTED)
    return delta
