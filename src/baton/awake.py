"""A clock for watchdogs, which stands still while this process is stopped.

The monotonic clock runs on through SIGSTOP, a frozen container and a paused virtual machine, so
afterwards every healthy peer looks overdue. Here a thread reads that clock at short intervals. A
long gap between two readings means that the process did not run, and counts as a short one.
"""

import asyncio
import functools
import threading
import time

_TICK_S = 0.05
_LONGEST_GAP_S = 2 * _TICK_S


class _AwakeClock:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._awake_s, self._read_at = 0.0, time.monotonic()
        threading.Thread(target=self._tick, name="awake", daemon=True).start()

    def read(self) -> float:
        with self._lock:
            now = time.monotonic()
            self._awake_s += min(now - self._read_at, _LONGEST_GAP_S)
            self._read_at = now
            return self._awake_s

    def _tick(self) -> None:
        while True:
            time.sleep(_TICK_S)
            self.read()


_clock = functools.cache(_AwakeClock)  # Only a process that uses the clock gets its thread.
_starting = threading.Lock()


def awake_time() -> float:
    """Seconds, like `time.monotonic`, but without those in which this process was stopped."""
    with _starting:
        return _clock().read()


async def sleep_awake(seconds: float) -> None:
    """Like `asyncio.sleep`, but without the time in which this process is stopped."""
    due = awake_time() + seconds
    while True:
        await asyncio.sleep(due - awake_time())
        if awake_time() >= due:
            return
