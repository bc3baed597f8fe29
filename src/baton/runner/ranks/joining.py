"""How a follower connects to rank 0. Both ends prove that they hold the group's key."""

import contextlib
import secrets
import socket
import struct
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import NamedTuple

from baton.runner.ranks import messages
from baton.runner.ranks.messages import Joining, Purpose, RankArgs

_POLL_S = 0.05
_GREETING_S = 10  # A caller that says nothing, such as a port scan, must not hold up the ranks.


class Channels(NamedTuple):
    """The two connections between rank 0 and one follower."""

    steps: Connection
    calls: Connection


def join(args: RankArgs) -> tuple[Channels, str]:
    """A follower's connections to rank 0, and the address at which its machine can be reached."""

    def dial(purpose: Purpose) -> tuple[Connection, str]:
        sock = socket.create_connection((args.host, args.port))
        own_address, connection = sock.getsockname()[0], _wrap(sock)
        answer_challenge(connection, args.key)
        deliver_challenge(connection, args.key)
        messages.send(connection, Joining(args.rank, purpose))
        return connection, own_address

    steps, own_address = dial("steps")
    calls, _ = dial("calls")
    return Channels(steps, calls), own_address


class RankListener:
    """Rank 0's control port, which is open only while the followers join."""

    def __init__(self, address: str) -> None:
        self.key = secrets.token_bytes(32)
        self._sock = socket.create_server((address, 0), backlog=2048)
        self._sock.settimeout(_POLL_S)
        self.host, self.port = self._sock.getsockname()

    def accept_all(self, ranks: range, check: Callable[[], None]) -> list[Channels]:
        """Wait until these ranks have joined. `check` is called often, and raises to give up."""
        joined: dict[Joining, Connection] = {}
        while len(joined) < len(ranks) * len(Channels._fields):
            with contextlib.suppress(OSError, EOFError, AuthenticationError):
                joining, connection = self._accept()
                joined[joining] = connection
            check()
        return [Channels(joined[Joining(r, "steps")], joined[Joining(r, "calls")]) for r in ranks]

    def close(self) -> None:
        self._sock.close()

    def _accept(self) -> tuple[Joining, Connection]:
        with self._sock.accept()[0] as sock:
            connection = _wrap(sock.dup())
            _limit_reads(sock, _GREETING_S)
            deliver_challenge(connection, self.key)
            answer_challenge(connection, self.key)
            joining = messages.receive(connection)
            assert isinstance(joining, Joining)
            _limit_reads(sock, 0)
        return joining, connection


def _wrap(sock: socket.socket) -> Connection:
    """Use only the connection's methods for bytes. The others would pickle."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setblocking(True)
    return Connection(sock.detach())


def _limit_reads(sock: socket.socket, timeout_s: int) -> None:
    """0 lifts the limit. A `Connection` reads the descriptor, so `settimeout` would not do."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", timeout_s, 0))
