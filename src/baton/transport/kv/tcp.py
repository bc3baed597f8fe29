"""Reads pages over TCP. The kernel copies them from the one pool and into the other.

A reader's thread has a connection to each rank that it reads from, apart from the link, so messages
never wait behind KV. The reader sends `PAGES_MAGIC`, and both ends prove that they hold the cluster
secret. Then each request names runs of bytes, and its reply is those bytes and their checksum.
"""

import contextlib
import hmac
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from urllib.parse import urlsplit

import msgspec
import xxhash
from msgspec import Struct
from torch import Tensor

from baton.kernels.copies import CopyStream, Runs
from baton.transport.blocking import authenticate, limit_waits, wrap
from baton.transport.frames import PAGES_MAGIC, LinkError, describe_error
from baton.transport.kv.doors import Door
from baton.transport.kv.pages import Layout, Spans

_BATCH_BYTES = 512 << 10  # A batch stays in the processor's cache between its hash and its copy.
_MAX_BUFFERS = 1024  # in one system call
_MAX_STRANGERS = 256  # Connections that have yet to authenticate take a thread each.
_IDLE_S = 60.0  # The server then closes a connection. A reader reuses one for half as long.
_BROKEN = (OSError, EOFError, AuthenticationError)


class _Access(Struct, frozen=True):
    nonce: bytes  # It is new at each start, so readers of an earlier process are refused.
    host: str | None  # None for the host of the worker's URL
    port: int | None  # None for the port of the worker's URL


class _Request(Struct, frozen=True, array_like=True):
    runs: Runs


class TcpTransport:
    reaches_gpus = False

    def __init__(
        self,
        memory: Tensor,
        stream: CopyStream,
        secret: str,
        timeout_s: float,
        door: Door,
    ) -> None:
        nonce = secrets.token_bytes(16)
        self._memory = memory.view(-1)
        self._stream = stream
        self._secret = secret.encode()
        self._key = hmac.digest(self._secret, nonce, "sha256")
        self._timeout_s = timeout_s
        self._strangers = _Sockets(_MAX_STRANGERS)
        self._sockets = _Sockets()
        self.access = msgspec.msgpack.encode(_Access(nonce, *door.open(self._admit)))

    def connect(self, url: str, access: bytes) -> "_Source":
        theirs, worker = msgspec.msgpack.decode(access, type=_Access), urlsplit(url)
        address = theirs.host or worker.hostname or "", theirs.port or worker.port or 80
        return _Source(address, hmac.digest(self._secret, theirs.nonce, "sha256"), self._timeout_s)

    def expect_reads(self) -> None:
        """TCP needs no polling, since each connection's thread blocks until a request comes."""

    def close(self) -> None:
        self._sockets.shut_down()

    def _admit(self, sock: socket.socket) -> None:
        try:
            threading.Thread(target=self._serve, args=[sock], name="pages", daemon=True).start()
        except RuntimeError:  # The process may start no more threads. The reader's read fails.
            sock.close()

    def _serve(self, sock: socket.socket) -> None:
        with (
            contextlib.suppress(*_BROKEN, msgspec.DecodeError),
            sock,
            self._sockets.using(sock),
            wrap(sock) as connection,
        ):
            with self._strangers.using(sock):
                limit_waits(sock, self._timeout_s)
                sock.recv(len(PAGES_MAGIC))
                authenticate(connection, self._key, dialed=False)
            limit_waits(sock, _IDLE_S)
            while True:
                request = msgspec.msgpack.decode(connection.recv_bytes(), type=_Request)
                connection.send_bytes(self._send_pages(sock, request))

    def _send_pages(self, sock: socket.socket, request: _Request) -> bytes:
        memory, runs = self._memory, request.runs
        if not all(0 <= start < start + length <= len(memory) for start, length in runs):
            raise ConnectionAbortedError
        if not memory.is_cpu:
            memory = self._stream.gather(memory, runs)
            runs = [(0, len(memory))]
        checksum = xxhash.xxh3_64()
        for batch in _cut_batches(memory, runs):
            for view in batch:
                checksum.update(view)
            _move_all(sock.sendmsg, batch)
        return checksum.digest()


class _Source:
    def __init__(self, address: tuple[str, int], key: bytes, timeout_s: float) -> None:
        self._address = address
        self._key = key
        self._timeout_s = timeout_s
        self._sockets = _Sockets()
        self._idle: list[tuple[socket.socket, float]] = []  # with the time of their last use
        self._lock = threading.Lock()

    def read(self, pool: Layout, spans: Spans, memory: Tensor) -> None:
        sock = None
        try:
            sock = self._take_idle() or self._dial()
            with self._sockets.using(sock), wrap(sock) as connection:
                connection.send_bytes(msgspec.msgpack.encode(_Request(spans.their_runs)))
                _receive_pages(sock, connection, memory, spans.our_runs)
                with self._lock:
                    if not self._sockets.is_shut_down:
                        self._idle.append((sock, time.monotonic()))
                        sock = None
        except _BROKEN as error:
            raise LinkError(describe_error(error)) from error
        finally:
            if sock:
                sock.close()

    def close(self) -> None:
        with self._lock:
            self._sockets.shut_down()
            while self._idle:
                self._idle.pop()[0].close()

    def _take_idle(self) -> socket.socket | None:
        with self._lock:
            while self._idle:
                sock, used_at = self._idle.pop(0)
                if time.monotonic() - used_at < _IDLE_S / 2:
                    return sock
                sock.close()
        return None

    def _dial(self) -> socket.socket:
        sock = socket.create_connection(self._address, self._timeout_s)
        with contextlib.ExitStack() as on_error:
            on_error.enter_context(sock)
            with self._sockets.using(sock), wrap(sock) as connection:
                sock.sendall(PAGES_MAGIC)
                authenticate(connection, self._key, dialed=True)
            on_error.pop_all()
        return sock


class _Sockets:
    """The sockets on which threads may be blocked, so that another thread can release them."""

    def __init__(self, capacity: int | None = None) -> None:
        """Beyond `capacity`, each new socket cuts off the oldest, so none can lock others out."""
        self.is_shut_down = False
        self._capacity = capacity
        self._in_use: list[socket.socket] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def using(self, sock: socket.socket) -> Iterator[None]:
        with self._lock:
            if self.is_shut_down:
                raise ConnectionAbortedError("it was cancelled")
            self._in_use.append(sock)
            if self._capacity and len(self._in_use) > self._capacity:
                _cut_off(self._in_use[-self._capacity - 1])
        try:
            yield
        finally:
            with self._lock:
                self._in_use.remove(sock)

    def shut_down(self) -> None:
        with self._lock:
            self.is_shut_down = True
            for sock in self._in_use:
                _cut_off(sock)


def _cut_off(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)


def _receive_pages(sock: socket.socket, connection: Connection, memory: Tensor, runs: Runs) -> None:
    checksum, receive = xxhash.xxh3_64(), partial(_receive_into, sock)
    for batch in _cut_batches(memory, runs):
        _move_all(receive, batch)
        for view in batch:
            checksum.update(view)
    if connection.recv_bytes(checksum.digest_size) != checksum.digest():
        raise LinkError("its checksum is wrong")


def _receive_into(sock: socket.socket, views: list[memoryview]) -> int:
    return sock.recvmsg_into(views, 0, socket.MSG_WAITALL)[0]


def _cut_batches(memory: Tensor, runs: Runs) -> Iterator[list[memoryview]]:
    """Views of these runs, in batches for one system call each."""
    data, num_free = memory.numpy().data, _BATCH_BYTES
    batch: list[memoryview] = []
    for start, length in runs:
        end = start + length
        while start < end:
            batch.append(data[start : min(end, start + num_free)])
            start, num_free = start + len(batch[-1]), num_free - len(batch[-1])
            if not num_free or len(batch) == _MAX_BUFFERS:
                yield batch
                batch, num_free = [], _BATCH_BYTES
    if batch:
        yield batch


def _move_all(move: Callable[[list[memoryview]], int], views: list[memoryview]) -> None:
    """`move` sends or receives some of the bytes, and returns how many."""
    num_left = sum(map(len, views))
    while num_left := num_left - (num_moved := move(views)):
        if not num_moved:
            raise EOFError
        while num_moved >= len(views[0]):
            num_moved, views = num_moved - len(views[0]), views[1:]
        views = [views[0][num_moved:], *views[1:]]
