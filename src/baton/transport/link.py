"""An ordered stream of messages between two authenticated peers."""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Callable
from urllib.parse import urlsplit

import msgspec

from baton.core.protocol.events import LinkDown, LinkUp, Received
from baton.core.protocol.messages import Hello, Message, Submit
from baton.transport.frames import Frames, LinkError, describe_error
from baton.transport.handshake import shake_hands
from baton.transport.repeats import Repeat, Repeats

log = logging.getLogger(__name__)

OnEvent = Callable[[LinkUp | LinkDown | Received], None]

_FRAME_BYTES = 256 << 10  # Frames of messages stay about this small, so each decodes quickly.
_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(list[Message | Repeat])


class TcpLink:
    """Reports `LinkUp`, then messages, then `LinkDown`, and nothing at all once closed."""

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
            problem = describe_error(error) or "it did not finish its greeting"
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

    def _deliver(self, body: memoryview) -> None:
        assert self._frames is not None
        try:
            messages = _decoder.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self._frames.close(f"it sent a malformed message ({error})")
            return
        for message in messages:
            whole = self._received.restore(message) if isinstance(message, Repeat) else message
            self._on_event(Received(self._name, whole))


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
