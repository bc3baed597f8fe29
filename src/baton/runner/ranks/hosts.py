"""Where the ranks after the first run."""

import contextlib
import subprocess
import sys
from typing import Protocol

import msgspec

from baton.runner.ranks.messages import RankArgs
from baton.system import describe_exit


class RankProcess(Protocol):
    def ending(self) -> str | None:
        """How it ended, to follow its name in a sentence. None while it runs."""

    def kill(self) -> None: ...


class RankHost(Protocol):
    address: str  # of this machine, as the ranks reach it

    def start(self, args: RankArgs) -> RankProcess:
        """Call this on a thread that lasts: a rank may die with the thread that started it."""


class LocalRank:
    def __init__(self, args: RankArgs) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", "baton.launch.rank", args.worker, str(args.rank)],
            stdin=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for rank 0, which drains.
        )
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            pipe.write(msgspec.json.encode(args))

    def ending(self) -> str | None:
        status = self._process.poll()
        return None if status is None else describe_exit(status)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()


class ThisMachine:
    """On GPUs, the ranks take the cards after rank 0's."""

    address = "127.0.0.1"

    def start(self, args: RankArgs) -> RankProcess:
        kind, _, index = args.settings["device"].partition(":")
        if kind == "cuda":
            settings = args.settings | {"device": f"cuda:{int(index) + args.rank}"}
            args = msgspec.structs.replace(args, settings=settings)
        return LocalRank(args)
