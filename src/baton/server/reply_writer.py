"""Sends a reply of any size without holding the event loop."""

import asyncio
from collections.abc import Iterable

from aiohttp import web

_BYTES_PER_TURN = 64 << 10


class ReplyWriter:
    """Yields to the event loop after every 64 KiB; aiohttp yields only when the socket is full.

    The pieces come from a lazy iterator, so this also bounds the encoding done between yields.
    """

    def __init__(self, request: web.Request, response: web.StreamResponse) -> None:
        self._request = request
        self._response = response
        self._num_bytes = 0  # since this writer last let other tasks run

    async def write(self, pieces: Iterable[bytes]) -> None:
        if rest := await self._send_full_turns(pieces):
            await self._send(rest)

    async def end(self, pieces: Iterable[bytes]) -> None:
        """Ends the reply. A reply under 64 KiB gets a Content-Length; a longer one is chunked."""
        rest = await self._send_full_turns(pieces)
        if not self._response.prepared:
            self._response.content_length = len(rest)
            await self._response.prepare(self._request)
        await self._response.write_eof(rest)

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
        return b"".join(unsent)

    async def _send(self, data: bytes) -> None:
        if not self._response.prepared:
            await self._response.prepare(self._request)
        await self._response.write(data)
