"""Reads the bodies of requests, within bounds that stalled uploads cannot use up.

Large bodies share a budget of bytes from their arrival until they have been worked on. When that
budget or the limit on concurrent uploads is reached, the upload that has stalled longest is evicted
with a 408. Small bodies are limited only in number and have their own threads, so they never wait
for large ones.
"""

import asyncio
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from aiohttp import web
from aiohttp.http import HttpProcessingError

from baton.api.body import MAX_BODY_BYTES, Body, parse_body
from baton.api.errors import ApiError
from baton.api.lane import Lane
from baton.core.protocol import outcomes
from baton.transport.stall_guard import StallGuard

BODY_TIMEOUT_S = 60.0
SMALL_BODY_BYTES = 64 << 10
LARGE_BODIES_BYTES = 256 << 20

_NUM_THREADS = 4  # for small bodies, and as many for large ones

_T = TypeVar("_T")
_B = TypeVar("_B", bound=Body)


class _Upload:
    def __init__(self) -> None:
        self.data = bytearray()
        self.interrupt = asyncio.timeout(None)
        self.is_evicted = False

    def evict(self) -> None:
        if not self.is_evicted:
            self.is_evicted = True
            self.interrupt.reschedule(0)


class BodyReader:
    def __init__(self, max_pending: int, request_timeout_s: float) -> None:
        self._request_timeout_s = request_timeout_s
        self._small_lane = Lane("prepare-small", _NUM_THREADS, max_pending)
        self._large_lane = Lane("prepare-large", _NUM_THREADS, max_pending)
        self._guard = StallGuard(BODY_TIMEOUT_S)
        self._large: OrderedDict[_Upload, int] = OrderedDict()  # bytes, the longest stalled first
        self._num_large_bytes = 0  # in large uploads, and in large bodies that are being parsed

    @asynccontextmanager
    async def request_timeout(self) -> AsyncIterator[float]:
        """Starts the request timeout, and yields its deadline on the event loop's clock."""
        deadline = asyncio.get_running_loop().time() + self._request_timeout_s
        try:
            async with asyncio.timeout_at(deadline):
                yield deadline
        except TimeoutError as error:
            timed_out = outcomes.request_timeout(self._request_timeout_s)
            raise ApiError.from_outcome(timed_out) from error

    async def parse(self, request: web.Request, kind: type[_B]) -> _B:
        """Parses an operator's request. A small one skips the queue in which clients wait."""
        raw = await self._receive(request)
        if len(raw) <= SMALL_BODY_BYTES:
            return parse_body(raw, kind)
        return await self._work_on_large(raw, lambda raw: parse_body(raw, kind))

    async def read(self, request: web.Request, work: Callable[[bytes], _T]) -> _T:
        """The result of `work` on the request's body, which runs off the event loop."""
        raw = await self._receive(request)
        if len(raw) <= SMALL_BODY_BYTES:
            return await self._small_lane.run(lambda: work(raw))
        return await self._work_on_large(raw, work)

    async def _work_on_large(self, raw: bytes, work: Callable[[bytes], _T]) -> _T:
        self._num_large_bytes += len(raw)
        try:
            return await self._large_lane.run(lambda: work(raw))
        finally:
            self._num_large_bytes -= len(raw)

    async def _receive(self, request: web.Request) -> bytes:
        _check_size(request.content_length or 0)
        upload, began_at = _Upload(), asyncio.get_running_loop().time()
        try:
            async with upload.interrupt:
                if not request.content.is_eof():
                    self._guard.enter(upload.evict)
                async for chunk in request.content.iter_any():
                    if upload.is_evicted:
                        raise TimeoutError
                    self._add(upload, chunk)
                    del chunk  # Otherwise a stalled upload would keep this chunk, uncounted.
            if upload.is_evicted:
                raise TimeoutError
            return bytes(upload.data)
        except TimeoutError as error:
            waited_s = asyncio.get_running_loop().time() - began_at
            problem = (
                f"The body had not arrived after {waited_s:.1f} s. The limit is "
                f"{BODY_TIMEOUT_S:g} s, or less while other uploads need the room."
            )
            raise ApiError(408, problem) from error
        except (web.RequestPayloadError, HttpProcessingError) as error:
            raise ApiError(400, "The body's encoding is broken.") from error
        finally:
            self._guard.leave(upload.evict)
            self._release(upload)

    def _add(self, upload: _Upload, chunk: bytes) -> None:
        before, size = len(upload.data), len(upload.data) + len(chunk)
        _check_size(size)
        upload.data += chunk
        if size <= SMALL_BODY_BYTES:
            return
        self._num_large_bytes += size - self._large.get(upload, 0)
        self._large[upload] = size
        # Only each further 64 KiB counts as progress, so a trickle of bytes cannot avoid eviction.
        if size // SMALL_BODY_BYTES > before // SMALL_BODY_BYTES:
            self._large.move_to_end(upload)
            self._guard.note_progress(upload.evict)
        while self._num_large_bytes > LARGE_BODIES_BYTES:
            if (stalled := next(iter(self._large))) is upload:
                problem = "The server holds too many large bodies. Try again shortly."
                raise ApiError(429, problem, code="queue_full")
            stalled.evict()
            self._release(stalled)

    def _release(self, upload: _Upload) -> None:
        self._num_large_bytes -= self._large.pop(upload, 0)
        upload.data.clear()


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(413, f"The body is larger than {MAX_BODY_BYTES >> 20} MiB.")
