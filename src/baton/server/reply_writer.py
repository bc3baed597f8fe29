"""Sends a reply of any size without holding the event loop."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from aiohttp import web

_BYTES_PER_TURN = 64 << 10
_COMMENT = b": keep-alive\n\n"


class ReplyWriter:
    """Yields to the event loop after every 64 KiB; aiohttp yields only when the socket is full.

    The pieces come from a lazy iterator, so this also bounds the encoding done between yields.
    An empty piece asks for a yield.
    """

    def __init__(self, request: web.Request, response: web.StreamResponse) -> None:
        self._request = request
        self._response = response
        self._num_bytes = 0  # since this writer last let other tasks run
        self._sent_at = asyncio.get_running_loop().time()
        self._turn = asyncio.Lock()  # A keep-alive comment must not split an event.

    @contextmanager
    def keeping_alive(self, interval_s: float) -> Iterator[None]:
        """Sends the headers, and then a comment, whenever nothing was sent for this long."""
        task = asyncio.create_task(self._keep_alive(interval_s))
        try:
            yield
        finally:
            task.cancel()

    async def write(self, pieces: Iterable[bytes]) -> None:
        async with self._turn:
            if rest := await self._send_full_turns(pieces):
                await self._send(rest)

    async def end(self, pieces: Iterable[bytes]) -> None:
        """Ends the reply. A reply under 64 KiB gets a Content-Length; a longer one is chunked."""
        rest = await self._send_full_turns(pieces)
        if not self._response.prepared:
            self._response.content_length = len(rest)
            await self._response.prepare(self._request)
        await self._response.write_eof(rest)

    async def _keep_alive(self, interval_s: float) -> None:
        now = asyncio.get_running_loop().time
        with suppress(ConnectionError):  # The request's handler sees the broken connection too.
            while interval_s:
                await asyncio.sleep(self._sent_at + interval_s - now())
                if now() >= self._sent_at + interval_s:
                    await self.write([_COMMENT])

    async def _send_full_turns(self, pieces: Iterable[bytes]) -> bytes:
        """Returns the bytes that are left to send."""
        unsent = []
        for piece in pieces:
            unsent.append(piece)
            self._num_bytes += len(piece)
            if self._num_bytes >= _BYTES_PER_TURN:
                await self._send(b"".join(unsent))
                await asyncio.sleep(0)
                unsent, self._num_bytes = [], 0
            elif not piece:
                await asyncio.sleep(0)
        return b"".join(unsent)

    async def _send(self, data: bytes) -> None:
        self._sent_at = asyncio.get_running_loop().time()
        if not self._response.prepared:
            await self._response.prepare(self._request)
        await self._response.write(data)
