"""The fork server of `baton serve`, and the workers that it forks. See `fork_server.py`."""

import gc
import os
import select
import socket
import sys
import time
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn

import msgspec
from msgspec import Struct

from baton.core.protocol.messages import Role
from baton.errors import SetupError
from baton.host import Neighbours
from baton.launch.light_imports import import_libraries_lightly
from baton.launch.logs import start_logging
from baton.launch.process import run_process
from baton.server.restart import Start
from baton.settings import Settings
from baton.system import die_with_parent, name_process

if TYPE_CHECKING:
    from baton.model.tokenizer import Tokenizer

_PRELOADED = ("baton.server.worker", "baton.launch.local_ranks", "baton.runner.shared_weights")
_MAX_REQUEST_BYTES = 1 << 20


class WorkerArgs(Struct, frozen=True):
    """The settings hold secrets, so they must not be on the command line, which is public."""

    id: str
    role: Role
    settings: dict[str, Any]
    neighbours: Neighbours
    start: Start


class Report(Struct, frozen=True):
    pid: int | None = None
    progress: float | None = None
    problem: str | None = None


def main() -> None:
    """The first request on stdin only names the model.

    Each later one brings a worker's socket, its pipe for reports, and any board of shared cores.
    """
    die_with_parent()
    name_process("fork-server")
    gateway_pid, channel = os.getppid(), socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    hangups = select.poll()
    hangups.register(channel, select.POLLHUP)  # A request may be waiting, which is no hang-up.
    if hangups.poll(0):
        return  # The gateway had died already, and its end of the channel is closed.
    gc.disable()
    import_libraries_lightly()
    for name in _PRELOADED if "--preload" in sys.argv else ():
        with suppress(ImportError):  # A worker that needs the module will report it.
            import_module(name)
    with suppress(ConnectionError):
        _serve_forks(channel, gateway_pid)


def _serve_forks(channel: socket.socket, gateway_pid: int) -> None:
    if not (first_request := channel.recv(_MAX_REQUEST_BYTES)):
        return
    tokenizer = _load_tokenizer(msgspec.json.decode(first_request, type=WorkerArgs))
    gc.freeze()  # A worker's collections would otherwise copy every page of these objects.
    channel.send(b"ready")
    while (received := socket.recv_fds(channel, _MAX_REQUEST_BYTES, 3))[0]:
        request, fds, _, _ = received
        if (pid := _fork_orphan(gateway_pid)) == 0:
            channel.close()
            _run_worker(msgspec.json.decode(request, type=WorkerArgs), tokenizer, *fds)
        for fd in fds:
            os.close(fd)
        channel.send(str(pid).encode())


def _load_tokenizer(args: WorkerArgs) -> "Tokenizer | None":
    """Builds the tokenizer once for all workers, since that takes a second. None if it fails."""
    from baton.model.checkpoint import Checkpoint
    from baton.model.config import read_config
    from baton.model.tokenizer import Tokenizer

    tokenizer = None
    with suppress(SetupError, ValueError):  # Each worker will meet the error itself.
        checkpoint = Checkpoint.find(args.settings["model"])
        tokenizer = Tokenizer(checkpoint, read_config(checkpoint).vocab_size)
        tokenizer.grammar_vocabulary()
    return tokenizer


def _fork_orphan(adopter_pid: int) -> int:
    """Like `os.fork`, but the new process is a child of `adopter_pid` by the time this returns."""
    reading, writing = os.pipe()
    if middle_pid := os.fork():
        os.close(writing)
        os.waitpid(middle_pid, 0)
        with open(reading, "rb", 0) as pipe:
            return int(pipe.read(32))
    middle_pid = os.getpid()
    if pid := os.fork():
        os.write(writing, str(pid).encode())
        os._exit(0)
    os.close(reading)
    os.close(writing)
    while os.getppid() == middle_pid:
        time.sleep(0.001)
    die_with_parent()
    if os.getppid() != adopter_pid:  # The gateway has died, or has given up on this start.
        os._exit(1)
    return 0


def _run_worker(
    args: WorkerArgs,
    tokenizer: "Tokenizer | None",
    socket_fd: int,
    report_fd: int,
    board_fd: int = -1,
) -> NoReturn:
    os.setsid()
    name_process(args.id)
    start_logging(args.id, args.settings["log_level"], args.settings["log_format"])

    def report(message: Report) -> None:
        os.write(report_fd, msgspec.json.encode(message) + b"\n")

    report(Report(pid=os.getpid()))

    async def work() -> None:
        from baton.launch.local_ranks import LocalRanks
        from baton.server.front_end import run_until_stopped
        from baton.server.worker import open_worker

        settings, sock = Settings(**args.settings), socket.socket(fileno=socket_fd)
        cores = args.neighbours.cores  # The board's descriptor has another number in this process.
        async with open_worker(
            args.id,
            args.role,
            settings,
            sock,
            [],
            lambda part: report(Report(progress=part)),
            LocalRanks(),
            args.neighbours._replace(cores=cores and cores._replace(board_fd=board_fd)),
            tokenizer,
            args.start,
        ) as drivers:
            await run_until_stopped(drivers, settings)

    run_process(work(), lambda problem: report(Report(problem=problem)))


if __name__ == "__main__":
    main()
