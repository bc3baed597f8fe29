"""How fast simulated workers run when they lend each other their cores."""

from collections.abc import Callable

_TOLERANCE = 0.05  # The total weight may drift this much before the other workers are told.


class SimulatedCores:
    """The cores of one machine, which has a measured worker's share for each planned worker.

    A profile's costs are for a step on all the cores of the measured machine. A step on fewer is
    slower in proportion. A step on more is taken to be no faster, since that was never measured.
    """

    def __init__(self, num_workers: int, num_measured: int) -> None:
        self.capacity = num_workers / num_measured  # in measured machines
        self._weights: dict[Callable[[], None], float] = {}
        self._total = self._announced = 0.0

    def speed_of(self, weight: float) -> float:
        return min(1.0, self.capacity * weight / self._total)

    def claim(self, weight: float, on_change: Callable[[], None]) -> None:
        """Set a worker's weight, which is 0 while it is idle. `on_change` identifies the worker."""
        self._total += weight - self._weights.pop(on_change, 0.0)
        if abs(self._total - self._announced) > _TOLERANCE * self._announced:
            self._announced = self._total
            for tell in list(self._weights):
                tell()
        if weight:
            self._weights[on_change] = weight
