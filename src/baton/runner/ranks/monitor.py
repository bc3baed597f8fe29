"""Watches a worker's followers from rank 0, and kills them all when one of them fails.

Workers and gateways watch each other with the core's `Links`, which runs on an event loop and
redials. Ranks have no use for either: a thread blocks on each follower's connection, and the first
loss is final.
"""

import contextlib
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing.connection import Connection

from baton.awake import awake_time
from baton.errors import SetupError
from baton.model.shards import Shard
from baton.runner.ranks import messages
from baton.runner.ranks.hosts import RankProcess
from baton.runner.ranks.messages import Failed, Loaded, RankHeartbeat

_POLL_S = 0.05
_CAUSE_WAIT_S = 1.0


@dataclass
class _Watched:
    shard: Shard
    process: RankProcess
    digests: dict[str, str] | None = None  # None until the rank has loaded its weights
    busy_since: float = 0.0  # when the rank was last known to be idle or waiting


class RankMonitor:
    def __init__(self) -> None:
        self.failure: Future[str] = Future()  # the first one; set once every follower is killed
        self._ranks: list[_Watched] = []
        self._have_loaded = False
        self._lock = threading.Lock()

    @property
    def digests(self) -> dict[str, str]:
        """The digests of the tensors that the followers have read."""
        return {name: d for rank in self._ranks for name, d in (rank.digests or {}).items()}

    @property
    def busy_s(self) -> dict[Shard, float]:
        """How long each follower has computed without a pause. A silent one counts as busy."""
        now = awake_time()
        return {rank.shard: now - rank.busy_since for rank in self._ranks}

    def add(self, shard: Shard, process: RankProcess) -> None:
        self._ranks.append(_Watched(shard, process))

    def check_processes(self) -> None:
        """Raise SetupError if a follower has exited. Use this until `watch` takes over."""
        for rank in self._ranks:
            if ending := rank.process.ending():
                self.fail(f"The {rank.shard} {ending}.")
        self._raise_if_failed()

    def watch(self, connections: list[Connection], timeout_s: float) -> None:
        """From now on, read each follower's reports from its connection."""
        for rank, connection in zip(self._ranks, connections, strict=True):
            arguments = (rank, connection, timeout_s)
            threading.Thread(target=self._watch, args=arguments, daemon=True).start()

    def wait_until_loaded(self) -> None:
        """Raise SetupError if a follower fails first."""
        while not self.failure.done() and any(rank.digests is None for rank in self._ranks):
            time.sleep(_POLL_S)
        self._raise_if_failed()
        self._have_loaded = True

    def fail(self, problem: str) -> None:
        with self._lock:
            if not self.failure.done():
                for rank in self._ranks:
                    rank.process.kill()
                self.failure.set_result(problem)

    def find_cause(self, symptom: str) -> str:
        """Fail with `symptom`, unless a watcher finds within a moment which rank caused it."""
        with contextlib.suppress(TimeoutError):
            self.failure.result(_CAUSE_WAIT_S)
        self.fail(symptom)
        return self.failure.result()

    def _raise_if_failed(self) -> None:
        if self.failure.done():
            raise SetupError(self.failure.result())

    def _watch(self, rank: _Watched, connection: Connection, timeout_s: float) -> None:
        try:
            problem = self._read_reports(rank, connection, timeout_s)
        except (OSError, EOFError):
            time.sleep(_POLL_S)  # A process closes its sockets before its exit status is known.
            problem = rank.process.ending() or "has gone"
        self.fail(f"The {rank.shard} {problem}.")

    def _read_reports(self, rank: _Watched, connection: Connection, timeout_s: float) -> str:
        """Return what is wrong with the rank, once it has failed or fallen silent."""
        while self._await_report(connection, timeout_s):
            match report := messages.receive(connection):
                case RankHeartbeat():
                    rank.busy_since = awake_time() - report.busy_s
                case Loaded():
                    rank.digests = report.digests
                case Failed():
                    return f"failed: {report.problem.rstrip('.')}"
        return f"is silent for {timeout_s:g} s"

    def _await_report(self, connection: Connection, timeout_s: float) -> bool:
        """False if the rank has been silent for `timeout_s`."""
        due = awake_time() + timeout_s
        while not connection.poll(max(0, due - awake_time())):
            if not self._have_loaded:  # One slow import can hold up a loading rank's heartbeats.
                due = awake_time() + timeout_s
            elif awake_time() >= due:
                return False
        return True
