import asyncio
import struct

import msgspec
import pytest

from baton.core.protocol.events import LinkDown, LinkUp
from baton.core.protocol.messages import Cancel, Generation, Hello, Labels, Submit
from baton.core.protocol.step import Sampling
from baton.transport import handshake
from baton.transport.frames import MAGIC, Frames, LinkError, encode_frame
from baton.transport.link import TcpLink
from baton.transport.listener import bind, listen, parse_url, split_port, url_of

HELLO = Hello(id="a", boot_id="1", pid=1, fingerprint={"weights": "x"}, peer_timeout_s=600)


class Listener:
    def __init__(self, sock):
        self.url, self.address = url_of(sock), sock.getsockname()
        self.events = asyncio.Queue()
        self.links = []

    async def accept(self, sock):
        self.links.append(TcpLink("caller", HELLO, "secret", self.events.put_nowait))
        await self.links[-1].accept(sock)

    async def connect(self, hello=HELLO, secret="secret"):
        loop = asyncio.get_running_loop()
        transport, frames = await loop.create_connection(Frames, *self.address)
        try:
            await handshake.shake_hands(frames, hello, secret, dialed=True)
        except LinkError:
            transport.abort()
            raise
        assert isinstance(await self.events.get(), LinkUp)
        return transport


@pytest.fixture
async def listener():
    async def refuse_http(sock):
        sock.close()

    with bind("127.0.0.1", 0) as sock:
        listen(sock)
        listener = Listener(sock)
        accepting = asyncio.create_task(split_port(sock, refuse_http, listener.accept))
        yield listener
        accepting.cancel()
        await asyncio.wait([accepting])


def frame(messages):
    return encode_frame(msgspec.msgpack.encode(messages))


async def test_messages_wait_for_the_handshake_and_arrive_in_order(listener):
    ours = asyncio.Queue()
    link = TcpLink(listener.url, HELLO, "secret", ours.put_nowait)
    link.dial()
    for id in range(600):
        link.send(Cancel(id))
    link.flush()
    assert await ours.get() == LinkUp(listener.url, HELLO)
    _, *cancels = [await listener.events.get() for _ in range(601)]
    assert [event.message.id for event in cancels] == list(range(600))
    link.close()
    assert isinstance(await listener.events.get(), LinkDown)
    assert ours.empty()


GOOD = frame([Cancel(1)])


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (GOOD[:22] + b"X" + GOOD[23:], "corrupt frame"),
        (GOOD[:-1] + b"\x05", "corrupt frame"),
        (GOOD[:-3], "closed the connection"),
        (GOOD[:-3] + GOOD, "corrupt frame"),
        (b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n", "does not speak"),
        (MAGIC + struct.pack("<IIQ", 2**32 - 1, 0, 0), "announced a frame of 4,294,967,295"),
        (MAGIC + bytes(16), "announced a frame of 0"),
        (frame([{"type": "Cancel", "id": "one"}]), "malformed message"),
    ],
)
async def test_a_bad_frame_ends_the_link_and_delivers_nothing(listener, data, problem):
    transport = await listener.connect()
    transport.write(data)
    transport.write_eof()
    event = await listener.events.get()
    assert isinstance(event, LinkDown)
    assert problem in event.problem
    transport.abort()


async def test_a_stranger_is_never_reported_to_the_core(listener):
    with pytest.raises(LinkError, match="cluster secrets differ"):
        await listener.connect(secret="guess")
    other = msgspec.structs.replace(HELLO, fingerprint={"weights": "y"})
    with pytest.raises(LinkError, match="weights is y here and x there"):
        await listener.connect(hello=other)
    for data in (frame([Cancel(1)]), MAGIC + struct.pack("<IIQ", 1 << 20, 0, 0)):
        reader, writer = await asyncio.open_connection(*listener.address)
        writer.write(data)
        await asyncio.wait([asyncio.create_task(read_to_end(reader))])
        writer.close()
    assert listener.events.empty()


async def read_to_end(reader):
    try:
        return await reader.read()
    except ConnectionResetError:
        return b""


async def test_another_protocol_version_is_named(listener, monkeypatch):
    transport, frames = await asyncio.get_running_loop().create_connection(
        Frames, *listener.address
    )
    monkeypatch.setattr(handshake, "PROTOCOL_VERSION", 99)
    shaking = asyncio.create_task(handshake.shake_hands(frames, HELLO, "secret", dialed=True))
    await asyncio.sleep(0)  # Our challenge has left, and the listener has not yet read it.
    monkeypatch.undo()
    with pytest.raises(LinkError, match="protocol version is 99 here and 7 there"):
        await shaking
    transport.abort()


def test_a_frame_is_what_the_first_release_sends_so_that_versions_can_be_compared():
    assert encode_frame(b"hello").hex() == "ba544f4e05000000000000001302c7c1f7e94a8668656c6c6f"


def submit(id, prompt, grammar, **fields):
    sampling = Sampling(grammar=grammar, choice=id, logit_bias=fields.pop("logit_bias", ()))
    generation = Generation(
        labels=Labels("r"), prompt=prompt, max_tokens=1, sampling=sampling, **fields
    )
    return Submit(id=id, generation=generation, output=[], age_s=0, queue_s=1, peers=())


async def deliver(listener, messages):
    """What arrives, and how many bytes that took."""
    ours, sizes = asyncio.Queue(), []
    link = TcpLink(listener.url, HELLO, "secret", ours.put_nowait)
    link.dial()
    await ours.get()
    write = link._frames.write
    link._frames.write = lambda body: sizes.append(len(body)) or write(body)
    for message in messages:
        link.send(message)
        link.flush()
    assert ours.empty()
    _, *events = [await listener.events.get() for _ in range(len(messages) + 1)]
    link.close()
    return [event.message for event in events], sum(sizes)


async def test_what_the_choices_of_a_request_share_crosses_the_link_once(listener):
    grammar, prompts = "g" * (256 << 10), [[id] * 2048 for id in range(8)]
    shared = {
        "salt": "s" * 1024,
        "stop_ids": frozenset(range(1024)),
        "logit_bias": ((5, 1.0),) * 999,
    }
    sent = [submit(id, prompts[id // 128], grammar, **shared) for id in range(1024)]
    sent += [submit(0, prompts[7], None), Cancel(1), submit(0, prompts[7], grammar, **shared)]
    received, num_bytes = await deliver(listener, sent)
    assert received == sent
    assert num_bytes < 2 << 20


async def test_a_burst_of_any_size_waits_for_the_socket_and_does_not_close_the_link(
    listener, monkeypatch
):
    monkeypatch.setattr("baton.transport.frames.MAX_FRAME_BYTES", 1 << 20)
    sent = [submit(id, [id], f"{id:<262144}") for id in range(200)]
    assert (await deliver(listener, sent))[0] == sent


def test_an_address_has_one_spelling():
    assert {parse_url(u) for u in ("Host:80", "http://host", "http://HOST:80/")} == {
        "http://host:80"
    }
    assert parse_url("[::1]:8001") == "http://[::1]:8001"
    for bad in ("", "https://host", "host:port", "http://host/v1", "host:99999", "a..b:1", "a b"):
        with pytest.raises(ValueError, match="is not an address"):
            parse_url(bad)


async def test_a_fault_in_one_connection_leaves_the_port_open():
    handled = asyncio.Queue()

    async def fail(connection):
        handled.put_nowait(connection)
        raise RuntimeError("a bug")

    with bind("127.0.0.1", 0) as sock:
        listen(sock)
        accepting = asyncio.create_task(split_port(sock, fail, fail))
        for _ in range(2):
            _, writer = await asyncio.open_connection(*sock.getsockname())
            writer.write(b"GET")
            assert (await handled.get()).fileno() == -1, "it was not closed"
            writer.close()
        assert not accepting.done()
        accepting.cancel()
        await asyncio.wait([accepting])
