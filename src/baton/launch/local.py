"""Workers as processes of this machine."""

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Callable

import msgspec
import psutil

from baton.awake import sleep_awake
from baton.host import ALONE, Neighbours, SharedCores
from baton.launch.child import Report, WorkerArgs
from baton.launch.devices import count_sharers, may_use_gpus, share_devices, shift_device
from baton.launch.fork_server import ForkServer
from baton.launch.memory import plan_memory
from baton.launch.neighbours import find_neighbours, lends_cores
from baton.launch.supervisor import Supervisor, WorkerSpec
from baton.system import describe_exit
from baton.transport.listener import bind, bind_or_any, url_of

_HOST = "127.0.0.1"
_STOP_TIMEOUT_S = 2.0


class LocalPlacement:
    """A worker that is added later gets the share that it would have had from the start.

    The other workers keep their shares. On a CPU there is room for that, since a default KV pool
    takes at most half of a share.
    """

    def __init__(self, forks: ForkServer) -> None:
        self._forks = forks
        self._placed: dict[str, WorkerSpec] = {}  # by id, with its device
        self._cores: dict[str, SharedCores] = {}  # by id

    async def place(self, specs: list[WorkerSpec], running: list[str]) -> list["LocalSupervisor"]:
        is_first = not self._placed
        placed = _choose_devices([*(self._placed[id] for id in running), *specs])
        workers = [spec.settings for spec in placed]
        neighbours = find_neighbours(workers, shares_cores=is_first)
        planned = list(zip(placed, plan_memory(workers), neighbours, strict=True))[len(running) :]
        supervisors = []
        for spec, settings, own in planned:
            self._placed[spec.id] = spec
            if cores := own.cores or self._find_cores(spec):
                self._cores[spec.id] = cores
            own = own._replace(cores=cores)
            supervisors.append(LocalSupervisor(spec._replace(settings=settings), self._forks, own))
        return supervisors

    def _find_cores(self, spec: WorkerSpec) -> SharedCores | None:
        """An added worker's place among the shared cores: its former one, or a spare one."""
        if spec.id in self._cores or not (self._cores and lends_cores(spec.settings)):
            return self._cores.get(spec.id)
        cores, place = next(iter(self._cores.values())), len(self._cores)
        return cores._replace(place=place) if place < cores.num_places else None


def _choose_devices(specs: list[WorkerSpec]) -> list[WorkerSpec]:
    sizes = [spec.settings.num_ranks for spec in specs]
    # A group is placed as a whole, since NCCL refuses two of its ranks on one GPU.
    firsts = [spec.settings for spec in specs if not spec.member]
    requested, spans = [s.device for s in firsts], [s.num_ranks * s.num_members for s in firsts]
    first_devices = share_devices(requested, None if may_use_gpus(requested) else 0, spans)
    devices = [
        shift_device(device, member * settings.num_ranks)
        for device, settings in zip(first_devices, firsts, strict=True)
        for member in range(settings.num_members)
    ]
    placed = []
    for spec, device, count in zip(specs, devices, count_sharers(devices, sizes), strict=True):
        own = {"device": device, "workers_per_device": max(spec.settings.workers_per_device, count)}
        placed.append(spec._replace(settings=spec.settings.model_copy(update=own)))
    return placed


class LocalSupervisor(Supervisor):
    def __init__(self, spec: WorkerSpec, forks: ForkServer, neighbours: Neighbours = ALONE) -> None:
        self.id = spec.id
        self.role = spec.role
        self.member = spec.member
        self._settings = spec.settings
        self._forks = forks
        self._neighbours = neighbours
        self._sock: socket.socket | None = bind_or_any(_HOST, spec.preferred_port)
        self.url = url_of(self._sock)
        self._port: int = self._sock.getsockname()[1]
        self._forking: asyncio.Task[None] | None = None
        self._process: psutil.Process | None = None  # None until it has been forked
        self._report_fd = -1
        self._was_killed = False
        self._retiring: asyncio.Task[None] | None = None

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else 0

    def spawn(self, member_urls: tuple[str, ...] = ()) -> None:
        sock, self._sock = self._sock or bind(_HOST, self._port), None
        neighbours = self._neighbours._replace(member=self.member, member_urls=member_urls)
        self.spawned_at, self._process, self._was_killed = time.monotonic(), None, False
        self._report_fd, child_fd = os.pipe()
        args = WorkerArgs(self.id, self.role, self._settings.model_dump(), neighbours, self.start)
        fds = [sock.fileno(), child_fd]
        if cores := self._neighbours.cores:
            fds.append(cores.board_fd)

        async def fork() -> None:
            self._process = await self._forks.fork(args, fds)

        self._forking = asyncio.create_task(fork())
        self._forking.add_done_callback(lambda _: sock.close())
        self._forking.add_done_callback(lambda _: os.close(child_fd))

    async def wait(self, on_progress: Callable[[float], None] = lambda fraction: None) -> str:
        assert self._forking is not None
        reader, problem = asyncio.StreamReader(), None
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(self._report_fd, "rb", 0)
        )
        with contextlib.closing(pipe):
            async for line in reader:
                report = msgspec.json.decode(line, type=Report)
                problem = report.problem
                if report.pid and not self._process:  # The fork server's answer may never come.
                    self._process = psutil.Process(report.pid)
                    if self._forking.done():
                        self._signal(signal.SIGKILL)
                if report.progress is not None:
                    on_progress(report.progress)
        status = await asyncio.to_thread(self._process.wait) if self._process else None
        if self._was_killed:
            return f"{self.id} was killed because it did not respond."
        await asyncio.wait([self._forking])
        if not self._forking.cancelled() and (error := self._forking.exception()):
            return str(error)
        if status is None:
            return f"{self.id} was stopped."
        if problem and status >= 0:
            return problem
        hint = " The machine may be out of memory." if status == -signal.SIGKILL else ""
        return f"{self.id} {describe_exit(int(status))}.{hint}"

    def kill(self, pid: int) -> None:
        if pid == self.pid and self._signal(signal.SIGKILL):
            self._was_killed = True

    def terminate(self) -> None:
        self._signal(signal.SIGTERM)

    def _signal(self, signum: signal.Signals) -> bool:
        """Signals the process, or cancels its pending fork. False if there is neither."""
        was_forking = bool(self._forking and self._forking.cancel())
        if self._process is None:
            return was_forking
        with contextlib.suppress(psutil.NoSuchProcess):
            if self._process.status() != psutil.STATUS_ZOMBIE:
                self._process.send_signal(signum)
                return True
        return False

    def retire(self) -> None:
        """The worker has no requests left, so if it does not exit it is frozen, and is killed."""
        self.terminate()
        self._retiring = asyncio.create_task(self._kill_if_frozen(self.pid))

    async def _kill_if_frozen(self, pid: int) -> None:
        await sleep_awake(self._settings.shutdown_timeout + _STOP_TIMEOUT_S)
        self.kill(pid)

    def reap(self) -> None:
        if self._process:
            try:
                self._process.wait(_STOP_TIMEOUT_S)
            except psutil.TimeoutExpired:
                self._signal(signal.SIGKILL)
                self._process.wait()

    async def find_place(self) -> None:
        """A local worker restarts on the port that it had."""
        self._sock = self._sock or bind(_HOST, self._port)
