"""The process of a rank after the first. Its args come on stdin, and it ends when rank 0 does."""

import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

import msgspec

from baton.errors import SetupError
from baton.launch import output
from baton.launch.console import start_logging
from baton.runner.ranks import messages
from baton.runner.ranks.collectives import Clock, RankLost
from baton.runner.ranks.follower import Follower
from baton.runner.ranks.messages import (
    Failed,
    Joining,
    Loaded,
    RankArgs,
    RankHeartbeat,
    RankMessage,
)
from baton.system import die_with_parent

_PULSES_PER_TIMEOUT = 8
_LONGEST_PULSE_S = 1.0
_CULPRIT_FIRST_S = 2.0


class Rank:
    def __init__(self, args: RankArgs) -> None:
        self._args = args
        self._clock, self._call_clock = Clock(), Clock()
        self._lock = threading.Lock()
        self._steps, self._host = _dial(args, for_calls=False)
        self._calls, _ = _dial(args, for_calls=True)

    def run(self) -> None:
        self._spawn(self._pulse)
        self._guard(self._follow)

    def _follow(self) -> None:
        follower = Follower(self._args, self._host, self._clock)
        self._report(Loaded(follower.digests))
        self._spawn(lambda: follower.answer_calls(self._calls, self._call_clock))
        follower.run_steps(self._steps)

    def _pulse(self) -> None:
        timeout_s = self._args.settings["step_timeout"]
        while True:
            self._report(RankHeartbeat(max(self._clock.working_s, self._call_clock.working_s)))
            time.sleep(min(timeout_s / _PULSES_PER_TIMEOUT, _LONGEST_PULSE_S))

    def _report(self, message: RankMessage) -> None:
        with self._lock:
            messages.send(self._steps, message)

    def _spawn(self, work: Callable[[], None]) -> None:
        threading.Thread(target=self._guard, args=[work], daemon=True).start()

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except (EOFError, ConnectionError):
            pass  # Rank 0 has gone.
        except RankLost as error:
            time.sleep(_CULPRIT_FIRST_S)  # Rank 0 names the first rank that it hears of.
            self._report(Failed(f"it lost another rank: {error}"))
        except SetupError as error:
            self._report(Failed(str(error)))
        except Exception as error:
            traceback.print_exc()
            self._report(Failed(repr(error)))
        finally:
            output.flush_and_exit(1)


def _dial(args: RankArgs, *, for_calls: bool) -> tuple[Connection, str]:
    """A connection to rank 0, and this machine's address on the way there."""
    sock = socket.create_connection((args.host, args.port))
    host, line = sock.getsockname()[0], messages.wrap(sock)
    answer_challenge(line, args.key)
    deliver_challenge(line, args.key)
    messages.send(line, Joining(args.rank, for_calls))
    return line, host


def follow(args: RankArgs) -> None:
    start_logging(f"{args.worker} rank {args.rank}")
    try:
        rank = Rank(args)
    except (EOFError, OSError) as error:
        sys.exit(f"{args.worker} rank {args.rank} cannot reach rank 0: {error!r}")
    rank.run()


if __name__ == "__main__":
    die_with_parent()
    follow(msgspec.json.decode(sys.stdin.buffer.read(), type=RankArgs))
