"""Length-prefixed, checksummed frames on a TCP connection."""

import asyncio
import struct
from collections.abc import Callable
from typing import cast

import xxhash

MAGIC = b"\xbaTON"
"""No HTTP request begins with this byte, so peers and clients can share a port."""

MAX_FRAME_BYTES = 256 << 20
_MAX_HANDSHAKE_BYTES = 64 << 10
_HEADER = struct.Struct("<4sIIQ")  # magic, body length, payload length, checksum

Bytes = bytes | bytearray | memoryview
OnFrame = Callable[[memoryview, memoryview], None]


class LinkError(Exception):
    """The connection is of no more use. The message completes "No link to PEER: ..."."""


def encode_header(body: Bytes, payload: Bytes) -> bytes:
    return _HEADER.pack(MAGIC, len(body), len(payload), _checksum(body, payload))


def _checksum(body: Bytes, payload: Bytes) -> int:
    return xxhash.xxh3_64_intdigest(payload, seed=xxhash.xxh3_64_intdigest(body))


class Frames(asyncio.BufferedProtocol):
    """A frame is a header, a payload of raw bytes (first, so that it is aligned) and a body.

    Until `start`, frames are small and are taken one at a time, with `read`.
    """

    def __init__(self) -> None:
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._header = memoryview(bytearray(_HEADER.size))
        self._buffer = self._header
        self._num_filled = 0
        self._on_frame: OnFrame | None = None
        self._on_writable: Callable[[], None] = lambda: None
        self._handshake: asyncio.Queue[memoryview | None] = asyncio.Queue()
        self._writable = asyncio.Event()
        self._writable.set()

    @property
    def is_writable(self) -> bool:
        """False while the socket's buffers are full. Writers must then wait."""
        return self._writable.is_set()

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

    def write(self, body: Bytes, payload: Bytes = b"") -> None:
        if self._transport.is_closing():
            return
        header = encode_header(body, payload)
        self._transport.writelines([header, payload, body] if payload else [header + body])

    async def drain(self) -> None:
        """Wait until what was written has mostly left, or the connection has closed."""
        while not self._writable.is_set():  # Another waiter may have written first.
            await self._writable.wait()

    def close(self, problem: str) -> None:
        if not self.closed.done():
            self.closed.set_result(problem)
            self._handshake.put_nowait(None)
            self._writable.set()
            # A graceful close would wait for ever on a peer that has stopped reading.
            self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.close("it closed the connection")

    def pause_writing(self) -> None:
        if not self.closed.done():
            self._writable.clear()

    def resume_writing(self) -> None:
        asyncio.get_running_loop().call_soon(self._on_writable)  # Messages go out before more KV.
        self._writable.set()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer[self._num_filled :]

    def buffer_updated(self, nbytes: int) -> None:
        self._num_filled += nbytes
        if self._num_filled < len(self._buffer) or self.closed.done():
            return
        filled, self._buffer, self._num_filled = self._buffer, self._header, 0
        magic, body_size, payload_size, checksum = _HEADER.unpack(self._header)
        if filled is self._header:
            self._expect(magic, body_size + payload_size)
            return
        payload, body = filled[:payload_size], filled[payload_size:]
        if _checksum(body, payload) != checksum:
            self.close("it sent a corrupt frame")
        elif self._on_frame:
            self._on_frame(body, payload)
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
