"""Connections that a thread blocks on: between a worker's ranks, and for pages of KV."""

import os
import socket
import struct
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge


def wrap(sock: socket.socket) -> Connection:
    """A second handle on the socket, for `send_bytes` and `recv_bytes`. Its `send` would pickle."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setblocking(True)
    return Connection(os.dup(sock.fileno()))


def authenticate(connection: Connection, key: bytes, *, dialed: bool) -> None:
    """Both ends prove that they hold `key`, the one that dialed first."""
    steps = [answer_challenge, deliver_challenge]
    for step in steps if dialed else reversed(steps):
        step(connection, key)


def limit_waits(sock: socket.socket, timeout_s: float) -> None:
    """Sets the socket's timeouts; 0 means none. A `Connection` would bypass `settimeout`."""
    timeval = struct.pack("ll", *divmod(round(timeout_s * 1e6), 10**6))
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        sock.setsockopt(socket.SOL_SOCKET, option, timeval)
