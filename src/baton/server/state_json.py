"""Turns the core's reports into the JSON of /state, in words that name the flags to change."""

from typing import Any

from msgspec import to_builtins

from baton.core.protocol.limits import Limits, Timeouts
from baton.core.protocol.state import RequestState, TimelineState, Wait, Waiter, WorkerState

WAITS = {
    Wait.SEAT: "a seat",
    Wait.KV_BLOCKS: "KV blocks (--kv-cache-memory)",
    Wait.ADAPTER_SLOT: "an adapter slot (--max-loras)",
    Wait.LOAD_SLOT: "a load slot (--max-inflight-loads)",
    Wait.PLACE_TO_RUN: "a place among the running (--max-num-seqs)",
    Wait.EARLIER_PROMPTS: "the prompts before it (--max-num-batched-tokens)",
    Wait.TURN: "its turn",
    Wait.GRAMMAR: "its grammar",
    Wait.ADAPTER: "its adapter",
    Wait.GRAMMAR_AND_ADAPTER: "its grammar and its adapter",
    Wait.PREFIX: "the prefix of {}",
    Wait.REMOTE_KV: "KV from {}",
    Wait.KV_WRITE: "its KV to be written",
    Wait.KV_SEND: "its KV to be sent",
    Wait.STEP_END: "its step to end",
    Wait.NEXT_STEP: "the next step",
    Wait.PAUSE_END: "the pause to end",
    Wait.ANY_WORKER: "a decode worker",
    Wait.ANSWER: "{} to answer",
}


def render_worker(state: WorkerState) -> dict[str, Any]:
    limits, counters = state.limits, state.counters
    requests, timelines = state.requests, state.timelines
    optional = {
        "detail": None if requests is None else list(map(_render_request, requests)),
        "timelines": None if timelines is None else list(map(_render_timeline, timelines)),
        "recent_steps": to_builtins(state.recent_steps),
        "violations": state.violations,
    }
    return {
        "requests": {phase.value: count for phase, count in state.num_requests.items()},
        "seats": {"total": limits.num_seats, "held": state.num_held_seats},
        "blocks": {
            "total": limits.num_blocks,
            "free": state.num_free_blocks,
            "cached": state.num_cached_blocks,
            "held": state.num_held_blocks,
        },
        "cache": {
            "block_bytes": limits.block_bytes(state.kv_bytes_per_token),
            "windows": limits.windows,
            "state_blocks": limits.state_blocks,
            "snapshot_interval": limits.snapshot_interval,
            "handoff_snapshot_interval": limits.handoff_snapshot_interval,
            "longest_sequence": limits.pool_tokens,
            "held": to_builtins(state.held_blocks),
            "received": counters.blocks_received,
        },
        "handoffs": {"open": state.num_loads, **to_builtins(counters.handoffs)},
        "drafts": {"run": counters.drafts_run, "accepted": counters.drafts_accepted},
        "offload": {
            "total": limits.num_host_blocks,
            "cached": state.num_host_blocks,
            "restored": counters.blocks_restored,
        },
        "adapter_slots": {"total": limits.max_loras, "held": state.num_held_adapter_slots},
        "stranded": {"transfers": state.num_stranded_transfers, "bytes": state.num_stranded_bytes},
        "steps": counters.steps,
        "preemptions": counters.preemptions,
        "limits": _render_limits(limits, state.timeouts),
        "kv_bytes_per_token": state.kv_bytes_per_token,
        "peers": state.peers,
    } | {name: value for name, value in optional.items() if value is not None}


def render_waiter(waiter: Waiter) -> dict[str, Any]:
    deadline = waiter.next_deadline
    return {
        "id": waiter.id,
        "client_id": waiter.client_id,
        "phase": waiter.phase,
        "age_s": round(waiter.age_s, 3),
        "waits_for": WAITS[waiter.waits_for].format(waiter.waits_on),
        "next_deadline": {"kind": deadline.kind, "in_s": round(deadline.in_s, 3)},
    } | ({} if waiter.count is None else {"count": waiter.count})


def _render_request(request: RequestState) -> dict[str, Any]:
    return render_waiter(request) | {
        "tokens": {"known": request.num_tokens, "computed": request.num_computed},
        "blocks": request.num_blocks,
        "holds": request.holds,
        "peer": request.peer,
    }


def _render_timeline(timeline: TimelineState) -> dict[str, Any]:
    spans = [
        {
            "phase": span.phase.value,
            "start_s": round(span.start_s, 6),
            "end_s": round(span.end_s, 6),
        }
        for span in timeline.spans
    ]
    return {"is_handoff": timeline.is_handoff, "spans": spans}


def _render_limits(limits: Limits, timeouts: Timeouts) -> dict[str, Any]:
    """The limits, under the names of their settings."""
    return {
        "max_model_len": limits.max_model_len,
        "max_num_seqs": limits.max_num_seqs,
        "max_num_batched_tokens": limits.max_num_batched_tokens,
        "block_size": limits.block_size,
        "num_kv_blocks": limits.num_kv_blocks,
        "max_inflight_loads": limits.max_inflight_loads,
        "max_queued_requests": limits.max_queued_requests,
        "min_remote_tokens": limits.min_remote_tokens,
        "queue_timeout": timeouts.queue_s,
        "request_timeout": timeouts.request_s,
        "target_itl_ms": limits.target_step_s and 1000 * limits.target_step_s,
        "speculative_tokens": limits.max_drafts,
        "pipeline_parallel_size": limits.pipeline_parallel_size,
        "workers_sharing_experts": limits.num_members,
        "workers_sharing_cores": limits.num_sharing,
    }
