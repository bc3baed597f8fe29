"""The threads of a follower rank. They run its steps, calls and transfers, and report to rank 0."""

import threading
import time
import traceback
from collections.abc import Callable

from baton.errors import SetupError
from baton.launch import output
from baton.runner.ranks import messages
from baton.runner.ranks.blame import BusyClock
from baton.runner.ranks.collectives import RankLost
from baton.runner.ranks.follower import Follower
from baton.runner.ranks.joining import join
from baton.runner.ranks.messages import (
    Failed,
    Loaded,
    RankArgs,
    RankHeartbeat,
    RankMessage,
)

_BEATS_PER_TIMEOUT = 8
_LONGEST_BEAT_S = 1.0
_CULPRIT_FIRST_S = 2.0


class Rank:
    def __init__(self, args: RankArgs) -> None:
        self._args = args
        self._clock, self._call_clock = BusyClock(), BusyClock()
        self._lock = threading.Lock()
        self._channels, self._host = join(args)

    def run(self) -> None:
        self._spawn(self._send_heartbeats)
        self._guard(self._follow)

    def _follow(self) -> None:
        follower = Follower(self._args, self._host, self._clock, self._channels.transfers)
        self._report(Loaded(follower.digests))
        self._spawn(lambda: follower.answer_calls(self._channels.calls, self._call_clock))
        self._spawn(follower.run_transfers)
        follower.run_steps(self._channels.steps)

    def _send_heartbeats(self) -> None:
        timeout_s = self._args.settings["step_timeout"]
        while True:
            self._report(RankHeartbeat(max(self._clock.busy_s, self._call_clock.busy_s)))
            time.sleep(min(timeout_s / _BEATS_PER_TIMEOUT, _LONGEST_BEAT_S))

    def _report(self, message: RankMessage) -> None:
        with self._lock:
            messages.send(self._channels.steps, message)

    def _spawn(self, work: Callable[[], None]) -> None:
        threading.Thread(target=self._guard, args=[work], daemon=True).start()

    def _guard(self, work: Callable[[], None]) -> None:
        try:
            work()
        except (EOFError, ConnectionError):
            pass  # Rank 0 has gone.
        except RankLost as error:
            # Rank 0 blames the first rank that it hears of, which should be the one that failed.
            time.sleep(_CULPRIT_FIRST_S)
            self._report(Failed(f"it lost another rank: {error}"))
        except SetupError as error:
            self._report(Failed(str(error)))
        except Exception as error:
            traceback.print_exc()
            output.flush()  # Rank 0 kills this process as soon as it has the report.
            self._report(Failed(repr(error)))
        finally:
            output.flush_and_exit(1)
