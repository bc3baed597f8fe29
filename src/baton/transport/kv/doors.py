"""Accepts the connections of the peers that read KV from a rank."""

import contextlib
import ipaddress
import socket
import threading
import time
from collections.abc import Callable

from baton.transport.listener import BACKLOG, bind

Serve = Callable[[socket.socket], None]


class Door:
    """Rank 0 shares the worker's port, whose listener passes each reader's socket to `admit`."""

    def __init__(self, bound_host: str) -> None:
        self.is_loopback = ipaddress.ip_address(bound_host).is_loopback
        self._serve: Serve = socket.socket.close

    def open(self, serve: Serve) -> tuple[str | None, int | None]:
        """Returns the host and the port to dial, each None if it is that of the worker's URL."""
        self._serve = serve
        return None, None

    def admit(self, sock: socket.socket) -> None:
        self._serve(sock)


class OwnDoor(Door):
    """Each rank but the first listens on a free port, for as long as its process lives."""

    def __init__(self, worker_host: str, rank_host: str) -> None:
        """A rank that reaches rank 0 over loopback is on its machine, and binds the same host."""
        self._host = None if ipaddress.ip_address(rank_host).is_loopback else rank_host
        self._bound_host = self._host or worker_host
        super().__init__(self._bound_host)

    def open(self, serve: Serve) -> tuple[str | None, int | None]:
        super().open(serve)
        listener = bind(self._bound_host, 0)
        listener.listen(BACKLOG)
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()
        return self._host, listener.getsockname()[1]

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with contextlib.suppress(OSError):
                self.admit(listener.accept()[0])
                continue
            time.sleep(0.1)  # Out of descriptors. Callers wait in the backlog meanwhile.
