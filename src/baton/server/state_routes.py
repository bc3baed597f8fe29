"""/health and /state."""

from typing import Any

from aiohttp import web

from baton.api.errors import ApiError
from baton.core.messages import Inspect
from baton.core.placement import Worker
from baton.server.http import json_response
from baton.server.router_shell import RouterShell


class StateRoutes:
    def __init__(self, shell: RouterShell) -> None:
        self._shell = shell

    @property
    def routes(self) -> list[web.RouteDef]:
        return [web.get("/health", self.health), web.get("/state", self.state)]

    async def health(self, request: web.Request) -> web.Response:
        if problem := self._shell.router.problem:
            raise ApiError(503, problem, code="unavailable")
        return json_response({"status": "ok"})

    async def state(self, request: web.Request) -> web.Response:
        detail = request.query.get("detail", "0").lower() not in ("0", "false")
        replies = (await self._shell.operate(Inspect(detail=detail))).replies
        router = self._shell.router
        workers = []
        for worker in router.operated:
            entry = describe(worker)
            if (reply := replies.get(worker.url)) and reply.state:
                entry |= reply.state
            else:
                entry |= {"healthy": False, "problem": entry["problem"] or "it did not answer"}
            workers.append(entry)
        gateway = {
            "streams": len(router.streams.by_id),
            "waiting": len(router.streams.unplaced),
            "resumes": router.streams.num_resumes,
            "violations": router.audit(),
        }
        return json_response({"workers": workers, "gateway": gateway})


def describe(worker: Worker) -> dict[str, Any]:
    """What the router knows without asking."""
    hello = worker.link.hello
    return {
        "id": worker.id,
        "role": worker.role,
        "url": worker.url,
        "pid": hello.pid if hello else None,
        "healthy": worker.link.is_up,
        "status": worker.status or ("starting" if worker.link.is_starting else "down"),
        "problem": worker.link.problem,
        "kernels": hello.kernels if hello else None,
    }
