"""The routes that list and change a gateway's workers, and their weights."""

import asyncio
import os
from contextlib import suppress
from typing import Annotated

from aiohttp import web
from pydantic import AfterValidator, Field

from baton.api.body import Body
from baton.api.errors import ApiError
from baton.core.protocol.events import AddWorker, RemoveWorker
from baton.core.protocol.messages import Role, SetRole
from baton.core.router.placement import Worker
from baton.errors import SetupError
from baton.server.bodies import BodyReader
from baton.server.http import json_response
from baton.server.operator_routes import Name
from baton.server.router_shell import RouterShell
from baton.server.state_routes import describe
from baton.system import absolute_path
from baton.transport.listener import parse_url

Url = Annotated[Name, AfterValidator(parse_url)]


class RoleBody(Body):
    role: Role


class NewWorkerBody(Body):
    id: Name | None = None
    url: Url | None = None
    role: Role | None = None  # With a URL, this holds until the worker reports its own.


class WorkerBody(Body):
    id: Name | None = None
    url: Name | None = None


class WeightsBody(Body):
    model_path: Annotated[Name, Field(pattern=r"^[^\x00]*$")]


class WorkerRoutes:
    def __init__(self, shell: RouterShell, reader: BodyReader) -> None:
        self._shell = shell
        self._reader = reader
        self._router = shell.router

    @property
    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/workers", self.list_workers),
            web.post("/workers", self.add_worker),
            web.delete("/workers", self.remove_worker),
            web.delete("/workers/{id}", self.remove_worker),
            web.post("/workers/{id}/role", self.switch_role),
            web.post("/update_weights_from_disk", self.update_weights),
        ]

    async def list_workers(self, request: web.Request) -> web.Response:
        workers = list(map(describe, self._router.workers.values()))
        return json_response({"workers": workers, "stopped": self._shell.describe_stopped()})

    async def add_worker(self, request: web.Request) -> web.Response:
        body, launcher = await self._reader.parse(request, NewWorkerBody), self._shell.launcher
        name = body.url or body.id
        if launcher and (launcher.has_stopped(name) if name else body.role):
            try:  # A start goes on if the operator stops waiting for it.
                url = await asyncio.shield(launcher.start_one(name, body.role))
            except SetupError as error:
                raise ApiError(503, str(error), code="unavailable", would_recur=True) from error
        elif name:
            url = body.url or self._find(name).url
            self._shell.driver.feed(AddWorker(url, body.role or "decode", by_operator=True))
        elif launcher:
            raise ApiError(400, 'Give a "role" to start a worker, or a worker\'s "id" or "url".')
        else:
            problem = 'url: give a worker\'s "url" or "id". Only `baton serve` can start workers.'
            raise ApiError(400, problem, param="url")
        described = describe(self._find(url))
        await self._shell.spread()
        return json_response(described)

    async def remove_worker(self, request: web.Request) -> web.Response:
        body = await self._reader.parse(request, WorkerBody)
        given = {**request.query, **request.match_info}
        name = given.get("id") or given.get("url") or body.id or body.url
        if not name:
            raise ApiError(400, 'Name the worker by its "id" or its "url".')
        worker = self._find(name)
        self._shell.driver.feed(RemoveWorker(worker.url))
        status = "removed" if worker.is_drained else "draining"
        await self._shell.spread()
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

    async def update_weights(self, request: web.Request) -> web.Response:
        """The reply has SGLang's `success` and `message`. The roll goes on if the caller leaves."""
        path = (await self._reader.parse(request, WeightsBody)).model_path
        ended = await self._shell.update_weights(_make_absolute(path))
        if not ended.version:
            error = ApiError(400, str(ended.problem), param="model_path")
            error.fields = {"success": False, "message": str(error)}
            raise error
        name = ended.version.name
        message = f"All workers have the weights {name}."
        return json_response({"success": True, "message": message, "system_fingerprint": name})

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


def _make_absolute(path: str) -> str:
    """Workers may have other working directories. A name that is not a path may be a hub model."""
    return absolute_path(path) if os.path.exists(os.path.expanduser(path)) else path
