"""How a follower connects to rank 0. Both ends prove that they hold the group's key."""

import contextlib
import secrets
import socket
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection
from typing import NamedTuple, get_args

from baton.runner.ranks import messages
from baton.runner.ranks.messages import Joining, Purpose, RankArgs
from baton.transport.blocking import authenticate, limit_waits, wrap

_POLL_S = 0.05
_GREETING_S = 10  # A caller that says nothing, such as a port scan, must not hold up the ranks.


class Channels(NamedTuple):
    """The connections between rank 0 and one follower."""

    steps: Connection
    calls: Connection
    transfers: Connection


def join(args: RankArgs) -> tuple[Channels, str]:
    """A follower's connections to rank 0, and the address at which its machine can be reached."""

    def dial(purpose: Purpose) -> tuple[Connection, str]:
        with socket.create_connection((args.host, args.port)) as sock:
            own_address, connection = sock.getsockname()[0], wrap(sock)
        authenticate(connection, args.key, dialed=True)
        messages.send(connection, Joining(args.rank, purpose))
        return connection, own_address

    connections, own_addresses = zip(*map(dial, get_args(Purpose)), strict=True)
    return Channels(*connections), own_addresses[0]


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
        return [Channels(*(joined[Joining(r, p)] for p in get_args(Purpose))) for r in ranks]

    def close(self) -> None:
        self._sock.close()

    def _accept(self) -> tuple[Joining, Connection]:
        with self._sock.accept()[0] as sock:
            connection = wrap(sock)
            limit_waits(sock, _GREETING_S)
            authenticate(connection, self.key, dialed=False)
            joining = messages.receive(connection)
            assert isinstance(joining, Joining)
            limit_waits(sock, 0)
        return joining, connection
