"""The routes that generate text. One handler serves every dialect."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator
from functools import partial
from itertools import chain
from typing import Any

from aiohttp import web

from baton.api import event_ids, json_pieces
from baton.api.dialects import DIALECTS
from baton.api.dialects.interface import Caller, Dialect
from baton.api.errors import ApiError
from baton.api.event_ids import Bookmark, Cursor
from baton.api.output import Delta, FinishReason
from baton.api.prepared import PreparedRequest
from baton.api.served import ServedModel
from baton.core.protocol import outcomes
from baton.core.protocol.messages import Reason
from baton.server.bodies import BodyReader
from baton.server.exchange import Exchange
from baton.server.external_router import ExternalRouter
from baton.server.http import EVENT_STREAM, MAX_CLIENT_ID, is_client_id, log_refusal, read_keys
from baton.server.metrics import Metrics
from baton.server.reply_writer import ReplyWriter
from baton.server.router_shell import RouterShell
from baton.server.tracing import RequestSpan, Tracing
from baton.settings import Settings
from baton.transport.listener import format_url

_LAST_WRITE_S = 5.0
_REFUSALS = {429: Reason.OVERLOADED, 503: Reason.UNAVAILABLE, 504: Reason.DEADLINE}


class GenerationRoutes:
    def __init__(
        self,
        shell: RouterShell,
        model: ServedModel,
        reader: BodyReader,
        metrics: Metrics,
        tracing: Tracing,
        settings: Settings,
    ) -> None:
        self._shell = shell
        self._model = model
        self._reader = reader
        self._metrics = metrics
        self._tracing = tracing
        self._sends_ids = not settings.disable_event_ids
        self._keepalive_s = settings.sse_keepalive_interval
        self._external_router = ExternalRouter(shell.router, settings.cluster_secret)

    @property
    def routes(self) -> list[web.RouteDef]:
        return [web.post(path, partial(self._generate, kind)) for path, kind in DIALECTS.items()]

    async def _generate(self, kind: type[Dialect[Any]], request: web.Request) -> web.StreamResponse:
        with self._tracing.request(request.path, request.headers) as span:
            try:
                return await self._answer(kind, request, span)
            except ApiError as error:
                span.problem = error.cause
                raise

    def _parse(
        self, kind: type[Dialect[Any]], request: web.Request, caller: Caller, raw: bytes
    ) -> tuple[Any, PreparedRequest, Cursor]:
        """This runs off the event loop."""
        given = request.headers.get(event_ids.HEADER)
        last = Bookmark.parse(given) if given else Bookmark()
        key = last.derive_key(request.path.encode(), *read_keys(request), raw)
        body, prepared = kind.parse(raw, self._model, dataclasses.replace(caller, key=key))
        prepared = dataclasses.replace(prepared, created=last.created)
        return body, prepared, Cursor(last, key, prepared, sends_ids=self._sends_ids)

    async def _answer(
        self, kind: type[Dialect[Any]], request: web.Request, span: RequestSpan
    ) -> web.StreamResponse:
        arrived_at, client_id = time.monotonic(), request.headers.get("X-Request-Id")
        caller = Caller(client_id, self._shell.router.streams.max_model_len, span.traceparent)
        try:
            if client_id and not is_client_id(client_id):
                raise ApiError(400, f"X-Request-Id may have {MAX_CLIENT_ID} printable characters.")
            async with self._reader.request_timeout() as deadline:
                parse = partial(self._parse, kind, request, caller)
                body, prepared, cursor = await self._reader.read(request, parse)
                await self._model.check_grammar(prepared)
        except ApiError as error:
            reason = _REFUSALS.get(error.status, Reason.INVALID)
            self._metrics.count_refusal(reason)
            log_refusal(request, reason.value, error)
            raise
        prepared, tokenizer = self._external_router.adapt(prepared), self._model.tokenizer
        exchange = Exchange(prepared, tokenizer, self._shell, self._metrics, span)
        dialect = kind(body, prepared, tokenizer, exchange.usage, lambda: exchange.version)
        headers = {"X-Request-Id": client_id or prepared.id}
        response = web.StreamResponse(headers=headers)
        # Without this timeout, a client that never reads would hold its socket for ever.
        try:
            async with asyncio.timeout_at(deadline + _LAST_WRITE_S):
                with exchange.open(time.monotonic() - arrived_at, cursor.version) as deltas:
                    if not prepared.stream:
                        await self._whole(request, response, dialect, deltas)
                    elif failure := await self._stream(request, response, dialect, cursor, deltas):
                        span.problem = failure.cause
        except ApiError as error:
            raise dialect.refusal(error) from None
        except (TimeoutError, ConnectionError):
            if request.transport:
                request.transport.abort()
        finally:
            if cursor.is_replay:
                self._metrics.count_replay(has_gone_on=not cursor.is_catching_up)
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
        cursor: Cursor,
        deltas: AsyncIterator[Delta],
    ) -> ApiError | None:
        """A failure gets its own status code, unless an event or a comment has been sent.

        The events of a failure have no ids, so a client may still ask for the rest of the reply.
        """
        response.headers.update(EVENT_STREAM)
        writer, has_begun = ReplyWriter(request, response), cursor.is_replay
        try:
            with writer.keeping_alive(self._keepalive_s):
                first = _unless_aborted(await anext(deltas))
                has_begun = True
                await writer.write(cursor.open(dialect.encode_start(), dialect.version()))
                await writer.write(cursor.advance(first, dialect.encode_events(first)))
                async for delta in deltas:
                    await writer.write(cursor.advance(delta, dialect.encode_events(delta)))
            await writer.end(cursor.close(dialect.encode_end(None)))
        except ApiError as error:
            if not response.prepared:
                raise
            # A fresh dialect keeps the error event from quoting replayed text, which may differ.
            if cursor.is_catching_up:
                dialect = type(dialect)(
                    dialect.body, dialect.prepared, dialect.tokenizer, dialect.usage
                )
            await writer.end(
                chain(() if has_begun else dialect.encode_start(), dialect.encode_end(error))
            )
            return error
        return None


def _own_url(request: web.Request) -> str:
    """The local address of the connection. Unlike the Host header, no client can forge it."""
    assert request.transport is not None
    return format_url(*request.transport.get_extra_info("sockname")[:2])


def _unless_aborted(delta: Delta) -> Delta:
    if delta.finish_reason == FinishReason.ABORT:
        raise ApiError.from_outcome(outcomes.ABORTED)
    return delta
