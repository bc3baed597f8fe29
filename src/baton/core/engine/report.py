"""A worker's part of /state."""

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from baton.core.engine.admission import LOAD_SLOT, PLACE_TO_RUN
from baton.core.engine.blocks import KV_BLOCKS
from baton.core.engine.ledger import Ledger
from baton.core.engine.receiver import Receiver
from baton.core.engine.request import Phase, Request
from baton.core.protocol.links import Links
from baton.core.protocol.messages import Inspect

HANDOFF_ENDS = ("completed", "failed", "cancelled", "reclaimed")
STEP_FIELDS = ("rows", "pairs", "context", "logit_rows")


def report(
    ledger: Ledger, receiver: Receiver, links: Links, inspect: Inspect, is_paused: bool
) -> dict[str, Any]:
    table, pool, limits = ledger.table, ledger.pool, ledger.limits
    state = {
        "requests": {phase.value: len(view) for phase, view in table.in_phase.items()},
        "seats": {"total": limits.num_seats, "held": len(pool.allocations)},
        "blocks": {
            "total": limits.num_blocks,
            "free": pool.num_free,
            "cached": len(pool.cached),
            "held": len(pool.held),
        },
        "handoffs": {
            "open": len(table.loads),
            **{r: ledger.counts[f"handoffs {r}"] for r in HANDOFF_ENDS},
        },
        "drafts": {name: ledger.counts[f"drafts {name}"] for name in ("run", "accepted")},
        "offload": {
            "total": ledger.host.num_slots,
            "cached": len(ledger.host.slot_of),
            "restored": ledger.counts["blocks restored"],
        },
        "adapter_slots": {
            "total": limits.max_loras,
            "held": sum(map(bool, pool.adapters.num_users)),
        },
        "stranded": {
            "transfers": ledger.stranded.num_transfers,
            "bytes": ledger.stranded.num_bytes,
        },
        "steps": ledger.num_steps,
        "preemptions": ledger.counts["preemptions"],
        "limits": _limits(ledger),
        "kv_bytes_per_token": receiver.kv_bytes_per_token,
        "peers": {
            link.name: link.problem or link.state
            for link in links.by_name.values()
            if link.wanted_until is not None
        },
    }
    if inspect.num_requests != 0:
        oldest = sorted(table, key=lambda request: request.rank[1:])
        entries = (_describe(ledger, receiver, request, is_paused) for request in oldest)
        state["detail"] = shorten(entries, inspect.num_requests)
    if inspect.timelines_of is not None:
        state["timelines"] = _timelines(ledger, inspect.timelines_of)
    if inspect.recent_steps:
        state["recent_steps"] = [
            {name: getattr(terms, name) for name in STEP_FIELDS} | {"duration_s": seconds}
            for terms, seconds in ledger.costs.recent
        ]
    return state


def shorten(entries: Iterable[dict[str, Any]], limit: int | None) -> list[dict[str, Any]]:
    """Under a limit, a request's choices in one phase are one entry, and crowd no other out."""
    if limit is None:
        return list(entries)
    kept: dict[tuple[str, str], dict[str, Any]] = {}
    for entry in entries:
        key = (entry["id"], entry["phase"])
        if key not in kept and len(kept) == limit:
            break
        kept.setdefault(key, entry | {"count": 0})["count"] += 1
    return list(kept.values())


def _limits(ledger: Ledger) -> dict[str, Any]:
    """Under the names of their settings."""
    limits, timeouts = ledger.limits, ledger.timeouts
    return {
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "block_size": limits.block_size,
        "num_kv_blocks": limits.num_blocks,
        "max_inflight_loads": limits.max_inflight_loads,
        "max_queued_requests": limits.max_queued_requests,
        "min_remote_tokens": limits.min_remote_tokens,
        "queue_timeout": timeouts.queue_s,
        "request_timeout": timeouts.request_s,
        "target_itl_ms": limits.target_step_s and 1000 * limits.target_step_s,
        "speculative_tokens": limits.max_drafts,
        "pipeline_parallel_size": 1 if limits.lookahead else limits.steps_in_flight,
    }


def _describe(
    ledger: Ledger, receiver: Receiver, request: Request, is_paused: bool
) -> dict[str, Any]:
    handoff, allocation = receiver.handoff_of(request), request.allocation
    peer = handoff.peer if handoff else None
    return {
        "id": request.labels.response_id,
        "client_id": request.labels.client_id,
        "phase": request.phase.value,
        "age_s": round(ledger.context.now - request.born_at, 3),
        "waits_for": _waits_for(ledger, request, peer, is_paused),
        "next_deadline": ledger.context.next_deadline(
            *((kind, request) for kind in ("queue", "kv", "request"))
        ),
        "tokens": {"known": len(request.tokens), "computed": request.num_computed},
        "blocks": len(allocation.blocks) if allocation else 0,
        "holds": sorted(allocation.holds) if allocation else [],
        "peer": peer,
    }


def _waits_for(ledger: Ledger, request: Request, peer: str | None, is_paused: bool) -> str:
    holds = request.allocation.holds if request.allocation else set()
    match request.phase:
        case Phase.RECEIVING:
            return f"KV from {peer}" if peer else "its KV to be written"
        case Phase.PREPARING:
            needs = [("its grammar", request.grammar), ("its adapter", request.adapter)]
            return " and ".join(name for name, need in needs if need)
        case Phase.SENDING:
            return "its KV to be sent"
        case Phase.RUNNING if any(hold.startswith("step") for hold in holds):
            return "its step to end"
        case _ if is_paused:
            return "the pause to end"
        case Phase.RUNNING:
            return KV_BLOCKS if ledger.lacks_block(request) else "the next step"
        case Phase.READY:
            return PLACE_TO_RUN
        case Phase.FOLLOWING if request.leader:
            return f"the prefix of {request.leader[0].labels.response_id}"
        case _:
            head = ledger.table.in_phase[Phase.WAITING][0]
            may_pass = head.shortage == LOAD_SLOT and request.shortage != LOAD_SLOT
            is_next = request is head or may_pass
            return request.shortage if request.shortage and is_next else "its turn"


def _timelines(ledger: Ledger, response_id: str) -> list[dict[str, Any]]:
    """One for each choice and attempt. Times are in seconds since the gateway took the request."""
    found = [(timeline, 0.0) for timeline in ledger.table.ended]
    found += [(r.timeline, ledger.context.now - r.born_at) for r in ledger.table]
    return [
        {
            "is_handoff": timeline.is_fetch,
            "spans": [
                {"phase": phase.value, "start_s": round(start_s, 6), "end_s": round(end_s, 6)}
                for (phase, start_s), (_, end_s) in pairwise([*timeline.entries, (None, age_s)])
                if phase not in (Phase.FINISHED, None)
            ],
        }
        for timeline, age_s in found
        if timeline.response_id == response_id
    ]
