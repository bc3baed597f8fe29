"""Starts local workers by forking a process that has torch, Baton and the tokenizer loaded.

Those take seconds and hundreds of megabytes. Forked workers share both, and a restart pays for
neither. The fork server forks twice and the gateway adopts the orphan, so a worker is the
gateway's own child: it does not depend on the fork server, which is replaced if it dies or hangs.
"""

import asyncio
import socket
import subprocess
import sys

import msgspec
import psutil

from baton.errors import SetupError
from baton.launch.child import WorkerArgs
from baton.system import adopting_orphans, describe_exit


class ForkServer:
    def __init__(self, *, preloads: bool) -> None:
        """A process that has touched CUDA cannot fork, so GPU workers do their own imports."""
        self._command = [
            sys.executable,
            "-P",
            "-m",
            "baton.launch.child",
            *["--preload"] * preloads,
        ]
        self._lock = asyncio.Lock()
        self._start()

    async def fork(self, args: WorkerArgs, fds: list[int]) -> psutil.Process:
        """Start a worker that gets these file descriptors. The first call waits for the imports."""
        async with self._lock:
            if self._process.poll() is not None:
                self.stop()
                self._start()
            try:
                pid = await self._ask(msgspec.json.encode(args), fds)
            except BaseException:  # A late answer must not be taken for the next worker's.
                self.stop()
                raise
            if not pid:
                self.stop()
                ending = describe_exit(self._process.returncode)
                raise SetupError(f"The process that starts {args.id} {ending}.")
            return psutil.Process(int(pid))

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._channel.close()

    def _start(self) -> None:
        self._channel, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._channel.setblocking(False)
        self._is_ready = False
        with theirs:  # A session of its own shields the fork server from Ctrl-C.
            self._process = subprocess.Popen(
                self._command, stdin=theirs.fileno(), start_new_session=True
            )

    async def _ask(self, request: bytes, fds: list[int]) -> bytes:
        loop = asyncio.get_running_loop()
        try:
            if not self._is_ready:
                self._channel.send(request)
                self._is_ready = bool(await loop.sock_recv(self._channel, 32))
            with adopting_orphans():  # This must be brief, or it would adopt a dead worker's ranks.
                socket.send_fds(self._channel, [request], fds)
                return await loop.sock_recv(self._channel, 32)
        except ConnectionError:
            return b""
