"""Invariants. Most are seen from outside the core, whose own audit might share its mistakes."""

from collections import deque
from collections.abc import Iterator
from typing import Any

from baton.core.engine.engine import Engine
from baton.core.protocol.events import (
    Copy,
    Effect,
    Exit,
    Launch,
    Log,
    Operate,
    ReadKV,
    Received,
    Send,
    Tick,
)
from baton.core.protocol.limits import Limits
from baton.core.protocol.messages import Call, Continue, Heartbeat, Pause, Submit, find_mismatch
from baton.core.protocol.state import Phase, Wait
from baton.core.router.router import Router
from baton.sim.process import Process, WorkerProcess
from baton.sim.world import Violation

# Tables that are sized by the topology or by the limits.
_LASTING = {
    "_occupants",
    "in_phase",
    "ended",
    "workers",
    "_workers",
    "_newest_ids",
    "_cached_by_room",
}
_LASTING |= {"compiled", "_unused", "counts"}
_LASTING_DEADLINES = {"beat", "silence", "redial"}


def check_books(process: Process, event: Any, effects: list[Effect]) -> None:
    if violations := process.machine.audit():
        raise Violation(f"{process.name}: {violations[0]}")


def check_memory(worker: Process, event: Any, effects: list[Effect]) -> None:
    assert isinstance(worker, WorkerProcess)
    pool = worker.engine.cache.pool
    for work in [*worker.in_flight, *(read.effect for read in worker.reader.reads)]:
        for block in (b for b in _blocks_of(work, worker.spec.limits) if b not in pool.held):
            raise Violation(f"{worker.name} let go of block {block} while a step or copy uses it")
    worker.device.scramble(pool.free)


def _blocks_of(work: Launch | Copy | ReadKV, limits: Limits) -> Iterator[int]:
    """The blocks in use. A step skips those before its windows, and snapshots before its start."""
    if not isinstance(work, Launch):
        yield from work.blocks.all if isinstance(work, ReadKV) else work.blocks
        return
    for s in work.step.slices:
        for table, window in zip(s.blocks.tables, limits.windows, strict=True):
            yield from table[max(0, s.start + 1 - window) // limits.block_size if window else 0 :]
        yield from s.blocks.state
        yield from (block for at in s.snapshots if at.position >= s.start for block in at.blocks)


def check_only_stuck_workers_exit(worker: Process, event: Any, effects: list[Effect]) -> None:
    """Neither a slow model nor a freeze of the whole process may set off the step watchdog."""
    assert isinstance(worker, WorkerProcess)
    for effect in effects:
        if isinstance(effect, Exit) and "A step" in (effect.problem or "") and not worker.is_stuck:
            raise Violation(f"{worker.name} gave up a step that was slow, but not stuck")


def check_load_slot_waits(worker: Process, event: Any, effects: list[Effect]) -> None:
    """A request whose prompt is all but cached must not wait for a load slot."""
    assert isinstance(worker, WorkerProcess)
    engine, limits = worker.engine, worker.spec.limits
    if len(engine.table.loads) < limits.max_inflight_loads or engine.status != "serving":
        return
    if limits.windows[0]:
        return  # Admission looks for one block, which a short window need not cover.
    for request in engine.table.in_phase[Phase.WAITING]:
        if request.shortage not in (None, Wait.LOAD_SLOT):
            return  # It lacks something else, and those behind it wait for their turn.
        prefix = engine.cache.match(request)
        is_local = len(request.tokens) - 1 - prefix.length < limits.min_remote_tokens
        if is_local and not request.is_fetch and not prefix.host_slots:
            raise Violation(f"{request.labels.response_id} waits for a load slot needlessly")


def check_fetches_need_a_serving_prefill_worker(
    worker: Process, event: Any, effects: list[Effect]
) -> None:
    """Any other worker would keep a decode worker waiting for KV that another could send now."""
    assert isinstance(worker, WorkerProcess)
    engine = worker.engine
    if (engine.role, engine.status) != ("prefill", "serving"):
        for request in (request for request in engine.table if request.is_fetch):
            name = request.labels.response_id
            raise Violation(f"{worker.name} is {engine.status}, and has a fetch for {name}")


def check_suggested_peers(gateway: Process, event: Any, effects: list[Effect]) -> None:
    assert isinstance(gateway.machine, Router)
    workers = gateway.machine.workers
    for effect in effects:
        if isinstance(effect, Send) and isinstance(effect.message, Submit):
            # The same event may have gone on to remove a worker.
            for peer in (p for p in effect.message.peers if {p, effect.link} <= workers.keys()):
                if find_mismatch(workers[effect.link].fingerprint, workers[peer].fingerprint):
                    raise Violation(f"{effect.link} is sent to {peer}, which has other weights")


class OwnPauseCheck:
    """Only an operator's next command ends a pause that was set for one worker."""

    def __init__(self) -> None:
        self._is_paused = False

    def __call__(self, worker: Process, event: Any, effects: list[Effect]) -> None:
        assert isinstance(worker, WorkerProcess)
        match event:
            case Received(message=Call(command=Pause(), is_for_cluster=False)):
                self._is_paused = True
            case Received(message=Call(command=Continue())):
                self._is_paused = False
        if self._is_paused and not (worker.engine.is_paused or worker.engine.updates.is_reloading):
            raise Violation(f"{worker.name} has lost its own pause")


def check_only_operators_pause(gateway: Process, event: Any, effects: list[Effect]) -> None:
    """A gateway that repeated such a command would undo what was done through another."""
    for effect in () if isinstance(event, Operate) else effects:
        match effect:
            case Send(message=Call(command=Pause() | Continue() as command)):
                raise Violation(f"{gateway.name} repeats {command} to {effect.link}")


def check_no_timer_acts(process: Process, event: Any, effects: list[Effect]) -> None:
    """Without faults, timers only send heartbeats, and heartbeats find nothing amiss."""
    is_beat = isinstance(event, Received) and isinstance(event.message, Heartbeat)
    for effect in effects:
        match effect:
            case Send(message=Heartbeat()) | Log(warning=False):
                continue
        if isinstance(event, Tick) or (is_beat and isinstance(effect, Log | Exit)):
            raise Violation(f"{process.name} needed a timer although nothing failed: {effect}")


def find_leftovers(process: Process) -> Iterator[str]:
    """Once idle, only the last few timelines and the blocks under endless reads may remain."""
    parts: list[object]
    machine = process.machine
    if isinstance(machine, Engine):
        assert isinstance(process, WorkerProcess)
        endless = [read.effect for read in process.reader.reads if read.is_hung]
        pool = machine.cache.pool
        parts = [machine, machine.table, machine.cache, machine.in_flight]
        parts += [machine.scheduler, machine.scheduler.admission]
        parts += [machine.updates, machine.receiver, machine.sender, machine.preparation]
        if len(machine.reads.by_id) != len(endless):
            yield f"{len(machine.reads.by_id)} reads"
        if pool.allocations or pool.held.keys() != {b for read in endless for b in read.blocks.all}:
            yield f"{len(pool.held)} blocks and {len(pool.allocations)} seats"
    else:
        parts = [machine, machine.streams, machine.calls, machine.replica, machine.rollout]
        if any(worker.attempts or worker.prefills for worker in machine.workers.values()):
            yield "load on a worker"
    for part in parts:
        for name, value in vars(part).items():
            if isinstance(value, dict | list | set | deque) and value and name not in _LASTING:
                yield f"{len(value)} entries in {type(part).__name__}.{name}"
    for kind, _ in machine.context.deadlines.pending():
        if kind not in _LASTING_DEADLINES:
            yield f"a {kind} deadline"
