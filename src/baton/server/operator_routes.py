"""The routes that abort, pause and flush, and the log of all that operators do."""

import asyncio
import logging
from typing import Annotated

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from pydantic import Field, model_validator

from baton.api.body import Body
from baton.api.errors import ApiError
from baton.core.protocol.events import Answered
from baton.core.protocol.messages import Abort, Continue, Flush, Pause, PauseMode
from baton.server.bodies import BodyReader
from baton.server.http import json_response
from baton.server.router_shell import RouterShell

Name = Annotated[str, Field(min_length=1, max_length=4096)]

_DETAIL = web.RequestKey("detail", str)  # for the log


class AbortBody(Body):
    rid: Annotated[str, Field(max_length=4096)] = ""  # SGLang's clients send "" with abort_all.
    prefix: Name | None = None
    abort_all: bool = False

    @model_validator(mode="after")
    def _has_one_target(self) -> "AbortBody":
        if bool(self.rid) + bool(self.prefix) + self.abort_all != 1:
            raise ValueError('Give exactly one of "rid", "prefix" and "abort_all": true')
        return self


class PauseBody(Body):
    mode: PauseMode = "abort"


class OperatorRoutes:
    def __init__(self, shell: RouterShell, reader: BodyReader) -> None:
        self._shell = shell
        self._reader = reader

    @property
    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/abort_request", self.abort),
            web.post("/pause_generation", self.pause),
            web.post("/continue_generation", self.resume),
            web.post("/flush_cache", self.flush),
            # These are vLLM's names.
            web.post("/pause", self.pause_as_vllm),
            web.post("/resume", self.resume),
            web.post("/reset_prefix_cache", self.flush),
        ]

    async def abort(self, request: web.Request) -> web.Response:
        body = await self._reader.parse(request, AbortBody)
        command = Abort(body.rid or None, "" if body.abort_all else body.prefix)
        count = len((await self._shell.operate(command)).aborted)
        request[_DETAIL] = (
            f" for {body.rid or body.prefix or 'all'!r:.200}, which has ended {count:,}"
        )
        return json_response({"aborted": count})

    async def pause(self, request: web.Request) -> web.Response:
        return await self._pause((await self._reader.parse(request, PauseBody)).mode)

    async def pause_as_vllm(self, request: web.Request) -> web.Response:
        modes: dict[str, PauseMode] = {"abort": "abort", "keep": "in_place"}
        waits = request.query.get("wait_for_inflight_requests", "").lower() in ("true", "1")
        if waits or not (mode := modes.get(request.query.get("mode", "abort"))):
            raise ApiError(400, "mode: should be abort or keep.", param="mode")
        return await self._pause(mode)

    async def _pause(self, mode: PauseMode) -> web.Response:
        answer = await self._shell.operate(Pause(mode))
        return self._report(answer, status="paused", mode=mode, aborted=len(answer.aborted))

    async def resume(self, request: web.Request) -> web.Response:
        return self._report(await self._shell.operate(Continue()), status="serving")

    async def flush(self, request: web.Request) -> web.Response:
        answer = await self._shell.operate(Flush())
        num_blocks = sum(reply.num_flushed for reply in answer.replies.values() if reply)
        return self._report(answer, flushed_blocks=num_blocks)

    def _report(self, answer: Answered, **fields: object) -> web.Response:
        unreachable = [url for url, reply in answer.replies.items() if reply is None]
        return json_response(fields | {"unreachable": unreachable})


def log_actions(shell: RouterShell, routes: list[web.RouteDef]) -> Middleware:
    handlers = {route.handler for route in routes if route.method != "GET"}

    @web.middleware
    async def note(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.handler not in handlers:
            return await handler(request)
        action = (
            f"An operator at {request.remote} has called {request.method} {request.path!s:.200}"
        )
        try:
            response = await handler(request)
        except ApiError as error:
            shell.note(logging.WARNING, f"{action}, which failed: {error.cause:.500}")
            raise
        except asyncio.CancelledError:
            shell.note(logging.INFO, f"{action}, and has not waited for the answer.")
            raise
        shell.note(logging.INFO, f"{action}{request.get(_DETAIL, '')}.")
        return response

    return note
