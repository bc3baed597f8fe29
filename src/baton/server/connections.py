"""Bounds HTTP connections while none of their requests is being handled.

aiohttp waits as long for unfinished headers as for an idle connection's next request, and limits
the number of neither. Here each has its own `StallGuard`. A connection is in one of three states:

- arriving: it is new, is sending a request's headers, or is sending a body that nobody will read;
- handled: a handler has its request, and bounds the upload and the reply;
- idle: its last request has been handled.
"""

import asyncio
import json
from collections.abc import Callable
from typing import cast

from aiohttp import web
from aiohttp.typedefs import Handler

from baton.api.dialects.openai import OpenAIDialect
from baton.api.errors import ApiError
from baton.transport.stall_guard import StallGuard

HEADERS_TIMEOUT_S = 60.0
KEEP_ALIVE_S = 3630.0  # aiohttp's default, which outlasts the idle timeouts of load balancers
MAX_HEADER_BYTES = 64 << 10

_END_OF_HEADERS = b"\r\n\r\n"
_PROBLEM = ApiError(431, f"The headers are larger than {MAX_HEADER_BYTES >> 10} KiB.")
_BODY = json.dumps(OpenAIDialect.encode_error(_PROBLEM))
_TOO_LARGE = (
    "HTTP/1.1 431 Request Header Fields Too Large\r\nContent-Type: application/json\r\n"
    f"Content-Length: {len(_BODY)}\r\nConnection: close\r\n\r\n{_BODY}"
).encode()


class Connections:
    def __init__(self, new_handler: Callable[[], asyncio.Protocol]) -> None:
        self._new_handler = new_handler
        self._arriving = StallGuard(HEADERS_TIMEOUT_S)
        self._idle = StallGuard(KEEP_ALIVE_S)

    def new(self) -> asyncio.Protocol:
        return _Connection(self._new_handler(), self._arriving, self._idle)


@web.middleware
async def track_requests(request: web.Request, handler: Handler) -> web.StreamResponse:
    connection = request.transport and request.transport.get_protocol()
    if not isinstance(connection, _Connection):
        return await handler(request)  # The client has left already.
    connection.begin_request()
    try:
        return await handler(request)
    finally:
        connection.end_request()
        request.content.on_eof(connection.become_idle)


class _Connection(asyncio.Protocol):
    """Passes every event on to aiohttp's protocol."""

    def __init__(self, handler: asyncio.Protocol, arriving: StallGuard, idle: StallGuard) -> None:
        self._handler = handler
        self._arriving = arriving
        self._idle = idle
        self._guard: StallGuard | None = None
        self._transport: asyncio.Transport | None = None
        self._headers: bytearray | None = bytearray()  # None once a request's headers are whole

    def begin_request(self) -> None:
        self._headers = None
        self._move_to(None)

    def end_request(self) -> None:
        self._move_to(self._arriving)

    def become_idle(self) -> None:
        self._headers = bytearray()
        self._move_to(self._idle)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._handler.connection_made(transport)
        self._move_to(self._arriving)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._move_to(None)
        self._handler.connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if (headers := self._headers) is not None:
            self._move_to(self._arriving)
            start = max(0, len(headers) - len(_END_OF_HEADERS))
            # Empty lines before a request are legal, and do not end its headers.
            headers += (data if headers else data.lstrip(b"\r\n"))[:MAX_HEADER_BYTES]
            if headers.find(_END_OF_HEADERS, start, MAX_HEADER_BYTES) >= 0:
                self._headers = None
            elif len(headers) >= MAX_HEADER_BYTES:
                assert self._transport is not None
                self._transport.write(_TOO_LARGE)
                self._abort()
                return
        self._handler.data_received(data)

    def eof_received(self) -> bool | None:
        return self._handler.eof_received()

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()

    def _move_to(self, guard: StallGuard | None) -> None:
        if self._guard and self._guard is not guard:
            self._guard.leave(self._abort)
        self._guard = guard if self._transport else None
        if self._guard:
            self._guard.enter(self._abort)

    def _abort(self) -> None:
        if self._transport:
            self._transport.abort()
