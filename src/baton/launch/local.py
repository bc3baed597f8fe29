"""Workers as processes of this machine."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable

import msgspec

from baton.awake import sleep_awake
from baton.core.protocol.messages import Role
from baton.launch.child import Report, WorkerArgs
from baton.launch.devices import count_sharers, share_devices
from baton.launch.memory import plan_memory
from baton.launch.supervisor import Supervisor, WorkerSpec
from baton.settings import Settings
from baton.system import describe_exit
from baton.transport.listener import bind, bind_or_any, url_of

_HOST = "127.0.0.1"
_STOP_TIMEOUT_S = 2.0


def place_here(specs: list[WorkerSpec]) -> list["LocalSupervisor"]:
    sizes = [spec.settings.num_ranks for spec in specs]
    devices = share_devices([spec.settings.device for spec in specs], sizes=sizes)
    workers = []
    for spec, device, count in zip(specs, devices, count_sharers(devices, sizes), strict=True):
        own = {"device": device, "workers_per_device": max(spec.settings.workers_per_device, count)}
        workers.append(spec.settings.model_copy(update=own))
    return [
        LocalSupervisor(spec.id, spec.role, settings, spec.preferred_port)
        for spec, settings in zip(specs, plan_memory(workers), strict=True)
    ]


class LocalSupervisor(Supervisor):
    def __init__(self, id: str, role: Role, settings: Settings, preferred_port: int) -> None:
        self.id = id
        self.role = role
        self._settings = settings
        self._sock: socket.socket | None = bind_or_any(_HOST, preferred_port)
        self.url = url_of(self._sock)
        self._port: int = self._sock.getsockname()[1]
        self._process: subprocess.Popen[bytes] | None = None
        self._report_fd = -1
        self._killed: subprocess.Popen[bytes] | None = None
        self._retiring: asyncio.Task[None] | None = None

    @property
    def pid(self) -> int:
        assert self._process is not None
        return self._process.pid

    def spawn(self) -> None:
        """The child has a session of its own, so that Ctrl-C reaches the gateway alone."""
        sock, self._sock = self._sock or bind(_HOST, self._port), None
        self._spawned_at = time.monotonic()
        self._report_fd, child_fd = os.pipe()
        args = WorkerArgs(self.id, self.role, self._settings.model_dump(), sock.fileno(), child_fd)
        with sock, open(child_fd, "wb"):
            self._process = subprocess.Popen(
                [sys.executable, "-m", "baton.launch.child", self.id],
                stdin=subprocess.PIPE,
                pass_fds=[sock.fileno(), child_fd],
                start_new_session=True,
            )
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `wait` will say how it ended.
            os.write(self._process.stdin.fileno(), msgspec.json.encode(args) + b"\n")

    async def wait(self, on_progress: Callable[[float], None] = lambda fraction: None) -> str:
        assert self._process is not None and self._process.stdin is not None
        reader, problem = asyncio.StreamReader(), None
        pipe, _ = await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reader), os.fdopen(self._report_fd, "rb", 0)
        )
        with contextlib.closing(pipe):
            async for line in reader:
                report = msgspec.json.decode(line, type=Report)
                problem = report.problem
                if report.progress is not None:
                    on_progress(report.progress)
        status = await asyncio.to_thread(self._process.wait)
        self._process.stdin.close()
        if self._killed is self._process:
            return f"{self.id} was killed because it did not respond."
        if problem and status >= 0:
            return problem
        hint = " The machine may be out of memory." if status == -signal.SIGKILL else ""
        return f"{self.id} {describe_exit(status)}.{hint}"

    def kill(self, pid: int) -> None:
        if self._process and self._process.pid == pid and self._process.poll() is None:
            self._killed = self._process
            self._process.kill()

    def terminate(self) -> None:
        if self._process:
            self._process.terminate()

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
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()

    async def find_place(self) -> None:
        """A local worker restarts on the port that it had."""
