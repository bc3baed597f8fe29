"""Length-prefixed, checksummed frames on a TCP connection."""

import asyncio
import os
import struct
from collections.abc import Callable
from typing import cast

import xxhash

MAGIC = b"\xbaTON"
"""No HTTP request begins with this byte, so peers and clients can share a port."""

PAGES_MAGIC = b"\xbb"
"""The first byte on a connection for pages of KV, which uses that port too."""

MAX_FRAME_BYTES = 256 << 20
_MAX_HANDSHAKE_BYTES = 64 << 10
# The header and the checksum never change, so that any two versions can name their mismatch.
_HEADER = struct.Struct("<4sI4xQ")  # magic, length, checksum

OnFrame = Callable[[memoryview], None]


class LinkError(Exception):
    """The connection is of no more use. The message completes "No link to PEER: ..."."""


def describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return "it closed the connection" if isinstance(error, EOFError) else str(error)


def encode_frame(body: bytes) -> bytes:
    return _HEADER.pack(MAGIC, len(body), _checksum(body)) + body


def _checksum(body: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(b"", seed=xxhash.xxh3_64_intdigest(body))


class Frames(asyncio.BufferedProtocol):
    """During the handshake, `read` takes small frames one by one.

    After `start`, a callback does.
    """

    def __init__(self) -> None:
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._header = memoryview(bytearray(_HEADER.size))
        self._buffer = self._header
        self._num_filled = 0
        self._on_frame: OnFrame | None = None
        self._on_writable: Callable[[], None] = lambda: None
        self._handshake: asyncio.Queue[memoryview | None] = asyncio.Queue()
        self.is_writable = True  # False while the socket's buffers are full

    async def read(self) -> memoryview:
        if self._handshake.empty() and not self.closed.done():
            self._transport.resume_reading()
        if (body := await self._handshake.get()) is None:
            raise LinkError(self.closed.result())
        return body

    def start(self, on_frame: OnFrame, on_writable: Callable[[], None]) -> None:
        self._on_frame, self._on_writable = on_frame, on_writable
        if not self.closed.done():
            self._transport.resume_reading()

    def write(self, body: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.write(encode_frame(body))

    def close(self, problem: str) -> None:
        if not self.closed.done():
            self.closed.set_result(problem)
            self._handshake.put_nowait(None)
            # A graceful close would wait for ever on a peer that has stopped reading.
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("it closed the connection")

    def pause_writing(self) -> None:
        self.is_writable = False

    def resume_writing(self) -> None:
        self.is_writable = True
        asyncio.get_running_loop().call_soon(self._on_writable)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._num_filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._num_filled += nbytes
        if self._num_filled < len(self._buffer) or self.closed.done():
            return
        body, self._buffer, self._num_filled = self._buffer, self._header, 0
        magic, size, checksum = _HEADER.unpack(self._header)
        if body is self._header:
            self._expect(magic, size)
        elif _checksum(body) != checksum:
            self.close("it sent a corrupt frame")
        elif self._on_frame:
            self._on_frame(body)
        else:
            self._transport.pause_reading()
            self._handshake.put_nowait(body)

    def _expect(self, magic: bytes, size: int) -> None:
        if magic != MAGIC:
            self.close("it does not speak Baton's protocol")
        elif not 0 < size <= (MAX_FRAME_BYTES if self._on_frame else _MAX_HANDSHAKE_BYTES):
            self.close(f"it announced a frame of {size:,} bytes")
        else:
            self._buffer = memoryview(bytearray(size))
