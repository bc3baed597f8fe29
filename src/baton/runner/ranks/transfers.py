"""Gives the engine's transfer effects to every rank, so that each reads its own share of the KV."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

from baton.core.protocol.events import ReadDone, Transfer
from baton.runner.ranks import messages


class RankTransfers:
    """A broken connection is ignored here. The group's monitor sees it too, and ends the worker."""

    def __init__(self, followers: list[Connection], on_done: Callable[[ReadDone], None]) -> None:
        """`on_done` is called from any thread, once a read has ended on all ranks."""
        self._followers = followers
        self._on_done = on_done
        self._reports: dict[int, list[ReadDone]] = {}  # by the id of the read
        self._lock = threading.Lock()
        self._sending = ThreadPoolExecutor(1, "transfers")  # A frozen rank would block the loop.
        for connection in followers:
            threading.Thread(target=self._listen, args=[connection], daemon=True).start()

    def forward(self, effect: Transfer) -> None:
        for connection in self._followers:
            self._sending.submit(messages.send, connection, effect)

    def note_done(self, done: ReadDone) -> None:
        """One rank has ended its share of a read. Rank 0 reports here too."""
        with self._lock:
            reports = self._reports.setdefault(done.id, [])
            reports.append(done)
            if len(reports) <= len(self._followers):
                return
            del self._reports[done.id]
        self._on_done(next((report for report in reports if report.problem), done))

    def _listen(self, connection: Connection) -> None:
        with contextlib.suppress(OSError, EOFError):
            while isinstance(done := messages.receive(connection), ReadDone):
                self.note_done(done)
