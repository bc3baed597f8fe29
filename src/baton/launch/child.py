"""A worker under `baton serve`. It reads its `WorkerArgs` from stdin, and reports to a pipe."""

import os
import socket
import sys
import threading
from typing import Any

import msgspec
from msgspec import Struct

from baton.core.protocol.messages import Role
from baton.launch.console import start_logging
from baton.launch.process import run_process
from baton.settings import Settings
from baton.system import die_with_parent


class WorkerArgs(Struct, frozen=True):
    """The settings hold secrets, so they must not be on the command line, which is public."""

    id: str
    role: Role
    settings: dict[str, Any]
    socket_fd: int
    report_fd: int


class Report(Struct, frozen=True):
    progress: float | None = None
    problem: str | None = None


def main() -> None:
    die_with_parent()
    if not (line := sys.stdin.buffer.readline()):
        return
    threading.Thread(target=_exit_with_stdin, daemon=True).start()
    args = msgspec.json.decode(line, type=WorkerArgs)
    start_logging(args.id)

    def report(message: Report) -> None:
        os.write(args.report_fd, msgspec.json.encode(message) + b"\n")

    async def work() -> None:
        from baton.launch.local_ranks import LocalRanks
        from baton.server.front_end import run_until_stopped
        from baton.server.worker import open_worker

        settings, sock = Settings(**args.settings), socket.socket(fileno=args.socket_fd)
        async with open_worker(
            args.id,
            args.role,
            settings,
            sock,
            [],
            lambda part: report(Report(progress=part)),
            LocalRanks(),
        ) as drivers:
            await run_until_stopped(drivers, settings)

    run_process(work(), lambda problem: report(Report(problem=problem)))


def _exit_with_stdin() -> None:
    sys.stdin.buffer.read()  # stdin closes when the parent exits, even by SIGKILL.
    os._exit(1)


if __name__ == "__main__":
    main()
