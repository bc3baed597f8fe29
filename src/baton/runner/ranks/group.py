"""Rank 0's handle on its followers: the runner sends them steps and calls through it."""

import contextlib
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing.connection import Connection

from baton.kernels.interface import Backend
from baton.runner.preflight import shard_of
from baton.runner.ranks import messages
from baton.runner.ranks.blame import BusyClock, name_stuck_rank
from baton.runner.ranks.collectives import Collectives, RankLost, open_store
from baton.runner.ranks.hosts import RankHost
from baton.runner.ranks.joining import Channels, RankListener
from baton.runner.ranks.messages import Connect, Done, OpenPool, RankArgs, RankCall, StepMessage
from baton.runner.ranks.monitor import RankMonitor
from baton.settings import Settings
from baton.transport.kv.endpoint import RankPool


class Group:
    """Call `start`, load rank 0's own shard while the followers load theirs, then `connect`."""

    peers: Collectives

    def __init__(self, worker: str, host: RankHost) -> None:
        self.copy_clock = BusyClock()
        self.step_clock = BusyClock()  # It must run while rank 0's step thread works.
        self._worker = worker
        self._host = host
        self._monitor = RankMonitor()
        self._channels: list[Channels] = []  # by rank, from rank 1
        self._call_lock = threading.Lock()

    @property
    def failure(self) -> Future[str]:
        """Why the group has ended. When this is set, every follower has been killed."""
        return self._monitor.failure

    @property
    def digests(self) -> dict[str, str]:
        """The digests of the tensors that the followers have read."""
        return self._monitor.digests

    @property
    def address(self) -> str:
        """Where the followers reach rank 0's machine."""
        return self._host.address

    @property
    def transfer_channels(self) -> list[Connection]:
        return [channels.transfers for channels in self._channels]

    @property
    def has_busy_follower(self) -> bool:
        """An idle follower also counts as busy, but only for the time since its last heartbeat."""
        return max(self._monitor.busy_s.values()) > self._timeout_s / 4

    def start(self, settings: Settings, member: int = 0) -> None:
        """Start the followers' processes, and wait until they have joined."""
        self.shard, self._timeout_s = shard_of(settings, member=member), settings.step_timeout
        ranks, values = range(1, self.shard.num_ranks), settings.model_dump()
        with contextlib.closing(RankListener(self._host.address)) as listener:
            for rank in ranks:
                args = RankArgs(
                    self._worker, rank, values, listener.host, listener.port, listener.key, member
                )
                self._monitor.add(replace(self.shard, rank=rank), self._host.start(args))
            self._channels = listener.accept_all(ranks, self._monitor.check_processes)
        self._monitor.watch([channels.steps for channels in self._channels], self._timeout_s)

    def connect(self, kernels: Backend) -> None:
        """Wait until the followers have loaded their weights, then set up the collectives."""
        self._monitor.wait_until_loaded()
        store, port = open_store(self._host.address)
        self.tell_all(Connect(port))
        self.peers = Collectives(self.shard, store, self._host.address, kernels, self.step_clock)

    def open_pools(self, worker_host: str) -> list[RankPool]:
        """Let other workers read the followers' pools, and return how they can."""
        return [done.pool for done in self.call_all(OpenPool(worker_host)) if done.pool]

    def tell_all(self, message: StepMessage) -> None:
        """Send a message that gets no reply. Only the step thread may call this."""
        self.step_clock.stop()
        with _raising_rank_lost():
            for channels in self._channels:
                messages.send(channels.steps, message)
        self.step_clock.start()

    def call_all(self, call: RankCall) -> list[Done]:
        """Send each follower the call and wait for all replies. Any thread may call this."""
        with self._call_lock, _raising_rank_lost():
            for channels in self._channels:
                messages.send(channels.calls, call)
            replies = [messages.receive(channels.calls) for channels in self._channels]
        return [reply for reply in replies if isinstance(reply, Done)]

    def explain(self, error: RankLost) -> str:
        """End the group, and say which rank was lost. This may block for a second."""
        return self._monitor.find_cause(f"The ranks lost their connection: {error}")

    def blame(self) -> str:
        """Name the rank that the others are waiting for."""
        own_s = max(self.step_clock.busy_s, self.copy_clock.busy_s)
        return name_stuck_rank(self._monitor.busy_s | {self.shard: own_s}, self._timeout_s)

    def close(self) -> None:
        self._monitor.fail("The worker has stopped.")


@contextlib.contextmanager
def _raising_rank_lost() -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError) as error:
        raise RankLost(repr(error)) from error
