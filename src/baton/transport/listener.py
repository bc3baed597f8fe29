"""Binds ports, and splits a worker's one port between HTTP clients, links and readers of KV."""

import asyncio
import errno
import ipaddress
import logging
import socket
from collections.abc import Awaitable, Callable
from urllib.parse import urlsplit

from baton.errors import SetupError
from baton.transport.frames import MAGIC, PAGES_MAGIC
from baton.transport.stall_guard import StallGuard

log = logging.getLogger(__name__)

BACKLOG = 4096
DNS_PREFIX = "dns+"
_FIRST_BYTE_TIMEOUT_S = 60.0

Handler = Callable[[socket.socket], Awaitable[object]]


def bind(host: str, port: int) -> socket.socket:
    """A socket that owns the port, and refuses connections until it is told to listen."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        sock = socket.socket(family)
    except (OSError, UnicodeError) as error:
        raise SetupError(f"Cannot listen on --host {host}: {error}.") from error
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind(address)
    except OSError as error:
        sock.close()
        raise _explain(error, host, port) from error
    return sock


def bind_or_any(host: str, preferred_port: int) -> socket.socket:
    try:
        return bind(host, preferred_port)
    except SetupError:
        return bind(host, 0)


def listen(sock: socket.socket) -> None:
    try:
        sock.listen(BACKLOG)
    except OSError as error:  # Two processes can bind one port, until the first of them listens.
        raise _explain(error, *sock.getsockname()[:2]) from error
    sock.setblocking(False)


def _explain(error: OSError, host: str, port: int) -> SetupError:
    if error.errno == errno.EADDRINUSE:
        return SetupError(f"Port {port} on {host} is already in use. Choose another with --port.")
    return SetupError(f"Cannot listen on {host}, port {port}: {error.strerror}.")


def is_loopback(sock: socket.socket) -> bool:
    return ipaddress.ip_address(sock.getsockname()[0]).is_loopback


def url_of(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = socket.gethostname()
    return format_url(host, port)


def parse_url(text: str) -> str:
    """The one spelling of a server's address. Raises ValueError."""
    try:
        url = urlsplit(text if "//" in text else f"http://{text}")
        host, port = url.hostname, url.port
        is_name = host and host.encode("idna") and " " not in host
        if url.scheme == "http" and host and is_name and not url.path.strip("/"):
            return format_url(host, port or 80)
    except ValueError:
        pass
    raise ValueError(f"{text!r} is not an address like http://HOST:PORT.")


def parse_url_or_name(text: str) -> str:
    """Also takes `dns+http://NAME:PORT`, which stands for every address of that name."""
    prefix = DNS_PREFIX if text.lower().startswith(DNS_PREFIX) else ""
    return prefix + parse_url(text[len(prefix) :])


def format_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def split_port(
    sock: socket.socket,
    on_http: Handler,
    on_peer: Handler,
    on_reader: Callable[[socket.socket], None] = socket.socket.close,
) -> None:
    """Accept for ever, and sort each connection by its first byte.

    `on_peer` returns when its connection ends, and it limits the time for a greeting.
    """
    loop, silent = asyncio.get_running_loop(), StallGuard(_FIRST_BYTE_TIMEOUT_S)
    peer_slots = asyncio.Semaphore(silent.capacity)

    async def sort(connection: socket.socket) -> None:
        try:
            first = await _peek(connection, silent)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if first == PAGES_MAGIC:
                on_reader(connection)
            elif first and first != MAGIC[:1]:
                await on_http(connection)
            elif first and not peer_slots.locked():
                async with peer_slots:
                    await on_peer(connection)
            else:
                connection.close()
        except OSError:  # It was reset, or said nothing in time.
            connection.close()
        except Exception:  # Otherwise the task group would end, and the port would accept no more.
            log.exception("Internal error while accepting a connection")
            connection.close()

    async with asyncio.TaskGroup() as tasks:
        while True:
            try:
                connection, _ = await loop.sock_accept(sock)
            except OSError:  # Out of descriptors. Callers wait in the backlog meanwhile.
                await asyncio.sleep(0.1)
            else:
                tasks.create_task(sort(connection))
                await asyncio.sleep(0)  # Each connection is counted before the next is accepted.


async def _peek(connection: socket.socket, guard: StallGuard) -> bytes:
    """Raises BlockingIOError if the guard evicts the connection before its first byte."""
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), woken.set)
    guard.enter(woken.set)
    try:
        await woken.wait()
    finally:
        guard.leave(woken.set)
        loop.remove_reader(connection.fileno())
    return connection.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
