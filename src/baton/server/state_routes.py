"""/health, /ready, /state and /requests/ID."""

from collections.abc import Iterable
from typing import Any

from aiohttp import web

from baton.api.errors import ApiError
from baton.core.protocol.messages import Inspect, find_mismatch
from baton.core.protocol.state import shorten
from baton.core.router.placement import Worker
from baton.core.router.rollout import Rollout
from baton.server.activity import Activity, describe_open
from baton.server.http import json_response
from baton.server.router_shell import RouterShell
from baton.server.state_json import render_waiter, render_worker


class StateRoutes:
    def __init__(self, shell: RouterShell, activity: Activity) -> None:
        self._shell = shell
        self._activity = activity

    @property
    def routes(self) -> list[web.RouteDef]:
        return [web.get("/state", self.state), web.get("/requests/{id:.+}", self.timeline)]

    async def health(self, request: web.Request) -> web.Response:
        if problem := self._shell.router.problem:
            raise ApiError(503, problem, code="unavailable")
        return json_response({"status": "ok"})

    async def ready(self, request: web.Request) -> web.Response:
        """Unlike /health, this succeeds in a pause, so that an operator can still end it."""
        return (
            json_response({"status": "ok"})
            if self._shell.router.is_ready
            else await self.health(request)
        )

    async def state(self, request: web.Request) -> web.Response:
        detail, steps = (
            request.query.get(name, "0").lower() not in ("0", "false")
            for name in ("detail", "recent_steps")
        )
        inspect = Inspect(audit=True, num_requests=None if detail else 0, recent_steps=steps)
        return json_response(await gather_state(self._shell, inspect))

    async def timeline(self, request: web.Request) -> web.Response:
        id = self._find(request.match_info["id"])["id"]
        workers = (await gather_state(self._shell, Inspect(timelines_of=id)))["workers"]
        timelines = [{"worker": w["id"], **one} for w in workers for one in w.get("timelines", [])]
        unreachable = [worker["url"] for worker in workers if not worker["healthy"]]
        found = self._find(id)  # It may have ended while the workers were asked.
        return json_response(found | {"timelines": timelines, "unreachable": unreachable})

    def _find(self, name: str) -> dict[str, Any]:
        router = self._shell.router
        if streams := router.streams.find(name):
            return describe_open(streams, router.context.now)
        if ended := self._activity.find(name):
            return ended
        raise ApiError(404, f"No open or recent request has the id {name!r:.300}.")


async def gather_state(shell: RouterShell, inspect: Inspect) -> dict[str, Any]:
    replies, router = (await shell.operate(inspect)).replies, shell.router
    workers = []
    for worker in router.operated:
        entry = describe(worker)
        if (reply := replies.get(worker.url)) and reply.state:
            entry |= render_worker(reply.state)
            entry["peers"] = _find_misfits(worker, router.workers.values()) | entry["peers"]
        elif entry["healthy"]:
            entry |= {"healthy": False, "status": "down", "problem": "it did not answer"}
        else:
            entry["problem"] = entry["problem"] or "it has not answered yet"
        workers.append(entry)
    gateway: dict[str, Any] = {
        "streams": len(router.streams.by_id),
        "unplaced": len(router.streams.unplaced),
        "resumes": router.streams.num_resumes,
        "paused": router.replica.state.is_paused,
        "weights": _describe_weights(router.rollout),
    }
    if inspect.audit:
        gateway["violations"] = router.audit()
    if inspect.num_requests != 0:
        answered = {url for url, reply in replies.items() if reply}
        unseen = shorten(router.streams.describe_unseen(answered), inspect.num_requests)
        gateway["detail"] = [render_waiter(stream) for stream in unseen]
    return {"workers": workers, "gateway": gateway}


def _describe_weights(rollout: Rollout) -> dict[str, Any]:
    version = rollout.target.version if rollout.target else None
    return {
        "version": version and version.name,
        "path": version and version.path,
        "is_rolling": rollout.is_rolling,
        "problem": rollout.problem,
    }


def _find_misfits(worker: Worker, others: Iterable[Worker]) -> dict[str, str]:
    """The prefill workers that a decode worker is never sent to, each with the reason."""
    return {
        other.url: mismatch
        for other in others
        if (worker.role, other.role) == ("decode", "prefill")
        and (mismatch := find_mismatch(worker.fingerprint, other.fingerprint))
    }


def describe(worker: Worker) -> dict[str, Any]:
    """What the router knows of a worker without asking it."""
    hello, update = worker.link.hello, worker.update
    status = worker.status or ("starting" if worker.link.is_starting else "down")
    return {
        "id": worker.id,
        "role": worker.role,
        "url": worker.url,
        "pid": hello.pid if hello else None,
        "healthy": worker.link.is_up,
        "status": "drained" if worker.is_drained else status,
        "problem": worker.link.problem,
        "kernels": hello.kernels if hello else None,
        "group": worker.group,
        "version": worker.version,
        "update": update and {"phase": update.phase, "problem": update.problem},
        "restarts": worker.num_restarts,
    }
