"""An ordered stream of messages between two authenticated peers."""

import asyncio
import logging
import os
import socket
from collections import deque
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import msgspec

from baton.core.protocol.events import LinkDown, LinkUp, Received
from baton.core.protocol.messages import Chunk, Hello, Message, Submit
from baton.transport.frames import Frames, LinkError
from baton.transport.handshake import shake_hands
from baton.transport.repeats import Repeat, Repeats

log = logging.getLogger(__name__)

OnEvent = Callable[[LinkUp | LinkDown | Received], None]

_FRAME_BYTES = 256 << 10  # Frames of messages stay about this small, so each decodes quickly.
_encoder = msgspec.msgpack.Encoder()


class TcpLink:
    """Reports `LinkUp`, then messages, then `LinkDown`, and nothing at all once closed."""

    _decoder: msgspec.msgpack.Decoder[list[Any]] = msgspec.msgpack.Decoder(list[Message | Repeat])

    def __init__(self, name: str, hello: Hello, secret: str, on_event: OnEvent) -> None:
        self._name = name
        self._hello = hello
        self._secret = secret
        self._on_event = on_event
        self._frames: Frames | None = None  # once authenticated
        self._unsent: deque[Message] = deque()
        self._sent, self._received = Repeats(), Repeats()

    def dial(self) -> None:
        self._task = asyncio.create_task(self._run(None))

    def accept(self, sock: socket.socket) -> asyncio.Task[None]:
        self._task = asyncio.create_task(self._run(sock))
        return self._task

    def send(self, message: Message) -> None:
        self._unsent.append(message)

    def flush(self) -> None:
        """Write what fits in the socket's buffers. The rest follows as the peer reads.

        A burst is therefore no reason to close a link. A peer that has stopped reading has also
        stopped its heartbeats, so the core closes its link within the peer timeout.
        """
        while self._frames and self._frames.is_writable and self._unsent:
            encoded, size = [], 0
            while self._unsent and size < _FRAME_BYTES:
                message = self._unsent.popleft()
                short = self._sent.shorten(message) if isinstance(message, Submit) else message
                encoded.append(data := _encoder.encode(short))
                size += len(data)
            self._frames.write(_encoder.encode([msgspec.Raw(data) for data in encoded]))

    async def send_kv(self, chunk: Chunk, payload: memoryview) -> None:
        """Buffer only one chunk at a time, so that heartbeats do not queue behind much KV."""
        if self._frames:
            await self._frames.drain()
            self._write(chunk, payload)
            await self._frames.drain()

    def close(self) -> None:
        self._on_event = lambda event: None
        self._task.cancel()

    async def _run(self, sock: socket.socket | None) -> None:
        frames = None
        try:
            frames = await self._connect(sock)
            # The core times out our own dials. It learns of a caller only after this handshake.
            async with asyncio.timeout(self._hello.peer_timeout_s if sock else None):
                peer = await shake_hands(frames, self._hello, self._secret, dialed=sock is None)
            self._frames = frames
            self._on_event(LinkUp(self._name, peer))
            self.flush()
            frames.start(self._deliver, self.flush)
            problem = await asyncio.shield(frames.closed)
        except (LinkError, OSError) as error:
            problem = _describe(error)
        finally:
            if frames:
                frames.close("closed")
        if sock and not self._frames:
            log.debug(f"Refused a peer: {problem}.")  # The end that dialed logs a warning.
        else:
            self._on_event(LinkDown(self._name, problem))

    async def _connect(self, sock: socket.socket | None) -> Frames:
        loop = asyncio.get_running_loop()
        if sock:
            return (await loop.connect_accepted_socket(Frames, sock))[1]
        url = urlsplit(self._name)
        return (await loop.create_connection(Frames, url.hostname or "", url.port or 80))[1]

    def _deliver(self, body: memoryview, payload: memoryview) -> None:
        try:
            messages = self._decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self._fail(f"it sent a malformed message ({error})")
            return
        for message in messages:
            is_short = isinstance(message, Repeat)
            self._receive(self._received.restore(message) if is_short else message, payload)

    def _receive(self, message: Message, payload: memoryview) -> None:
        self._on_event(Received(self._name, message, payload))

    def _write(self, message: object, payload: memoryview | bytes = b"") -> None:
        assert self._frames is not None
        self._frames.write(_encoder.encode([message]), payload)

    def _fail(self, problem: str) -> None:
        assert self._frames is not None
        self._frames.close(problem)


NewLink = Callable[[str, Hello, str, OnEvent], TcpLink]
"""The constructor of `TcpLink`, or of a subclass that moves KV in another way."""


class MemoryLink:
    """Joins a worker's own front end to its engine."""

    def __init__(self, name: str, on_event: OnEvent) -> None:
        self._name = name
        self._on_event: OnEvent | None = on_event
        self._other = self

    def join(self, other: "MemoryLink", hello: Hello, other_hello: Hello) -> None:
        self._other, other._other = other, self
        self._post(LinkUp(self._name, other_hello))
        other._post(LinkUp(other._name, hello))

    def send(self, message: Message) -> None:
        self._other._post(Received(self._other._name, message))

    def flush(self) -> None:
        """Messages are posted as they are sent."""

    def close(self) -> None:
        self._on_event = None
        self._other._post(LinkDown(self._other._name, "it closed the connection"))

    def _post(self, event: LinkUp | LinkDown | Received) -> None:
        asyncio.get_running_loop().call_soon(self._deliver, event)

    def _deliver(self, event: LinkUp | LinkDown | Received) -> None:
        if self._on_event:
            self._on_event(event)


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return str(error) or "it did not finish its greeting"
