"""The dashboard's files, which are in `dashboard/`, and the figures that it polls."""

from collections import Counter
from importlib.resources import files

from aiohttp import web

from baton.core.protocol.messages import Inspect
from baton.server.activity import INTERVAL_S, Activity
from baton.server.http import json_response
from baton.server.markdown_routes import MarkdownRoutes
from baton.server.router_shell import RouterShell
from baton.server.state_routes import gather_state

_NUM_LISTED = 8
_NUM_LISTED_WITH_MORE = 64
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # The page holds a key, so it may load from and connect to this gateway only.
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


class DashboardRoutes:
    def __init__(
        self, shell: RouterShell, activity: Activity, model_name: str, shutdown_timeout_s: float
    ) -> None:
        self._shutdown_timeout_s = shutdown_timeout_s
        self._shell = shell
        self._activity = activity
        self._model_name = model_name
        self._files = {  # by path
            "/" if file.name == "index.html" else f"/dashboard/{file.name}": file
            for file in (files("baton.server") / "dashboard").iterdir()
            if file.name.rpartition(".")[2] in _TYPES
        }

    @property
    def file_routes(self) -> list[web.RouteDef]:
        return [web.get(path, self.file) for path in self._files]

    @property
    def routes(self) -> list[web.RouteDef]:
        return [web.get("/dashboard/live", self.live), *MarkdownRoutes().routes]

    async def file(self, request: web.Request) -> web.Response:
        file = self._files[request.path]
        kind = _TYPES[file.name.rpartition(".")[2]]
        return web.Response(text=file.read_text("utf-8"), content_type=kind, headers=_HEADERS)

    async def live(self, request: web.Request) -> web.Response:
        """Unlike /state it audits nothing, since every open page asks once a second."""
        num_listed = _NUM_LISTED_WITH_MORE if "more" in request.query else _NUM_LISTED
        state = await gather_state(self._shell, Inspect(num_requests=num_listed))
        resumes = Counter[str]()  # for each open request
        for stream in self._shell.router.streams.by_id.values():
            resumes[stream.generation.labels.response_id] += stream.num_resumes
        state["gateway"]["resumed"] = {id: count for id, count in resumes.items() if count}
        return json_response(
            state
            | {
                "model": self._model_name,
                "problem": self._shell.router.problem,
                "history": {"interval_s": INTERVAL_S, "intervals": self._activity.history()},
                "recent": self._activity.newest(_NUM_LISTED),
                "num_listed": num_listed,
                "num_open": len(resumes),
                "num_recent": self._activity.num_ended,
                "events": list(self._shell.events),
                "shutdown_timeout_s": self._shutdown_timeout_s,
                "can_start_workers": self._shell.launcher is not None,
                "stopped": self._shell.describe_stopped(),
            }
        )
