"""/v1/chat/completions, /v1/completions and /v1/models."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from aiohttp import web

from baton.api.body import parse_body
from baton.api.choice import Delta
from baton.api.errors import ApiError
from baton.api.replies import Reply
from baton.api.schemas import ChatBody, CompletionBody
from baton.api.served import Order, ServedModel
from baton.core import outcomes
from baton.core.events import StreamEnded
from baton.core.messages import Outcome, Reason
from baton.server.http import json_response, read_body
from baton.server.router_shell import Inbox, RouterShell
from baton.settings import Settings

log = logging.getLogger(__name__)

_LAST_WRITE_S = 5.0
_EVENT_STREAM = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


class GenerationRoutes:
    def __init__(self, shell: RouterShell, model: ServedModel, settings: Settings) -> None:
        self._shell = shell
        self._model = model
        self._settings = settings
        self._threads = ThreadPoolExecutor(4, "prepare")
        self._num_preparing = 0

    @property
    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", self.chat),
            web.post("/v1/completions", self.completion),
            web.get("/v1/models", self.models),
        ]

    async def models(self, request: web.Request) -> web.Response:
        card = {
            "id": self._model.name,
            "object": "model",
            "created": self._model.created,
            "owned_by": "baton",
            "max_model_len": self._shell.router.streams.max_model_len,
        }
        return json_response({"object": "list", "data": [card]})

    async def chat(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, ChatBody)

    async def completion(self, request: web.Request) -> web.StreamResponse:
        return await self._generate(request, CompletionBody)

    async def _generate(
        self, request: web.Request, kind: type[ChatBody] | type[CompletionBody]
    ) -> web.StreamResponse:
        order = await self._prepare(request, kind)
        reply, began, ending = Reply(order, self._model.tokenizer), time.monotonic(), "cancelled"
        try:
            with self._shell.open(order.generations) as inbox:
                deltas = self._deltas(inbox, reply)
                if order.body.stream:
                    response, ending = await self._stream(request, order, reply, deltas)
                else:
                    response, ending = await _whole(order, reply, deltas), _finish_reasons(reply)
            return response
        except ApiError as error:
            ending = error.code or "error"
            raise
        finally:
            usage = reply.usage()
            log.info(
                f"{order.id} {ending}: {usage['prompt_tokens']} tokens in, "
                f"{usage['completion_tokens']} out, {time.monotonic() - began:.2f} s"
            )

    async def _prepare(
        self, request: web.Request, kind: type[ChatBody] | type[CompletionBody]
    ) -> Order:
        if self._num_preparing >= _max_preparing(self._settings):
            raise ApiError.from_outcome(outcomes.queue_full(_max_preparing(self._settings)))
        client_id = request.headers.get("X-Request-Id")
        client_id = client_id and client_id.encode(errors="replace").decode()

        def prepare(raw: bytes) -> Order:
            body: Any = parse_body(raw, kind)
            return self._model.prepare(body, client_id)

        self._num_preparing += 1
        try:
            raw = await read_body(request)
            return await asyncio.get_running_loop().run_in_executor(self._threads, prepare, raw)
        finally:
            self._num_preparing -= 1

    async def _deltas(self, inbox: Inbox, reply: Reply) -> AsyncIterator[Delta]:
        unfinished = dict(zip(inbox.streams, reply.choices, strict=True))
        while unfinished:
            update = await inbox.updates.get()
            if (choice := unfinished.get(update.stream)) is None:
                continue  # It came before the stop string was seen.
            choice.num_cached = update.num_cached
            outcome = update.outcome if isinstance(update, StreamEnded) else None
            delta = choice.push(update.tokens, outcome)
            if delta.finish_reason:
                del unfinished[update.stream]
                self._shell.close(update.stream, Outcome(Reason.STOP))
            yield delta

    async def _stream(
        self, request: web.Request, order: Order, reply: Reply, deltas: AsyncIterator[Delta]
    ) -> tuple[web.StreamResponse, str]:
        # A client that never reads would hold this task and its socket for ever.
        deadline = asyncio.get_running_loop().time() + self._settings.request_timeout
        first = _unless_aborted(await anext(deltas))  # Until then, a failure is a status code.
        response = web.StreamResponse(headers=_EVENT_STREAM | _id_header(order))
        try:
            async with asyncio.timeout_at(deadline + _LAST_WRITE_S):
                await response.prepare(request)
                await response.write(_events(*reply.opening_chunks(), reply.chunk(first)))
                try:
                    async for delta in deltas:
                        await response.write(_events(reply.chunk(delta)))
                    last, ending = reply.closing_chunks(), _finish_reasons(reply)
                except ApiError as error:
                    last, ending = [error.body], error.code or "error"
                await response.write_eof(_events(*last) + b"data: [DONE]\n\n")
        except (TimeoutError, ConnectionError):
            ending = "cancelled"
            if request.transport:
                request.transport.abort()
        return response, ending


async def _whole(order: Order, reply: Reply, deltas: AsyncIterator[Delta]) -> web.Response:
    wholes = [Delta(choice.index) for choice in reply.choices]
    async for delta in deltas:
        wholes[delta.index].extend(_unless_aborted(delta))
    response = json_response(reply.whole(wholes))
    response.headers.update(_id_header(order))
    return response


def _max_preparing(settings: Settings) -> int:
    """A burst that the workers could run at once must not be refused for a short queue's sake."""
    return max(settings.max_queued_requests, 1024)


def _unless_aborted(delta: Delta) -> Delta:
    if delta.finish_reason == Reason.ABORT:
        raise ApiError.from_outcome(outcomes.ABORTED)
    return delta


def _finish_reasons(reply: Reply) -> str:
    return ",".join(sorted({str(choice.finish_reason) for choice in reply.choices}))


def _id_header(order: Order) -> dict[str, str]:
    return {"X-Request-Id": order.generations[0].labels.client_id or order.id}


def _events(*payloads: Any) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(payload) for payload in payloads)
