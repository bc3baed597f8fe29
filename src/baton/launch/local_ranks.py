"""A worker's ranks after the first, as processes of this machine."""

import contextlib
import subprocess
import sys

import msgspec

from baton.launch.devices import shift_device
from baton.runner.ranks.messages import RankArgs
from baton.system import describe_exit


class LocalRank:
    def __init__(self, args: RankArgs) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "baton.launch.rank", args.worker, str(args.rank)],
            stdin=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must reach only rank 0, which ends the others.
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


class LocalRanks:
    """The `RankHost` for one machine. On GPUs, the ranks take the cards after rank 0's."""

    address = "127.0.0.1"

    def start(self, args: RankArgs) -> LocalRank:
        settings = args.settings | {"device": shift_device(args.settings["device"], args.rank)}
        return LocalRank(msgspec.structs.replace(args, settings=settings))
