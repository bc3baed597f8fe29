"""Keeps a stdout or stderr that is unread or closed from stopping a process.

A write to a full pipe blocks. A server therefore replaces both streams with a bounded queue, which
a thread writes out. That covers every logger, warning and `print` in Python, but not what native
code writes to the descriptors itself.
"""

import atexit
import io
import os
import select
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

MAX_QUEUED_BYTES = 1 << 20

_PATIENCE_S = 2.0  # At exit, a reader that takes nothing for this long counts as gone.
_MAX_FLUSH_S = 10.0

_queues: list["_Queue"] = []


def replace_closed_streams() -> None:
    """Otherwise the next socket would get the free descriptor, and the log would go into it."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
    os.close(fd)
    sys.stdout = sys.stdout or os.fdopen(1, "w", closefd=False)
    sys.stderr = sys.stderr or os.fdopen(2, "w", closefd=False)


def queue_writes(format_notice: Callable[[str], str]) -> None:
    """From now on, no write to sys.stdout or sys.stderr blocks or fails."""
    if _queues:
        return
    replace_closed_streams()
    flush()
    # Where both streams lead to one place, one queue keeps their lines in order.
    _queues.extend(
        _Queue(fd, format_notice) for fd in ([2] if os.path.sameopenfile(1, 2) else [1, 2])
    )
    sys.stdout, sys.stderr = (
        io.TextIOWrapper(queue, sys.stderr.encoding, "backslashreplace", line_buffering=True)
        for queue in (_queues[0], _queues[-1])
    )
    atexit.register(flush)


def flush() -> None:
    """Writes out what is buffered or queued, for as long as somebody reads it."""
    for fd, stream in ((1, sys.stdout), (2, sys.stderr)):
        try:
            if stream:
                stream.flush()
        except OSError:  # Python would try again as it exits, and print the error.
            os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
    give_up_at = time.monotonic() + _MAX_FLUSH_S
    for queue in reversed(_queues):
        queue.wait_until_written(give_up_at)


def flush_and_exit(status: int) -> NoReturn:
    """Exits without waiting for other threads."""
    try:
        flush()
    finally:
        os._exit(status)


class _Queue(io.RawIOBase):
    """A full queue drops its oldest lines, because the last ones may say why a process ended."""

    name = "<queued output>"

    def __init__(self, fd: int, format_notice: Callable[[str], str]) -> None:
        self._fd = fd
        self._format_notice = format_notice
        self._writes: deque[bytes] = deque()
        self._num_bytes = 0
        self._num_dropped_lines = 0
        self._is_writing = False
        self._written_at = 0.0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_for_ever, name="output", daemon=True).start()

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Stays open, because stdout and stderr may share the queue."""

    def write(self, data: Any) -> int:
        with self._changed:
            self._writes.append(bytes(data))
            self._num_bytes += len(data)
            while self._num_bytes > MAX_QUEUED_BYTES:
                self._num_dropped_lines += self._take().count(b"\n")
            self._changed.notify_all()
        return len(data)

    def wait_until_written(self, give_up_at: float) -> None:
        began_at = time.monotonic()
        with self._changed:
            while self._writes or self._is_writing:
                until = min(give_up_at, max(began_at, self._written_at) + _PATIENCE_S)
                if (wait_s := until - time.monotonic()) <= 0:
                    return
                self._changed.wait(wait_s)

    def _take(self) -> bytes:
        self._num_bytes -= len(self._writes[0])
        return self._writes.popleft()

    def _write_for_ever(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._writes)
                self._is_writing = True
                num_dropped, self._num_dropped_lines = self._num_dropped_lines, 0
                data = self._take()
                # Up to this size, a write does not mix with those of the other processes.
                while self._writes and len(data) + len(self._writes[0]) <= select.PIPE_BUF:
                    data += self._take()
            with suppress(OSError):  # The reader has closed its end, or the disk is full.
                if num_dropped:
                    notice = f"{num_dropped:,} lines were dropped because nobody read them in time."
                    self._write_all(f"{self._format_notice(notice)}\n".encode())
                self._write_all(data)

    def _write_all(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._fd, data) :]
                self._written_at = time.monotonic()
            except BlockingIOError:  # Another process has made the descriptor non-blocking.
                select.select([], [self._fd], [])
