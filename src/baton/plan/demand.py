"""Estimates how much work a load is, and finds targets that no number of workers can meet."""

from dataclasses import replace

from msgspec import structs

from baton.bench.summary import describe_targets
from baton.bench.workloads import Lane
from baton.core.engine.costs import Terms
from baton.plan.estimate import Estimate
from baton.plan.profile import Capacity, Profile
from baton.plan.rounds import play
from baton.plan.trial import Question, Split, shape_of, total_tokens

_USUAL_BATCH = 16  # streams in a step, for a first guess


def room_for_a_request(profile: Profile) -> tuple[str, int]:
    """The setting that limits a request's tokens, and how many it allows."""
    limit = min(profile.prefill.max_model_len, profile.decode.max_model_len)
    pool = profile.limits(profile.decode).pool_tokens
    return ("max_model_len", limit) if limit <= pool else ("num_kv_blocks", pool)


def count_too_long(lane: Lane, profile: Profile) -> tuple[int, str]:
    """How many requests no worker could hold, and a sentence that says so."""
    name, room = room_for_a_request(profile)
    lengths = list(map(total_tokens, lane.requests))
    count = sum(length > room for length in lengths)
    return count, (
        f"{count:,} of the {len(lengths):,} requests exceed a worker's {room:,} tokens, and fail "
        f"on any split; the longest has {max(lengths):,}. Raise the limit with --set {name}=N, or "
        "lower a trace's --length-scale."
    )


def guess_workers(question: Question) -> tuple[float, float]:
    """Roughly how many workers the prompts and the output tokens would keep busy."""
    profile, lane = question.profile, question.lane
    chunk = profile.prefill.max_num_batched_tokens
    batch = min(_USUAL_BATCH, profile.decode.max_num_seqs)
    prompts_s = output_s = 0.0
    seen: set[tuple[int, int]] = set()
    for request in lane.requests:
        shape = shape_of(request)
        new = shape.length - sum(length for _, length in seen.intersection(shape.blocks))
        seen.update(shape.blocks)
        middle = shape.length - new / 2
        prompts_s += new / chunk * profile.costs.predict(Terms(chunk, chunk * middle, middle))
        context = batch * (shape.length + request.output_len / 2)
        step_s = profile.costs.predict(Terms(batch, context, context, batch))
        output_s += request.output_len * step_s / batch
    span_s = lane.requests[-1].at_s
    if not span_s:  # The requests are a closed loop's, or come all at once.
        span_s = (prompts_s + output_s) * batch / (lane.num_clients or len(lane.requests))
    # The costs of workers that share cores are for a step on the cores of them all.
    scale = profile.workers_sharing_cores / span_s
    return prompts_s * scale, output_s * scale


def explain_impossible(question: Question, share: float, num_processes: int | None) -> str | None:
    """Why no number of workers can serve this share of the load, if that is so."""
    total = len(question.lane.requests)
    count, too_long = count_too_long(question.lane, question.profile)
    if (total - count) / total < share - 1e-12:
        return too_long
    tried = []
    for split in (Split(0, 1), Split(1, 1)):
        tried.append(play(_unloaded(question), [split], num_processes)[split])
        if tried[-1].serves(share):
            return None
    return _describe_unloaded(max(tried, key=lambda figures: figures.share), question.targets_ms)


def _unloaded(question: Question) -> Question:
    """The requests one at a time, on all the measured cores, with a cache that forgets nothing."""
    profile, shapes = question.profile, [shape_of(request) for request in question.lane.requests]
    has_shared = any(length for shape in shapes for _, length in shape.blocks)
    num_tokens = sum(map(total_tokens, question.lane.requests))

    def enlarge(capacity: Capacity) -> Capacity:
        num_blocks = capacity.num_kv_blocks + has_shared * num_tokens // capacity.block_size
        _, room = room_for_a_request(profile)
        return structs.replace(capacity, num_kv_blocks=num_blocks, max_model_len=room)

    roomy = structs.replace(
        profile,
        prefill=enlarge(profile.prefill),
        decode=enlarge(profile.decode),
        workers_sharing_cores=1,
    )
    lane = Lane([replace(request, at_s=0.0) for request in question.lane.requests], num_clients=1)
    return replace(question, profile=roomy, lane=lane)


def _describe_unloaded(figures: Estimate, targets_ms: dict[str, float]) -> str:
    missed = [
        f"{name} is {spread.p50:,.1f} ms at the median and {spread.max:,.1f} ms at worst"
        for name, target_ms in targets_ms.items()
        if (spread := figures.latency_ms[name]) and spread.max > target_ms
    ]
    missed += [f"{figures.failed:,} fail ({error.rstrip('.')})" for error in figures.failures][:1]
    return (
        f"Even alone on idle workers, only {percent(figures.share)} of the requests meet "
        f"{describe_targets(targets_ms)}: {'; '.join(missed)}. Raise the targets, lower "
        "--attainment, or measure faster workers."
    )


def percent(share: float) -> str:
    """The share is rounded down, so that 100% means all requests."""
    return f"{int(1000 * share + 1e-9) / 10:.1f}%"
