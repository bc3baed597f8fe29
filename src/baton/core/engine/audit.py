"""Recomputes a worker's bookkeeping from its requests, and lists every disagreement."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import chain
from typing import TYPE_CHECKING

from baton.core.engine.blocks import OWNER, Allocation
from baton.core.engine.in_flight import CopyKind
from baton.core.engine.matching import key_of
from baton.core.engine.request import Request, by_order
from baton.core.protocol.limits import Limits
from baton.core.protocol.state import QUEUED, Phase
from baton.core.protocol.step import NO_BLOCK

if TYPE_CHECKING:
    from baton.core.engine.engine import Engine


def audit(engine: "Engine") -> list[str]:
    requests = [r for owned in engine.table.by_link.values() for r in owned.values()]
    faults: list[str] = []
    for check in (_views, _caps, _holds, _adapters, _preparations, _waits):
        faults += check(engine, requests)
    faults += [*_blocks(engine), *_rows(engine)]
    return faults + [f"{_name(r)} {fault}" for r in requests for fault in _progress(engine, r)]


def check_seats(limits: Limits, buffers: dict[str, int]) -> str | None:
    """Before the first request: whatever admission lets in must find a place in every buffer."""
    num_admitted = limits.max_running * limits.steps_in_flight + limits.max_inflight_loads
    if limits.num_seats < num_admitted:
        return (
            f"Admission allows {num_admitted:,} requests, but there are {limits.num_seats:,} seats."
        )
    for name, size in buffers.items():
        if size < limits.num_seats:
            return f"There are {limits.num_seats:,} seats, but the {name} have room for {size:,}."
    return None


def _tally(items: Iterable[Hashable]) -> dict[Hashable, int]:
    """The simulator audits after every event, for which `Counter` is too slow."""
    counts: dict[Hashable, int] = {}
    for item in items:
        counts[item] = counts.get(item, 0) + 1
    return counts


def _name(request: Request) -> str:
    return f"{request.phase} request {request.labels.response_id}"


def _views(engine: "Engine", requests: list[Request]) -> Iterator[str]:
    table = engine.table
    views = [*table.in_phase.items(), ("holders", table.holders), ("loads", table.loads)]
    expected = defaultdict(list)
    for request in sorted(requests, key=by_order):
        if request.phase is Phase.FINISHED:
            yield f"{_name(request)} is still in the table"
            continue
        for view in table.views_of(request):
            expected[id(view)].append(request)
    for name, view in views:
        if view != expected.get(id(view), []):
            yield f"the {name} view lists {len(view)} requests; {len(expected[id(view)])} belong"
    if table.work != (work := sum(request.work for request in requests)):
        yield f"the table counts {table.work} tokens of work; its requests have {work}"


def _caps(engine: "Engine", requests: list[Request]) -> Iterator[str]:
    limits = engine.limits
    phases = [request.phase for request in requests]
    num_loads = phases.count(Phase.RECEIVING) + phases.count(Phase.READY)
    num_loads += sum(r.is_fetch and r.phase in (Phase.RUNNING, Phase.SENDING) for r in requests)
    step_sizes = [sum(s.max_rows for s in step.slices) for step, _ in engine.in_flight.steps]
    for name, count, cap in (
        ("running requests", phases.count(Phase.RUNNING), limits.max_num_seqs),
        ("loads in flight", num_loads, limits.max_inflight_loads),
        ("steps in flight", len(step_sizes), limits.steps_in_flight),
        ("tokens in a step", max(step_sizes, default=0), limits.max_num_batched_tokens),
    ):
        if count > cap:
            yield f"{count} {name} exceed the limit of {cap}"


def _holds(engine: "Engine", requests: list[Request]) -> Iterator[str]:
    pool = engine.cache.pool
    expected: dict[Allocation, set[str]] = defaultdict(set)
    for request in requests:
        if request.allocation is not None:
            expected[request.allocation].add(OWNER)
    for step, parts in engine.in_flight.steps:
        for work in parts:
            expected[work.allocation].add(f"step {step.id}")
    for id, work in engine.in_flight.copies.items():
        expected[work.allocation].add(f"copy {id}")
    for allocation, holders in expected.items():
        if pool.allocations.get(allocation.seat) is not allocation:
            yield f"seat {allocation.seat} was released while held by {sorted(holders)}"
    for seat, allocation in pool.allocations.items():
        if allocation.holds != (holders := expected.get(allocation, set())) or not holders:
            yield f"seat {seat} has holds {sorted(allocation.holds)} but users {sorted(holders)}"
    if sorted([*pool.free_seats, *pool.allocations]) != list(range(engine.limits.num_seats)):
        yield (
            f"{len(pool.free_seats)} free and {len(pool.allocations)} held seats are not "
            f"the {engine.limits.num_seats} there are"
        )


def _blocks(engine: "Engine") -> Iterator[str]:
    pool = engine.cache.pool
    tables: list[Sequence[int]] = [a.held for a in pool.allocations.values()]
    tables += [copy.blocks for copy in engine.in_flight.copies.values()]
    tables += [read.blocks for read in engine.reads.stranded]
    if _tally(chain(*tables)) != dict(pool.held):
        yield "the counts of held blocks differ from the allocations"
    if sorted([*pool.free, *pool.cached, *pool.held]) != list(range(pool.num_touched)):
        yield "a block is lost, or is more than one of free, cached and held"
    if {block: digest for digest, block in pool.block_of.items()} != pool.hash_of:
        yield "the prefix cache's two indexes disagree"
    if not pool.hash_of.keys() >= pool.cached.keys() or pool.hash_of.keys() & pool.free:
        yield "a cached block has no hash, or a free block has one"
    if sorted(engine.cache.host.slot_of.values()) != list(range(len(engine.cache.host.slot_of))):
        yield "a slot of the host tier is lost or used twice"


def _adapters(engine: "Engine", requests: list[Request]) -> Iterator[str]:
    slots = engine.cache.pool.adapters
    users = [allocation.adapter_slot for allocation in engine.cache.pool.allocations.values()]
    users += engine.preparation.loading
    if slots.num_users != [users.count(slot) for slot in range(engine.limits.max_loras)]:
        yield f"the adapter slots count {slots.num_users} users, which the allocations do not"
    for request in requests:
        slot = request.allocation.adapter_slot if request.allocation else None
        held = None if slot is None else slots.digests[slot]
        if request.allocation and held != (request.adapter.digest if request.adapter else None):
            yield f"{_name(request)} has another adapter in its slot"


def _preparations(engine: "Engine", requests: list[Request]) -> Iterator[str]:
    grammars = [request.grammar for request in requests if request.grammar is not None]
    if dict(engine.preparation.num_users) != _tally(grammars):
        yield "the counts of the grammars' users differ from the requests"
    loading = {engine.cache.pool.adapters.digests[slot] for slot in engine.preparation.loading}
    for request in requests:
        lacks_adapter = request.adapter is not None and request.adapter.digest in loading
        lacks_grammar = engine.preparation.lacks_grammar(request)
        if request.phase is Phase.PREPARING and not (lacks_grammar or lacks_adapter):
            yield f"{_name(request)} waits for nothing"
        if request.allocation and (lacks_grammar or lacks_adapter):
            yield f"{_name(request)} was admitted before it was prepared"


def _waits(engine: "Engine", requests: list[Request]) -> Iterator[str]:
    """Each wait has a deadline and someone to end it, and no deadline outlives its request."""
    deadlines = engine.context.deadlines
    copies = engine.in_flight.copies.values()
    restoring = {c.request for c in copies if c.kind is CopyKind.RESTORE and c.is_current}
    for request in requests:
        if deadlines.when(("request", request)) is None:
            yield f"{_name(request)} has no deadline"
        if request.link not in engine.links.by_name:
            yield f"{_name(request)} has outlived its owner's link"
        if request.phase is Phase.RECEIVING and not (
            engine.receiver.handoff_of(request) or request in restoring
        ):
            yield f"{_name(request)} waits for nothing"
    for handoff in engine.receiver.handoffs.values():
        if handoff.request.phase is not Phase.RECEIVING:
            yield f"{_name(handoff.request)} still has a handoff"
        if deadlines.when(("kv", handoff.request)) is None:
            yield f"the handoff of {_name(handoff.request)} has no deadline"
    for copy in copies:
        if copy.kind is CopyKind.OFFER and copy.request.phase is Phase.FINISHED:
            yield f"{_name(copy.request)} still has blocks on offer"
        if copy.kind is CopyKind.READ and copy.is_current and copy.request.phase != Phase.RECEIVING:
            yield f"{_name(copy.request)} uses blocks that a read may overwrite"
    for read in engine.reads.by_id.values():
        deadline = ("read", read.peer) if read.state == "running" else ("cancel", read.id)
        if read.state != "stranded" and deadlines.when(deadline) is None:
            yield f"a {read.state} read from {read.peer} has no deadline"
    for kind, owner in deadlines.pending():
        if isinstance(owner, Request) and owner.phase is Phase.FINISHED:
            yield f"{_name(owner)} still has a {kind} deadline"
        elif isinstance(owner, Request) and kind == "queue" and owner.allocation:
            yield f"{_name(owner)} is admitted and still has a queue deadline"


def _rows(engine: "Engine") -> Iterator[str]:
    """Each row that is scheduled but not computed must be in a step, even after rejected drafts."""
    in_flight: dict[Request, int] = defaultdict(int)
    for step, parts in engine.in_flight.steps:
        for s, work in zip(step.slices, parts, strict=True):
            in_flight[work.request] += s.max_rows * work.is_current
    for request in engine.table.in_phase[Phase.RUNNING]:
        if (due := request.num_scheduled - request.num_computed) != in_flight[request]:
            yield f"{_name(request)} awaits {due} rows, but {in_flight[request]} are in steps"


def _progress(engine: "Engine", request: Request) -> Iterator[str]:
    allocation = request.allocation
    if (allocation is None) != (request.phase in QUEUED):
        yield "has memory" if allocation else "has no memory"
    known, most = len(request.tokens), max(len(request.tokens), request.max_length - 1)
    if request.num_computed > known or not request.num_computed <= request.num_scheduled <= most:
        yield f"has {request.num_computed} tokens computed and {request.num_scheduled} scheduled"
    if allocation is None:
        return
    if request.num_scheduled > engine.cache.capacity(request):
        yield "has more tokens scheduled than its blocks hold"
    yield from _contents(engine, request, allocation)


def _contents(engine: "Engine", request: Request, allocation: Allocation) -> Iterator[str]:
    """A block is in the prefix cache only once it is written, and only under its own key."""
    limits, hash_of = engine.limits, engine.cache.pool.hash_of
    restores = engine.in_flight.copies_of(CopyKind.RESTORE, request).values()
    # The blocks between those that are being restored may come from the pool.
    num_known = max([request.num_computed, *(copy.end for copy in restores if copy.is_current)])
    tables = allocation.blocks.tables
    cells = [(row, i, block) for i, table in enumerate(tables) for row, block in enumerate(table)]
    for position, blocks in allocation.snapshots.items():
        row = position // limits.block_size - 1
        cells += [(row, i, block) for i, block in enumerate(blocks, len(tables))]
    for row, column, block in (cell for cell in cells if cell[2] in hash_of):
        if row >= num_known // limits.block_size:
            yield f"shares block {block} before it is written"
        elif hash_of[block] != key_of(request.hashes[row], column):
            yield f"holds block {block}, which is another prefix's"
    if not hash_of.keys().isdisjoint(allocation.blocks.state):
        yield "shares the state that its steps overwrite"
    starts = limits.window_starts(request.num_computed)
    for table, start in zip(tables, map(min, starts, request.wanted_from or starts), strict=True):
        if any(block != NO_BLOCK for block in table[: start // limits.block_size]):
            yield "holds a block that has left its window"
