"""Finds the rank that is stuck, when a step or a copy of KV has not ended in time.

One stuck rank soon makes all the others wait for it in a collective, so all of them look late. Each
rank therefore times how long it has computed without waiting, and the longest time is blamed.

On a GPU a collective returns at once, and it is the device that waits. The host then blocks
wherever it next needs the device. So a rank counts as waiting for as long as its device has work
left. The device of a rank that is stuck on the host soon runs dry.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

from baton.awake import awake_time
from baton.model.shards import Shard


class BusyClock:
    """Measures how long a rank has been computing without a pause.

    The clock is stopped while the rank is idle or waits for another rank. Time in which the process
    was stopped, as by SIGSTOP, does not count.
    """

    def __init__(self) -> None:
        self._is_device_idle: Callable[[], bool] = lambda: True
        self._began_at: float | None = None

    @property
    def busy_s(self) -> float:
        began_at = self._began_at
        return 0.0 if began_at is None or not self._is_device_idle() else awake_time() - began_at

    def watch(self, device: torch.device) -> None:
        """Call this on the step thread, before the first collective."""
        if device.type == "cuda":
            self._is_device_idle = torch.cuda.current_stream(device).query

    def start(self) -> None:
        self._began_at = awake_time()

    def stop(self) -> None:
        self._began_at = None

    @contextmanager
    def running(self) -> Iterator[None]:
        self.start()
        try:
            yield
        finally:
            self.stop()

    @contextmanager
    def waiting(self, on_failure: type[Exception]) -> Iterator[None]:
        """Stop the clock during a collective. torch reports a lost peer as a RuntimeError."""
        self.stop()
        try:
            yield
        except RuntimeError as error:
            raise on_failure(str(error)) from error
        self.start()


def name_stuck_rank(busy_s: Mapping[Shard, float], step_timeout_s: float) -> str:
    """A sentence for the log."""
    shard = max(busy_s, key=busy_s.__getitem__)
    if busy_s[shard] < step_timeout_s / 2:
        return "Every rank answers and waits for another."
    return f"The {shard} is stuck."
