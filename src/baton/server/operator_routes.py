"""Routes that change a running server."""

from contextlib import suppress
from typing import Annotated

from aiohttp import web
from pydantic import AfterValidator, Field, model_validator

from baton.api.body import Body
from baton.api.errors import ApiError
from baton.core.protocol.events import AddWorker, Answered, RemoveWorker
from baton.core.protocol.messages import Abort, Continue, Flush, Pause, PauseMode, Role, SetRole
from baton.core.router.placement import Worker
from baton.server.bodies import BodyReader
from baton.server.http import json_response
from baton.server.router_shell import RouterShell
from baton.server.state_routes import describe
from baton.transport.listener import parse_url

Name = Annotated[str, Field(min_length=1, max_length=4096)]
Url = Annotated[Name, AfterValidator(parse_url)]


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


class RoleBody(Body):
    role: Role


class NewWorkerBody(Body):
    url: Url
    role: Role = "decode"  # assumed until the worker reports its role


class WorkerBody(Body):
    id: Name | None = None
    url: Name | None = None


class OperatorRoutes:
    def __init__(self, shell: RouterShell, reader: BodyReader) -> None:
        self._shell = shell
        self._reader = reader
        self._router = shell.router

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

    @property
    def worker_routes(self) -> list[web.RouteDef]:
        """The routes that list and change a gateway's workers."""
        return [
            web.get("/workers", self.list_workers),
            web.post("/workers", self.add_worker),
            web.delete("/workers", self.remove_worker),
            web.delete("/workers/{id}", self.remove_worker),
            web.post("/workers/{id}/role", self.switch_role),
        ]

    async def abort(self, request: web.Request) -> web.Response:
        body = await self._reader.parse(request, AbortBody)
        command = Abort(body.rid or None, "" if body.abort_all else body.prefix)
        return json_response({"aborted": len((await self._shell.operate(command)).aborted)})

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

    async def list_workers(self, request: web.Request) -> web.Response:
        return json_response({"workers": list(map(describe, self._router.workers.values()))})

    async def add_worker(self, request: web.Request) -> web.Response:
        body = await self._reader.parse(request, NewWorkerBody)
        self._shell.driver.feed(AddWorker(body.url, body.role))
        return json_response(describe(self._router.workers[body.url]))

    async def remove_worker(self, request: web.Request) -> web.Response:
        body = await self._reader.parse(request, WorkerBody)
        given = {**request.query, **request.match_info}
        name = given.get("id") or given.get("url") or body.id or body.url
        if not name:
            raise ApiError(400, 'Name the worker by its "id" or its "url".')
        worker = self._find(name)
        self._shell.driver.feed(RemoveWorker(worker.url))
        status = "draining" if worker.url in self._router.workers else "removed"
        return json_response(describe(worker) | {"status": status})

    async def switch_role(self, request: web.Request) -> web.Response:
        role = (await self._reader.parse(request, RoleBody)).role
        worker = self._find(request.match_info["id"])
        answer = await self._shell.operate(SetRole(role), worker.url)
        if answer.refusal:
            raise ApiError(400, f"{worker.id} cannot switch. {answer.refusal}")
        if not answer.replies.get(worker.url):
            raise ApiError(503, f"{worker.id} did not answer.", code="unavailable")
        return json_response(describe(worker))

    def _find(self, name: str) -> Worker:
        workers, url = self._router.workers.values(), None
        with suppress(ValueError):
            url = parse_url(name)
        found = [worker for worker in workers if worker.id == name or worker.url == url]
        if len(found) > 1:
            urls = ", ".join(worker.url for worker in found)
            raise ApiError(400, f"Several workers are called {name!r}. Name one by URL: {urls}.")
        if found:
            return found[0]
        known = ", ".join(worker.id for worker in workers) or "none"
        raise ApiError(404, f"There is no worker {name!r}; there are: {known}.")

    def _report(self, answer: Answered, **fields: object) -> web.Response:
        unreachable = [url for url, reply in answer.replies.items() if reply is None]
        return json_response(fields | {"unreachable": unreachable})
