"""A link whose messages go over TCP, and whose KV the receiver reads through NIXL."""

import asyncio
import socket

import msgspec
import numpy as np
import xxhash
from msgspec import Struct

from baton.core.protocol.messages import Chunk, Hello, Message
from baton.transport.frames import LinkError
from baton.transport.link import OnEvent, TcpLink
from baton.transport.nixl_agent import NixlAgent
from baton.transport.repeats import Repeat


class Offer(Struct, frozen=True, tag=True):
    """The chunk is at this address until it is taken, or the link closes."""

    chunk: Chunk
    agent: bytes  # the metadata of the sender's NIXL agent
    address: int
    size: int
    checksum: int


class Taken(Struct, frozen=True, tag=True):
    pass


class NixlLink(TcpLink):
    """Only one chunk is on offer at a time, so chunks arrive in order.

    The sender reuses its buffer as soon as the link closes, and the receiver may not know that yet.
    The receiver therefore checks what it has read against the checksum in the offer.
    """

    _decoder = msgspec.msgpack.Decoder(list[Message | Repeat | Offer | Taken])

    def __init__(
        self, agent: NixlAgent, name: str, hello: Hello, secret: str, on_event: OnEvent
    ) -> None:
        super().__init__(name, hello, secret, on_event)
        self._agent = agent
        self._turn = asyncio.Lock()
        self._taken: asyncio.Future[None] | None = None
        self._taking: asyncio.Task[None] | None = None
        self._peer_agent: bytes | None = None
        self._has_ended = False

    async def send_kv(self, chunk: Chunk, payload: memoryview) -> None:
        async with self._turn:
            buffer = await self._agent.to_offer.get()
            try:
                if self._has_ended:
                    return
                buffer[: len(payload)] = np.frombuffer(payload, np.uint8)
                checksum, address = xxhash.xxh3_64_intdigest(payload), buffer.ctypes.data
                self._taken = asyncio.get_running_loop().create_future()
                self._write(Offer(chunk, self._agent.metadata, address, len(payload), checksum))
                await self._agent.serve_until(self._taken)
            finally:
                self._agent.to_offer.put_nowait(buffer)

    async def _run(self, sock: socket.socket | None) -> None:
        try:
            await super()._run(sock)
        finally:
            self._has_ended = True
            self._end_offer()
            if self._taking:
                self._taking.cancel()
            if self._peer_agent is not None:
                self._agent.release(self._peer_agent)

    def _receive(self, message: Message | Offer | Taken, payload: memoryview) -> None:
        match message:
            case Taken():
                self._end_offer()
            case Offer() if self._taking or not 0 < message.size <= self._agent.buffer_bytes:
                self._fail("it made an offer of KV that breaks the protocol")
            case Offer():
                if self._peer_agent is None:
                    self._peer_agent = message.agent
                    self._agent.hold(message.agent)
                self._taking = asyncio.create_task(self._take(message))
            case _:
                super()._receive(message, payload)

    async def _take(self, offer: Offer) -> None:
        timeout_s = self._hello.peer_timeout_s
        try:
            async with asyncio.timeout(timeout_s):  # NIXL can hang while heartbeats still pass.
                kv = await self._agent.read(offer.agent, offer.address, offer.size)
            if xxhash.xxh3_64_intdigest(kv) != offer.checksum:
                raise LinkError("the KV that NIXL read is not what it offered")
        except TimeoutError:
            self._fail(f"a read through NIXL has not ended in {timeout_s:g} s")
        except LinkError as error:
            self._fail(str(error))
        else:
            self._taking = None
            self._write(Taken())
            super()._receive(offer.chunk, kv)

    def _end_offer(self) -> None:
        if self._taken and not self._taken.done():
            self._taken.set_result(None)
