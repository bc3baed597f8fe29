"""Rank 0's hold on the other ranks: it starts them, tells them what to do, and ends them all."""

import contextlib
import secrets
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

import torch

from baton.awake import awake_time
from baton.errors import SetupError
from baton.model.shards import Shard
from baton.runner.preflight import shard_of
from baton.runner.ranks import messages
from baton.runner.ranks.collectives import TIMEOUT, Clock, Collectives, RankLost, dist
from baton.runner.ranks.hosts import RankHost, RankProcess
from baton.runner.ranks.messages import (
    Done,
    Failed,
    Joining,
    Loaded,
    RankArgs,
    RankHeartbeat,
    RankMessage,
)
from baton.settings import Settings

_POLL_S = 0.05
_GREETING_S = 10  # A caller that says nothing, such as a port scan, must not hold up the ranks.
_VERDICT_S = 1.0  # for the cause of a broken connection to become known


@dataclass
class _Rank:
    shard: Shard
    process: RankProcess
    lines: dict[bool, Connection] = field(default_factory=dict)  # for calls or not
    digests: dict[str, str] | None = None
    busy_since: float = 0.0  # when it was last known to be idle or waiting


class Group:
    peers: Collectives

    def __init__(self, worker: str, host: RankHost) -> None:
        self.failure: Future[str] = Future()  # the first; by then, every other rank is killed
        self.clock = Clock()
        self.copy_clock = Clock()
        self._worker = worker
        self._host = host
        self._ranks: list[_Rank] = []
        self._is_connected = False
        self._lock = threading.Lock()
        self._call_lock = threading.Lock()

    def start(self, settings: Settings) -> None:
        """The ranks load their shards while rank 0 loads its own."""
        self.shard = shard_of(settings)
        self._timeout_s, key = settings.step_timeout, secrets.token_bytes(32)
        with socket.create_server((self._host.address, 0), backlog=2048) as listener:
            host, port = listener.getsockname()
            for rank in range(1, self.shard.num_ranks):
                args = RankArgs(self._worker, rank, settings.model_dump(), host, port, key)
                self._ranks.append(_Rank(replace(self.shard, rank=rank), self._host.start(args)))
            listener.settimeout(_POLL_S)
            self._wait(lambda: self._accept(listener, key))
        for member in self._ranks:
            threading.Thread(target=self._watch, args=[member], daemon=True).start()

    @property
    def digests(self) -> dict[str, str]:
        """Of the tensors that the other ranks have read."""
        return {name: d for rank in self._ranks for name, d in (rank.digests or {}).items()}

    def connect(self, device: torch.device) -> None:
        """Wait until all have loaded."""

        def have_loaded() -> bool:
            time.sleep(_POLL_S)
            return all(rank.digests is not None for rank in self._ranks)

        self._wait(have_loaded)
        self._is_connected = True
        listener = socket.create_server((self._host.address, 0), backlog=2048)
        host, port = listener.getsockname()
        # Given only a port, the store would listen on every interface.
        store = dist.TCPStore(host, port, None, True, TIMEOUT, master_listen_fd=listener.detach())
        self.tell_all(messages.Connect(port))
        self.peers = Collectives(self.shard, store, host, device, self.clock)

    def tell_all(self, message: RankMessage) -> None:
        """In order with the steps, and from their thread."""
        self.clock.stop()
        with _talking():
            for rank in self._ranks:
                messages.send(rank.lines[False], message)
        self.clock.start()

    def call_all(self, message: RankMessage) -> list[Done]:
        return self.call_each([message] * len(self._ranks))

    def call_each(self, calls: list[RankMessage]) -> list[Done]:
        """Beside the steps. The threads that call take turns."""
        with self._call_lock, _talking():
            for rank, call in zip(self._ranks, calls, strict=True):
                messages.send(rank.lines[True], call)
            replies = [messages.receive(rank.lines[True]) for rank in self._ranks]
        return [reply for reply in replies if isinstance(reply, Done)]

    def working(self) -> contextlib.AbstractContextManager[None]:
        """Around the work of rank 0's step thread."""
        return self.clock.running()

    def explain(self, error: RankLost) -> str:
        """Which rank was lost. It may take a moment to know."""
        with contextlib.suppress(TimeoutError):
            self.failure.result(_VERDICT_S)
        self._fail(f"The ranks lost their connection: {error}")
        return self.failure.result()

    def blame(self) -> str:
        """Name the rank that the others are waiting for."""
        now = awake_time()
        busy_s = {rank.shard: now - rank.busy_since for rank in self._ranks}
        busy_s[self.shard] = max(self.clock.working_s, self.copy_clock.working_s)
        shard = max(busy_s, key=busy_s.__getitem__)
        if busy_s[shard] < self._timeout_s / 2:
            return "Every rank answers and waits for another."
        return f"The {shard} is stuck."

    def close(self) -> None:
        self._fail("The worker has stopped.")

    def _accept(self, listener: socket.socket, key: bytes) -> bool:
        """True once every rank has both its connections."""
        with (
            contextlib.suppress(OSError, EOFError, AuthenticationError),
            listener.accept()[0] as sock,
        ):
            line = messages.wrap(sock.dup())
            _limit_reads(sock, _GREETING_S)
            deliver_challenge(line, key)
            answer_challenge(line, key)
            if isinstance(joining := messages.receive(line), Joining):
                _limit_reads(sock, 0)
                self._ranks[joining.rank - 1].lines[joining.for_calls] = line
        for rank in self._ranks:
            if ending := rank.process.ending():
                self._fail(f"The {rank.shard} {ending}.")
        return all(len(rank.lines) == 2 for rank in self._ranks)

    def _wait(self, poll: Callable[[], bool]) -> None:
        while not poll() and not self.failure.done():
            pass
        if self.failure.done():
            raise SetupError(self.failure.result())

    def _watch(self, rank: _Rank) -> None:
        """End the group when this rank fails, exits or falls silent."""
        line, problem, heard_at = rank.lines[False], None, awake_time()
        try:
            while problem is None:
                if not line.poll(max(0, heard_at + self._timeout_s - awake_time())):
                    if not self._is_connected:
                        # While a rank loads, one import may keep it from reporting for long.
                        heard_at = awake_time()
                    elif awake_time() - heard_at >= self._timeout_s:
                        problem = f"is silent for {self._timeout_s:g} s"
                    continue
                heard_at = awake_time()
                match message := messages.receive(line):
                    case RankHeartbeat():
                        rank.busy_since = awake_time() - message.working_s
                    case Loaded():
                        rank.digests = message.digests
                    case Failed():
                        problem = f"failed: {message.problem.rstrip('.')}"
        except (OSError, EOFError):
            time.sleep(_POLL_S)
            problem = rank.process.ending() or "has gone"
        self._fail(f"The {rank.shard} {problem}.")

    def _fail(self, problem: str) -> None:
        with self._lock:
            if not self.failure.done():
                for rank in self._ranks:
                    rank.process.kill()
                self.failure.set_result(problem)


def _limit_reads(sock: socket.socket, timeout_s: int) -> None:
    """0 lifts the limit. A `Connection` reads the descriptor, so `settimeout` would not do."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", timeout_s, 0))


@contextlib.contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError) as error:
        raise RankLost(repr(error)) from error
