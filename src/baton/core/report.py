"""A worker's part of /state."""

from typing import Any

from baton.core.audit import audit
from baton.core.ledger import Ledger
from baton.core.links import Links
from baton.core.messages import Inspect
from baton.core.receiver import Receiver
from baton.core.request import Request

_HANDOFF_ENDS = ("completed", "failed", "cancelled", "reclaimed")


def report(ledger: Ledger, receiver: Receiver, links: Links, inspect: Inspect) -> dict[str, Any]:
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
            **{r: ledger.counts[f"handoffs {r}"] for r in _HANDOFF_ENDS},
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
        "step_costs": ledger.costs.rates._asdict(),
        "preemptions": ledger.counts["preemptions"],
        "max_model_len": limits.max_model_len,
        "peers": {
            link.name: link.problem or link.state
            for link in links.by_name.values()
            if link.wanted_until is not None
        },
    }
    if inspect.audit:
        state["violations"] = audit(ledger, receiver, links)
    if inspect.detail:
        state["detail"] = [_describe(ledger, receiver, request) for request in table]
    return state


def _describe(ledger: Ledger, receiver: Receiver, request: Request) -> dict[str, Any]:
    now, deadlines = ledger.context.now, ledger.context.deadlines
    due = {kind: deadlines.when((kind, request)) for kind in ("queue", "kv", "request")}
    when, kind = min((when, kind) for kind, when in due.items() if when is not None)
    handoff, allocation = receiver.handoff_of(request), request.allocation
    return {
        "id": request.labels.response_id,
        "client_id": request.labels.client_id,
        "phase": request.phase.value,
        "age_s": round(now - request.born_at, 3),
        "next_deadline": {"kind": kind, "in_s": round(when - now, 3)},
        "tokens": {"known": len(request.tokens), "computed": request.num_computed},
        "blocks": len(allocation.blocks) if allocation else 0,
        "holds": sorted(allocation.holds) if allocation else [],
        "peer": handoff.peer if handoff else None,
    }
