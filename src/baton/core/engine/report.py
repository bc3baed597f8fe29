"""Takes a snapshot of a worker, for /state, /metrics and the dashboard."""

from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING

from msgspec.structs import replace

from baton.core.engine.request import Request
from baton.core.protocol.messages import Inspect
from baton.core.protocol.state import (
    HeldBlocks,
    Phase,
    RequestState,
    StepRecord,
    TimelineState,
    Wait,
    WorkerState,
    shorten,
)
from baton.core.protocol.step import NO_BLOCK

if TYPE_CHECKING:
    from baton.core.engine.engine import Engine


def report(engine: "Engine", inspect: Inspect) -> WorkerState:
    table, pool, counters = engine.table, engine.cache.pool, engine.counters
    response_id = inspect.timelines_of
    stranded = {block for read in engine.reads.stranded for block in read.blocks}
    return WorkerState(
        limits=engine.limits,
        timeouts=engine.timeouts,
        kv_bytes_per_token=engine.kv_bytes_per_token,
        counters=replace(counters, handoffs=counters.handoffs.copy()),
        num_requests={phase: len(view) for phase, view in table.in_phase.items()},
        num_loads=len(table.loads),
        num_held_seats=len(pool.allocations),
        num_free_blocks=pool.num_free,
        num_cached_blocks=len(pool.cached),
        num_held_blocks=len(pool.held),
        held_blocks=_count_held(engine),
        num_host_blocks=len(engine.cache.host.slot_of),
        num_held_adapter_slots=sum(map(bool, pool.adapters.num_users)),
        num_stranded_transfers=engine.reads.num_stranded_handoffs,
        num_stranded_bytes=len(stranded) * engine.limits.block_bytes(engine.kv_bytes_per_token),
        peers={
            link.name: link.problem or link.state
            for link in engine.links.by_name.values()
            if link.wanted_until is not None and link.name not in engine.lockstep.members
        },
        requests=None if inspect.num_requests == 0 else _requests(engine, inspect.num_requests),
        timelines=None if response_id is None else _timelines(engine, response_id),
        recent_steps=_recent_steps(engine) if inspect.recent_steps else None,
        violations=engine.audit() if inspect.audit else None,
    )


def _count_held(engine: "Engine") -> HeldBlocks:
    allocations, num_full = (
        engine.cache.pool.allocations.values(),
        engine.limits.windows.count(None),
    )

    def count(parts: Iterable[tuple[int, ...]]) -> int:
        return len({*chain(*parts)} - {NO_BLOCK})

    return HeldBlocks(
        full_attention=count(t for a in allocations for t in a.blocks.tables[:num_full]),
        windows=count(t for a in allocations for t in a.blocks.tables[num_full:]),
        state=count(a.blocks.state for a in allocations),
        snapshots=count(blocks for a in allocations for blocks in a.snapshots.values()),
    )


def _requests(engine: "Engine", limit: int | None) -> list[RequestState]:
    oldest = sorted(engine.table, key=lambda request: request.order_key[1:])
    steps = engine.in_flight.steps
    stepping = {work.request for _, parts in steps for work in parts if work.is_current}
    return shorten((_describe(engine, r, r in stepping) for r in oldest), limit)


def _describe(engine: "Engine", request: Request, is_in_step: bool) -> RequestState:
    handoff, allocation = engine.receiver.handoff_of(request), request.allocation
    peer = handoff.peer if handoff else None
    return RequestState(
        id=request.labels.response_id,
        client_id=request.labels.client_id,
        phase=request.phase.value,
        age_s=engine.context.now - request.born_at,
        waits_for=Wait.STEP_END if is_in_step else _find_wait(engine, request, peer),
        waits_on=request.leader[0].labels.response_id if request.leader else peer,
        next_deadline=engine.context.next_deadline(
            *((kind, request) for kind in ("queue", "kv", "request"))
        ),
        num_tokens=len(request.tokens),
        num_computed=request.num_computed,
        num_blocks=len(allocation.held) if allocation else 0,
        holds=sorted(allocation.holds) if allocation else [],
        peer=peer,
    )


def _find_wait(engine: "Engine", request: Request, peer: str | None) -> Wait:
    match request.phase:
        case Phase.RECEIVING:
            return Wait.REMOTE_KV if peer else Wait.KV_WRITE
        case Phase.PREPARING if request.grammar and request.adapter:
            return Wait.GRAMMAR_AND_ADAPTER
        case Phase.PREPARING:
            return Wait.GRAMMAR if request.grammar else Wait.ADAPTER
        case Phase.SENDING:
            return Wait.KV_SEND
        case _ if engine.is_paused:
            return Wait.PAUSE_END
        case Phase.RUNNING:
            is_full = engine.cache.capacity(request) <= request.num_computed
            return Wait.KV_BLOCKS if is_full else Wait.NEXT_STEP
        case Phase.READY:
            return Wait.PLACE_TO_RUN
        case Phase.FOLLOWING:
            return Wait.PREFIX
        case _:
            # Only the first request with a shortage names it. The others wait for their turn.
            head = engine.table.in_phase[Phase.WAITING][0]
            is_passed = head.shortage in (Wait.LOAD_SLOT, Wait.ADAPTER_SLOT)
            is_next = request is head or (is_passed and request.shortage is not head.shortage)
            return request.shortage if request.shortage and is_next else Wait.TURN


def _timelines(engine: "Engine", response_id: str) -> list[TimelineState]:
    found = [(timeline, 0.0) for timeline in engine.table.ended]
    found += [(r.timeline, engine.context.now - r.born_at) for r in engine.table]
    return [own.describe(age_s) for own, age_s in found if own.response_id == response_id]


def _recent_steps(engine: "Engine") -> list[StepRecord]:
    return [
        StepRecord(int(t.rows), int(t.pairs), int(t.context), int(t.logit_rows), *timing)
        for t, *timing in engine.costs.recent
    ]
