"""What all routes share: JSON replies, error replies and API keys."""

import hmac
import logging
from itertools import product
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler, Middleware

from baton.api.dialects import DIALECTS
from baton.api.dialects.openai import OpenAIDialect
from baton.api.errors import ApiError
from baton.log_fields import log_fields
from baton.settings import Settings

log = logging.getLogger(__name__)

MAX_CLIENT_ID = 256
EVENT_STREAM = {
    "Content-Type": "text/event-stream",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",
}


def json_response(content: Any, status: int = 200) -> web.Response:
    body = msgspec.json.encode(content)
    return web.Response(body=body, status=status, content_type="application/json")


def is_client_id(text: str) -> bool:
    return len(text) <= MAX_CLIENT_ID and text.isprintable()


def is_worth_logging(record: logging.LogRecord) -> bool:
    """Drops aiohttp's traceback for malformed HTTP, since some routers probe with HTTP/2."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))


@web.middleware
async def openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Encodes errors in OpenAI's shape, unless the route's dialect has a shape of its own."""
    try:
        return await handler(request)
    except ApiError as caught:
        error = caught
    except web.HTTPException as caught:
        error = ApiError(caught.status, f"{caught.reason}: {request.method} {request.path}.")
    except Exception:
        log.exception(f"Internal error in {request.method} {request.path}")
        error = ApiError(500, "Internal error. The server's log has the details.", would_recur=True)
    return error_response(request, error)


def error_response(request: web.BaseRequest, error: ApiError) -> web.Response:
    own = (kind for path, kind in DIALECTS.items() if request.path.startswith(path))
    response = json_response(
        next(own, OpenAIDialect).encode_error(error) | error.fields, error.status
    )
    if error.events:
        response = web.Response(body=error.events, headers=EVENT_STREAM)
    response.headers.update(error.headers)
    if (client_id := request.headers.get("X-Request-Id")) and is_client_id(client_id):
        response.headers["X-Request-Id"] = client_id
    return response


class RequestHandler(web.RequestHandler):
    """Gives the API's shape to the errors that aiohttp answers before any middleware runs."""

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        if resp.status >= 400 and resp.content_type != "application/json" and not resp.prepared:
            problem = f"{resp.reason}: the server cannot read this HTTP request."
            resp = error_response(request, ApiError(resp.status, problem))
            resp.force_close()
        return await super().finish_response(request, resp, start_time)


def require_keys(
    settings: Settings,
    open_routes: list[web.RouteDef],
    operator_routes: list[web.RouteDef],
    *,
    on_loopback: bool,
) -> Middleware:
    open_handlers = {route.handler for route in open_routes}
    operator_handlers = {route.handler for route in operator_routes}
    operator_key = settings.admin_key or settings.api_key
    if not (operator_key or on_loopback):
        log.warning("Operator routes are closed: beyond loopback they need --admin-key.")

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.match_info.handler in operator_handlers:
            if operator_key:
                _check_key(request, [operator_key], "admin" if settings.admin_key else "API")
            elif not on_loopback:
                raise ApiError(401, "Beyond loopback, operator routes need --admin-key to be set.")
            elif request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
                # Any web page can make a browser on this machine send requests to loopback.
                raise ApiError(
                    401, "From another site, operator routes need --admin-key to be set."
                )
        elif request.method == "OPTIONS":
            pass  # A CORS preflight request carries no key.
        elif settings.api_key and request.match_info.handler not in open_handlers:
            _check_key(request, [settings.api_key, operator_key or ""], "API")
        return await handler(request)

    return check


def read_keys(request: web.Request) -> list[bytes]:
    """The keys that a request gives, in OpenAI's way and in Anthropic's."""
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    tokens = [given if scheme.lower() == "bearer" else "", request.headers.get("x-api-key", "")]
    return [token.strip().encode(errors="replace") for token in tokens]


def log_refusal(request: web.Request, outcome: str, error: ApiError) -> None:
    client_id = request.headers.get("X-Request-Id", "")[:MAX_CLIENT_ID] or None
    fields = {"client_id": client_id, "outcome": outcome, "status": error.status}
    fields |= {"route": request.path[:200], "field": error.param, "cause": error.cause[:500]}
    log_fields(log, "refused", fields)


def _check_key(request: web.Request, keys: list[str], kind: str) -> None:
    pairs = product(read_keys(request), keys)
    if not any(hmac.compare_digest(token, key.encode()) for token, key in pairs):
        problem = f'This route needs the {kind} key, as "Authorization: Bearer KEY".'
        error = ApiError(401, problem, code="invalid_api_key")
        if request.method != "GET":  # A dashboard without its key asks every second.
            log_refusal(request, "unauthorized", error)
        raise error
