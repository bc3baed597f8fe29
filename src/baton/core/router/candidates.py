"""Finds the workers that could run a stream, and says why a stream ends if none ever will."""

from collections.abc import Collection

from baton.core.protocol.messages import Outcome, Reason, find_mismatch
from baton.core.router.placement import Attempt, Stream, Worker, sort_by_cost

_MAX_PEERS = 2


def find_candidates(
    stream: Stream, decoders: list[Worker], workers: Collection[Worker]
) -> list[Worker]:
    """The decode workers that can take the stream.

    If there is none while weights change, prefill workers and draining workers may stand in.
    """

    def can_take(worker: Worker) -> bool:
        return worker.url not in stream.full_workers and not worker.find_obstacle(stream)

    usual = [worker for worker in decoders if worker.takes_work and can_take(worker)]
    if usual or not any(worker.is_changing for worker in workers):
        return usual
    # A reply that outgrew a stand-in with the old weights might find no worker to go on with.
    others = [
        worker
        for worker in find_stand_ins(decoders, workers)
        if not worker.wanted_version or stream.output or worker.has_room_for(stream, whole=True)
    ]
    if stream.binding.version:
        others += [w for w in workers if w.takes_bound_work and w.boot_id not in stream.doomed]
    return [worker for worker in others if can_take(worker) and worker.has_room_for(stream)]


def find_stand_ins(decoders: list[Worker], workers: Collection[Worker]) -> list[Worker]:
    if not any(worker.is_changing for worker in decoders):
        return []
    return [worker for worker in workers if worker.role == "prefill" and worker.takes_work]


def suggest_prefill(attempt: Attempt, workers: Collection[Worker]) -> tuple[str, ...]:
    """The URLs of the prefill workers that the decode worker may fetch from, the best first."""
    stream, decoder = attempt.stream, attempt.worker
    assert decoder.limits is not None
    threshold = decoder.limits.min_remote_tokens
    if decoder.role != "decode" or stream.length <= threshold:
        return ()
    if chosen := stream.generation.peer:  # An external router has had it compute the prompt.
        return (chosen,)
    usable = [
        worker
        for worker in workers
        if worker.role == "prefill"
        and worker.takes_work
        and not find_mismatch(decoder.fingerprint, worker.fingerprint)
    ]
    best = sort_by_cost(usable, stream)[:_MAX_PEERS]
    if best and attempt.num_uncached > threshold:
        attempt.prefill = best[0]
        attempt.prefill.prefills[attempt.id] = attempt.prefill.count_uncached(stream)
        attempt.prefill.remember(stream)
    return tuple(worker.url for worker in best)


def find_dead_end(stream: Stream, decoders: list[Worker]) -> Outcome | None:
    """How a stream ends if no worker that is up or on its way back can continue it."""
    binding = stream.binding
    if not (binding.is_firm or binding.is_replay):
        return None
    available = [worker for worker in decoders if worker.takes_work or worker.may_return]
    obstacles = [worker.find_lasting_obstacle(stream) for worker in available]
    if None in obstacles:
        return None
    alike = (w for w in available if w.fingerprint == binding.fingerprint and not w.is_changing)
    if stream.output and stream.generation.max_tokens is None and any(alike):
        return Outcome(Reason.LENGTH)  # With no max_tokens, a full context is a normal end.
    causes = "; ".join(filter(None, obstacles))
    problem = f"The worker that began this reply is gone, and none can continue it: {causes}."
    return Outcome(Reason.UNAVAILABLE, problem, would_recur=binding.is_replay)
