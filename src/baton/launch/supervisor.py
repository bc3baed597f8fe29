"""Keeps one worker process running."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable

import msgspec

from baton.core.messages import Role
from baton.core.placement import Worker
from baton.errors import SetupError
from baton.launch.child import Orders, Report
from baton.settings import Settings
from baton.transport.listener import bind, url_of

log = logging.getLogger(__name__)

_HOST = "127.0.0.1"
_FIRST_BACK_OFF_S = 0.1
_LAST_BACK_OFF_S = 30.0
_STABLE_AFTER_S = 10.0
_STOP_TIMEOUT_S = 2.0
_LOAD_TIME_FACTOR = 10  # A restart may take this many times as long as the first start.


class Supervisor:
    def __init__(self, id: str, role: Role, settings: Settings, preferred_port: int) -> None:
        self.id = id
        self.role = role
        self._settings = settings
        try:
            self._sock: socket.socket | None = bind(_HOST, preferred_port)
        except SetupError:
            self._sock = bind(_HOST, 0)
        self.url = url_of(self._sock)
        self._port: int = self._sock.getsockname()[1]
        self._process: subprocess.Popen[bytes] | None = None
        self._report_fd = -1
        self._spawned_at = 0.0
        self._killed: subprocess.Popen[bytes] | None = None

    def spawn(self) -> None:
        """The child has a session of its own, so that Ctrl-C reaches the gateway alone."""
        sock, self._sock = self._sock or bind(_HOST, self._port), None
        self._spawned_at = time.monotonic()
        self._report_fd, child_fd = os.pipe()
        orders = Orders(self.id, self.role, self._settings.model_dump(), sock.fileno(), child_fd)
        with sock, open(child_fd, "wb"):
            self._process = subprocess.Popen(
                [sys.executable, "-m", "baton.launch.child", self.id],
                stdin=subprocess.PIPE,
                pass_fds=[sock.fileno(), child_fd],
                start_new_session=True,
            )
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `wait` will say how it ended.
            os.write(self._process.stdin.fileno(), msgspec.json.encode(orders) + b"\n")

    async def wait(self, on_progress: Callable[[float], None] = lambda fraction: None) -> str:
        """Until the process ends. Returns why it did."""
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
        if status < 0:
            hint = " The machine may be out of memory." if status == -signal.SIGKILL else ""
            return f"{self.id} was ended by signal {-status} ({signal.strsignal(-status)}).{hint}"
        return problem or f"{self.id} exited with status {status}."

    async def keep_alive(self, ended: asyncio.Task[str], worker: Worker) -> None:
        """Restart the process whenever it ends, in the role that it last had, until it retires."""
        back_off_s, started_at = _FIRST_BACK_OFF_S, time.monotonic()
        load_timeout_s = _LOAD_TIME_FACTOR * (started_at - self._spawned_at)
        problem = await ended
        while not worker.is_leaving:
            if time.monotonic() - started_at > _STABLE_AFTER_S + back_off_s:
                back_off_s = _FIRST_BACK_OFF_S
            log.warning(f"{problem} Restarting {self.id} in {back_off_s:g} s.")
            await asyncio.sleep(back_off_s)
            back_off_s, started_at = min(2 * back_off_s, _LAST_BACK_OFF_S), time.monotonic()
            if not worker.is_leaving:
                problem = await self._restart(worker, load_timeout_s)

    async def _restart(self, worker: Worker, load_timeout_s: float) -> str:
        self.role = worker.role
        try:
            self.spawn()
        except (SetupError, OSError) as error:
            return str(error)
        assert self._process is not None
        pid, ended = self._process.pid, asyncio.create_task(self.wait())
        await asyncio.wait([ended], timeout=load_timeout_s)
        link = worker.link
        if not (link.hello and link.hello.pid == pid and link.heartbeat):
            self.kill(pid)  # It has never been up, so the router cannot know that it is stuck.
        return await ended

    def kill(self, pid: int) -> None:
        """Only if `pid` is still this worker's: a successor may be loading by now."""
        if self._process and self._process.pid == pid and self._process.poll() is None:
            self._killed = self._process
            self._process.kill()

    def terminate(self) -> None:
        if self._process:
            self._process.terminate()

    def retire(self) -> None:
        """The router has moved its requests, so a worker that does not exit is a frozen one."""
        assert self._process is not None
        self.terminate()
        timeout_s = self._settings.shutdown_timeout + _STOP_TIMEOUT_S
        asyncio.get_running_loop().call_later(timeout_s, self.kill, self._process.pid)

    def reap(self) -> None:
        """After `terminate`. This blocks, for a short time at most."""
        if self._process:
            try:
                self._process.wait(_STOP_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self._process.kill()
                self._process.wait()
