"""Measures the pressure on a worker, for `--auto-balance`."""

from typing import TYPE_CHECKING

from baton.core.protocol.events import EngineEvent
from baton.core.protocol.pressure import Pressure

if TYPE_CHECKING:
    from baton.core.engine.engine import Engine


class Gauge:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine

    def note(self, event: EngineEvent) -> None:
        """The engine is about to handle this event."""

    def read(self) -> Pressure:
        return Pressure()
