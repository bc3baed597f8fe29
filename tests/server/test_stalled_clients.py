"""Clients that stall are bounded in time, number and bytes, and lock nobody out."""

import asyncio
import json
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import pytest

from baton.server import bodies, connections
from baton.system import raise_file_limit
from baton.transport import stall_guard
from baton.transport.frames import MAGIC
from tests.client import completion, eventually

HANG_S = 30  # It only turns a hang into a failure, and is shorter than the server's own limits.
HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"


def head(length, path="/v1/completions"):
    return f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {length}\r\n\r\n".encode()


class Raw:
    """A connection that sends exactly what it is told to."""

    def __init__(self):
        self.sock = socket.socket()
        self.sock.setblocking(False)

    async def send(self, data):
        with suppress(ConnectionError):
            await asyncio.get_running_loop().sock_sendall(self.sock, data)

    async def receive(self, until=None):
        """All that comes until the server closes the connection, or until it ends in `until`."""
        received = b""
        with suppress(ConnectionError):
            async with asyncio.timeout(HANG_S):
                while data := await asyncio.get_running_loop().sock_recv(self.sock, 1 << 16):
                    received += data
                    if until and received.endswith(until):
                        break
        return received

    @property
    def is_waiting(self):
        """True while the server has neither answered nor closed."""
        try:
            self.sock.recv(1, socket.MSG_PEEK)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


@pytest.fixture
def connect():
    raise_file_limit()
    opened = []

    async def connect(client, data=b""):
        opened.append(raw := Raw())
        address = ("127.0.0.1", urlsplit(client.url).port)
        await asyncio.get_running_loop().sock_connect(raw.sock, address)
        await raw.send(data)
        return raw

    yield connect
    for raw in opened:
        raw.sock.close()


@pytest.fixture(params=["gateway", "worker"])
def start(request, servers):
    async def start(**settings):
        worker = await servers.worker("decode", **settings)
        return await servers.gateway(worker, **settings) if request.param == "gateway" else worker

    return start


async def assert_serves(client):
    async with asyncio.timeout(HANG_S):
        assert await client.is_healthy()
        assert (await client.generate([5]))["finish_reason"] == "length"


async def at_most_waiting(count, raws):
    async def probe():
        return sum(raw.is_waiting for raw in raws) <= count

    await eventually(probe, HANG_S)


STALLS = {
    "silent": b"",
    "half a header": HEALTH[:-5],
    "one byte of a body": head(100) + b"{",
}


@pytest.mark.parametrize("sent", [*STALLS.values(), MAGIC[:1]], ids=[*STALLS, "half a greeting"])
async def test_1100_stalled_connections_lock_nobody_out(start, connect, sent):
    client = await start()
    for _ in range(1100):
        await connect(client, sent)
    await assert_serves(client)


@pytest.mark.parametrize("sent", STALLS.values(), ids=STALLS)
async def test_the_longest_stalled_connections_are_evicted_first(start, connect, monkeypatch, sent):
    monkeypatch.setattr(stall_guard, "MAX_WAITING", 8)
    client = await start()
    stalled = [await connect(client, sent) for _ in range(40)]
    await at_most_waiting(8, stalled)
    assert stalled[-1].is_waiting
    await assert_serves(client)


@pytest.mark.parametrize("num_sent", [0, 20, -1], ids=["first byte", "headers", "body"])
async def test_a_burst_of_healthy_clients_is_not_evicted(start, connect, monkeypatch, num_sent):
    monkeypatch.setattr(stall_guard, "MAX_WAITING", 8)
    client, body = await start(), json.dumps({"prompt": "a"}).encode()
    request = head(len(body), "/tokenize") + body
    burst = await asyncio.gather(*(connect(client, request[:num_sent]) for _ in range(40)))
    await asyncio.sleep(0.1)  # The server now waits for all forty at once.
    for raw in burst:
        await raw.send(request[num_sent:])
    for raw in burst:
        assert (await raw.receive(until=b"}")).startswith(b"HTTP/1.1 200")


async def test_a_flood_is_bounded_even_before_it_counts_as_stalled(start, connect, monkeypatch):
    monkeypatch.setattr(stall_guard, "MAX_WAITING", 8)
    monkeypatch.setattr(stall_guard, "MAX_IN_BURST", 16)
    monkeypatch.setattr(stall_guard, "STALLED_AFTER_S", 10 * HANG_S)
    client = await start()
    flood = [await connect(client, HEALTH[:-5]) for _ in range(40)]
    await at_most_waiting(16, flood)
    assert all(raw.is_waiting for raw in flood[-16:])


async def test_idle_connections_are_bounded_in_number(start, connect, monkeypatch):
    monkeypatch.setattr(stall_guard, "MAX_WAITING", 8)
    client, idle = await start(), []
    for _ in range(20):
        idle.append(await connect(client, HEALTH))
        await idle[-1].receive(until=b"}")
    await at_most_waiting(8, idle)
    assert idle[-1].is_waiting


async def test_half_a_header_times_out_but_idle_connections_and_streams_go_on(
    start, connect, monkeypatch
):
    monkeypatch.setattr(connections, "HEADERS_TIMEOUT_S", 2)
    client = await start()
    await client.post("/pause_generation", {"mode": "in_place"})
    stream = client.stream(completion([5]))
    await client.until(lambda workers: workers["decode-0"]["requests"]["waiting"])
    idle, reused = await connect(client, HEALTH), await connect(client, HEALTH)
    for raw in (idle, reused):
        await raw.receive(until=b"}")
    await reused.send(HEALTH[:-5])
    fresh = await connect(client, HEALTH[:-5])
    assert (await reused.receive(), await fresh.receive()) == (b"", b"")
    await client.post("/continue_generation")
    assert (await stream.finished()).ending == "length"
    await idle.send(HEALTH)
    assert (await idle.receive(until=b"}")).startswith(b"HTTP/1.1 ")


@pytest.mark.parametrize("before", [b"", b"\r\n\r\n"], ids=["plain", "after empty lines"])
async def test_headers_are_bounded_in_bytes(start, connect, before):
    client = await start()
    fields = [b"X-%d: %b\r\n" % (index, b"a" * 8000) for index in range(9)]
    allowed = await connect(client, before + HEALTH[:-2] + b"".join(fields[:8]) + b"\r\n")
    assert (await allowed.receive(until=b"}")).startswith(b"HTTP/1.1 200")
    endless = await connect(client, before + HEALTH[:-2] + b"".join(fields))
    assert (await endless.receive()).startswith(b"HTTP/1.1 431")


@pytest.mark.parametrize(
    "path", ["/v1/completions", "/tokenize", "/abort_request", "/v1/load_lora_adapter"]
)
async def test_stalled_large_uploads_give_way_to_other_bodies(servers, connect, monkeypatch, path):
    monkeypatch.setattr(bodies, "LARGE_BODIES_BYTES", 4 << 20)
    worker = await servers.worker("decode")
    small = json.dumps(completion([5])).encode()
    slow_and_small = await connect(worker, head(len(small)) + small[:-1])
    stalled = [await connect(worker, head(2 << 20, path) + b" " * (1 << 20)) for _ in range(12)]
    await at_most_waiting(4, stalled)
    assert (await stalled[0].receive(until=b"}}")).startswith(b"HTTP/1.1 408")
    for _ in range(3):  # Each of these needs most of the budget, so each must give it back.
        await worker.generate([5], padding="a" * (3 << 20))
    await slow_and_small.send(small[-1:])
    assert (await slow_and_small.receive(until=b"}}}")).startswith(b"HTTP/1.1 200")


async def test_the_request_timeout_covers_the_upload(start, connect):
    client = await start(request_timeout=0.5)
    for path in ("/v1/completions", "/tokenize", "/detokenize"):
        answer = await (await connect(client, head(100, path) + b"{")).receive(until=b"}}")
        assert answer.startswith(b"HTTP/1.1 504") and b"request timeout (0.5 s)" in answer


async def test_the_time_of_an_upload_counts_against_its_generation(servers, connect):
    worker = await servers.worker("decode", request_timeout=4)
    await worker.post("/pause_generation", {"mode": "in_place"})
    body = json.dumps(completion([5])).encode()
    early = await connect(worker, head(len(body)) + body[:-1])
    await asyncio.sleep(1)
    late = await connect(worker, head(len(body)) + body)
    await asyncio.sleep(1)
    await early.send(body[-1:])
    assert (await late.receive(until=b"}}")).startswith(b"HTTP/1.1 504")
    assert not early.is_waiting
