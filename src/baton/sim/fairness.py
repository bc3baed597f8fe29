"""Checks whom a worker admits and preempts, by comparing its requests before and after an event."""

from typing import Any

from baton.core.engine.blocks import OWNER, Allocation
from baton.core.engine.engine import Engine
from baton.core.engine.request import Request
from baton.core.protocol.events import Effect, LoadAdapter, Received
from baton.core.protocol.messages import Call
from baton.core.protocol.state import HandoffEnd, Phase
from baton.sim.process import Process
from baton.sim.scenario import BROKEN_ADAPTER
from baton.sim.world import Violation


class FairnessCheck:
    """An observer of one boot of one worker."""

    def __init__(self) -> None:
        self._holders: dict[Request, tuple[Allocation | None, bool]] = {}  # with `is_long`
        self._waiting: dict[Request, tuple[Phase, float]] = {}  # with when they began to wait
        self._adapters: dict[int, str] = {}  # digests, by slot
        self._num_preemptions = self._num_reclaimed = 0

    def __call__(self, worker: Process, event: Any, effects: list[Effect]) -> None:
        engine = worker.machine
        assert isinstance(engine, Engine)
        is_command = isinstance(event, Received) and isinstance(event.message, Call)  # a retract
        # A handoff that is taken back may be queued again too, which is no preemption.
        num_reclaimed = engine.counters.handoffs[HandoffEnd.RECLAIMED]
        has_reclaimed, self._num_reclaimed = num_reclaimed > self._num_reclaimed, num_reclaimed
        is_unclear = has_reclaimed and not engine.limits.can_resume_anywhere
        is_chosen = not (engine.is_paused or is_command or is_unclear)
        if engine.counters.preemptions > self._num_preemptions and is_chosen:
            self._check_preemptions(engine)
        self._check_admissions(engine)
        for load in (effect for effect in effects if isinstance(effect, LoadAdapter)):
            self._check_eviction(engine, load)
        table = engine.table
        self._holders = {r: (r.allocation, r.is_long) for r in table.holders}
        self._waiting = {r: r.timeline.entries[-1] for r in table.in_phase[Phase.WAITING]}
        self._num_preemptions = engine.counters.preemptions

    def _check_preemptions(self, engine: Engine) -> None:
        allocations = engine.cache.pool.allocations.values()
        if sum(OWNER not in allocation.holds for allocation in allocations) > 1:
            raise Violation("a request was preempted while other memory was about to return")
        spared = [r for r, (allocation, _) in self._holders.items() if r.allocation is allocation]
        for request, (allocation, was_long) in self._holders.items():
            is_requeued = request.allocation is not allocation and request.phase != Phase.FINISHED
            if is_requeued and request.is_long == was_long:
                for other in (r for r in spared if r.order_key > request.order_key):
                    raise Violation(f"{_name(request)} was preempted before {_name(other)}")

    def _check_admissions(self, engine: Engine) -> None:
        """Only a request that may lack a load slot or an adapter slot can be passed."""
        admitted = [r for r in engine.table.holders if r not in self._holders]
        if not admitted or engine.limits.num_host_blocks:
            return
        for request, entry in self._waiting.items():
            has_kept_waiting = request.timeline.entries[-1] is entry
            if has_kept_waiting and not (request.may_hand_off or request.adapter):
                for other in (r for r in admitted if r.order_key > request.order_key):
                    raise Violation(f"{_name(other)} was admitted before {_name(request)}")

    def _check_eviction(self, engine: Engine, load: LoadAdapter) -> None:
        """An adapter keeps its slot against a request that is behind one of its own."""
        evicted = self._adapters.get(load.slot)
        self._adapters[load.slot] = load.adapter.digest
        taker = min(r.order_key for r in engine.table if r.adapter == load.adapter)
        for request, entry in self._waiting.items():
            is_user = request.adapter not in (None, BROKEN_ADAPTER) and _digest(request) == evicted
            if is_user and request.timeline.entries[-1] is entry and request.order_key < taker:
                raise Violation(f"the adapter of {_name(request)} was evicted for a later request")


def _digest(request: Request) -> str | None:
    return request.adapter.digest if request.adapter else None


def _name(request: Request) -> str:
    return request.labels.response_id
