"""Lets web pages of the listed origins call the routes of clients."""

from collections.abc import Collection

import aiohttp_cors
from aiohttp import web

_EXPOSED = ("X-Request-Id", "Retry-After", "x-should-retry")
_MAX_AGE_S = 600


def allow_origins(
    app: web.Application, routes: list[web.RouteDef], origins: Collection[str]
) -> None:
    options = aiohttp_cors.ResourceOptions(
        allow_headers="*", expose_headers=_EXPOSED, max_age=_MAX_AGE_S
    )
    cors = aiohttp_cors.setup(app, defaults=dict.fromkeys(origins, options))
    handlers = {route.handler for route in routes}
    for route in [route for route in app.router.routes() if route.handler in handlers]:
        cors.add(route)
    app.on_response_prepare.append(_vary_by_origin)


async def _vary_by_origin(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.add("Vary", "Origin")
