"""Places each stream on a decode worker, keeps its tokens, and resumes it if that worker is lost.

Theory of operation

A *stream* is one choice of one request, as the client sees it. An *attempt* is one submission of
that stream to a decode worker. An open stream either has exactly one attempt, or is in `unplaced`
and waits for a worker under a deadline. Every stream ends in `Streams.end`, exactly once.

Placing. The stream goes to the decode worker with the least work to do, counting the part of the
prompt that the worker has probably not cached. The `Submit` suggests up to two prefill workers.
The decode worker fetches KV from them itself, or computes the prompt if they fail, so the router
never has to recover from the loss of a prefill worker.

Resuming. The router keeps every token that it has delivered. When a worker is lost, each of its
streams is submitted again with those tokens as `output`, and the new worker continues after them.
Only a worker with the same fingerprint (weights, dtypes and so on) may continue a begun reply, or
run another of its choices.
Each attempt has a new id, so late messages from an old attempt are ignored. For example:

    to decode-0     Submit(id=1, output=[])
    from decode-0   Output(id=1, [a, b])           the client gets a and b
    decode-0 dies                                  the stream is unplaced, with one strike
    to decode-1     Submit(id=2, output=[a, b])
    from decode-1   Output(id=2, [c])              the client gets c, and the strike is cleared

Standing in. Every worker can generate. While decode workers are changing their weights, a stream
that none of them can take goes to a prefill worker, so that even a single pair has no downtime.

Poison. A request may itself be what crashes workers, and resuming it for ever would crash them
all. A stream therefore gets a *strike* when its worker is lost while running it, and a new token
clears its strikes. At `MAX_STRIKES` the stream ends with an error. Innocent streams in the same
batch collect the same strikes, so last tries run one at a time, which separates them from the
culprit. Workers that share their experts end together, which counts as one loss for each of their
streams.
"""

from collections.abc import Iterator
from typing import assert_never

from msgspec.structs import replace

from baton.core.protocol import outcomes
from baton.core.protocol.context import Context
from baton.core.protocol.events import (
    Deliver,
    DeliverPromptLogprobs,
    Log,
    OpenStream,
    RouterEffect,
    StreamEnded,
)
from baton.core.protocol.limits import Timeouts
from baton.core.protocol.messages import (
    Cancel,
    Fetching,
    Finished,
    Outcome,
    Output,
    PromptLogprobs,
    Reason,
    Started,
    Submit,
)
from baton.core.protocol.prefixes import cache_key, extend_hashes
from baton.core.protocol.state import Wait, Waiter
from baton.core.protocol.step import Token
from baton.core.router.candidates import (
    find_candidates,
    find_dead_end,
    find_stand_ins,
    suggest_prefill,
)
from baton.core.router.placement import PREFIX_BLOCK, Attempt, Binding, Stream, Worker, sort_by_cost
from baton.core.router.policy import PlacementPolicy

MAX_STRIKES = 3
"""A stream ends when this many workers in a row were lost while running it, with no new token."""
MAX_LOSSES = 8
"""A stream also ends when this many workers in all were lost while they had it."""

_NO_WORKER = Outcome(Reason.UNAVAILABLE, "No decode worker is available.")
_RECONNECTION = ("reconnection", None)


class Streams:
    def __init__(
        self,
        context: Context[RouterEffect],
        timeouts: Timeouts,
        max_queued: int,
        workers: dict[str, Worker],
        policy: PlacementPolicy,
        max_model_len: int | None,
    ) -> None:
        self.by_id: dict[int, Stream] = {}
        self.unplaced: dict[int, Stream] = {}
        self.num_resumes = 0
        self.num_orphans = 0  # streams that ended because no worker had their weights any more
        self._context = context
        self._timeouts = timeouts
        self._max_queued = max_queued
        self._workers = workers
        self._policy = policy
        self._own_limit = max_model_len
        self._on_last_try: Stream | None = None  # the one stream that is on its last try

    @property
    def decoders(self) -> list[Worker]:
        return self._policy.decoders(self._workers)

    @property
    def stand_ins(self) -> list[Worker]:
        return find_stand_ins(self.decoders, self._workers.values())

    @property
    def max_model_len(self) -> int | None:
        """The lowest limit of the router and its workers, so that any of them can take a stream."""
        known = [limits.max_model_len for w in self._workers.values() if (limits := w.limits)]
        return min(filter(None, [self._own_limit, *known]), default=None)

    def find(self, name: str) -> list[Stream]:
        """The open choices of the newest request with this response id or client's id."""
        found = [stream for stream in self.by_id.values() if name in stream.generation.labels.names]
        return [s for s in found if s.generation.labels == found[-1].generation.labels]

    def describe_unseen(self, answered: set[str]) -> Iterator[Waiter]:
        """For /state: the streams that are on none of the workers that answered, oldest first."""
        for stream in self.by_id.values():
            if not (stream.attempt and stream.attempt.worker.url in answered):
                yield self._describe(stream)

    def open(self, event: OpenStream, refusal: Outcome | None) -> None:
        generation = event.generation
        stream = Stream(event.stream, generation, self._context.now, [], sibling=event.sibling)
        if first := self.by_id.get(event.first or event.sibling or 0):
            stream.binding = first.binding
        elif event.version:
            stream.binding = Binding(event.version, is_replay=True)
        self.by_id[stream.id] = stream
        if refusal := refusal or self._refuse_oversize(stream):
            self.end(stream, refusal)
            return
        timeout_s = self._timeouts.request_s
        timed_out = outcomes.request_timeout(timeout_s)
        left_s = timeout_s - event.age_s
        self._context.after(left_s, ("request", stream), lambda: self.end(stream, timed_out))
        if sibling := self.by_id.get(stream.sibling or 0):
            stream.hashes = sibling.hashes
        elif len(self._workers) > 1:
            key = cache_key(generation.salt, generation.adapter)
            extend_hashes(stream.hashes, generation.prompt, PREFIX_BLOCK, key)
        if self._place(stream):
            return
        if not (self._expects_decoder() or any(worker.takes_work for worker in self.decoders)):
            self.end(stream, _NO_WORKER)
        elif len(self.unplaced) >= self._max_queued:
            self.end(stream, outcomes.queue_full(self._max_queued))
        else:
            self._wait(stream)

    def end(self, stream: Stream, outcome: Outcome, tokens: tuple[Token, ...] = ()) -> None:
        """End a stream, and cancel its attempt if it has one. Every stream ends here."""
        if attempt := stream.attempt:
            self._context.send(attempt.worker.url, Cancel(attempt.id))
            self._detach(attempt)
        del self.by_id[stream.id]
        self.unplaced.pop(stream.id, None)
        self._context.deadlines.clear(("request", stream))
        self._context.deadlines.clear(("queue", stream))
        timing = stream.timing(self._context.now)
        history = stream.binding.version, stream.num_resumes, stream.past_attempts
        self._context.emit(
            StreamEnded(stream.id, outcome, tokens, stream.num_cached, timing, *history)
        )

    def receive(
        self, worker: Worker, message: Fetching | Started | PromptLogprobs | Output | Finished
    ) -> None:
        attempt = worker.attempts.get(message.id)
        if attempt is None:
            return  # The worker sent this before our Cancel reached it.
        stream = attempt.stream
        match message:
            case Output():
                attempt.num_uncached = 0
                self._deliver(stream, worker, message.tokens)
            case Fetching():
                self._note_handoff(stream, message)
            case Started():
                attempt.has_started = True
                if stream.started_at is None:
                    stream.started_at = self._context.now
                self._release_prefill(attempt)
                if not stream.num_resumes:  # A resume's cache hits may be the stream's own work.
                    stream.num_cached = message.num_cached
            case PromptLogprobs():
                stream.binding.is_firm = True
                self._context.emit(DeliverPromptLogprobs(stream.id, message.tokens))
            case Finished():
                stream.binding.is_firm |= message.outcome.reason in (Reason.STOP, Reason.LENGTH)
                stream.binding.is_firm |= bool(message.tokens)
                self._detach(attempt)
                self._finished(stream, worker, message)
            case _:
                assert_never(message)

    def move_off(self, worker: Worker, *, blame: bool) -> None:
        """Resume a worker's streams elsewhere. With `blame`, a stream may have crashed it."""
        group = worker.find_group(self._workers.values())
        if count := len(worker.attempts):
            self._context.emit(Log(f"{worker.id} had {count:,} of the open streams, which move."))
        mates = frozenset(other.boot_id for other in group if other is not worker)
        for stream in self.unplaced.values() if blame else ():
            if stream.num_strikes == MAX_STRIKES - 1:  # Their exits must not cost it its last try.
                stream.doomed |= mates
        for attempt in list(worker.attempts.values()):
            stream = attempt.stream
            self._context.send(worker.url, Cancel(attempt.id))
            self._detach(attempt, is_lost=blame)
            if blame and worker.boot_id not in stream.doomed:
                stream.doomed = mates
                stream.num_losses += 1
                stream.num_strikes += attempt.has_started
            if stream.num_strikes < MAX_STRIKES and stream.num_losses < MAX_LOSSES:
                self._resume(stream)
            else:
                problem = f"{stream.num_losses} workers were lost while they had this request."
                self.end(stream, Outcome(Reason.ERROR, problem))

    def place_waiting(self) -> None:
        """Place the streams that wait for a worker, and end those that would wait in vain."""
        decoders = self.decoders if self.unplaced else []
        is_any_up = any(worker.takes_work or worker.is_changing for worker in decoders)
        if is_any_up:
            for stream in [self.unplaced[id] for id in sorted(self.unplaced)]:
                if not self._place(stream) and (outcome := find_dead_end(stream, decoders)):
                    version = stream.binding.version
                    self.num_orphans += not any(
                        w.takes_work and w.version == version for w in decoders
                    )
                    self.end(stream, outcome)
        if is_any_up or not self.unplaced or self._expects_decoder():
            self._context.deadlines.clear(_RECONNECTION)
        elif self._context.deadlines.when(_RECONNECTION) is None:
            # No supervisor will bring a worker back, but one may only have lost its connection.
            self._context.after(self._timeouts.peer_s, _RECONNECTION, self._give_up_waiting)

    def hand_back(self, worker: Worker) -> None:
        """Takes the streams that have not begun off a worker, so that they get newer weights."""
        for attempt in list(worker.attempts.values()):
            if not (attempt.stream.binding.is_firm or attempt.stream.binding.is_replay):
                self._context.send(worker.url, Cancel(attempt.id))
                self._detach(attempt)
                self._resume(attempt.stream)

    def _note_handoff(self, stream: Stream, message: Fetching) -> None:
        now, peer = self._context.now, self._workers.get(message.peer)
        stream.time_handoff(now, is_open=message.is_open)
        if message.is_open:
            stream.handoff_opened_at = now
        else:
            stream.note_handoff(
                now, peer.id if peer else message.peer, has_failed=message.has_failed
            )

    def _give_up_waiting(self) -> None:
        for stream in list(self.unplaced.values()):
            self.end(stream, _NO_WORKER)

    def _deliver(self, stream: Stream, worker: Worker, tokens: tuple[Token, ...]) -> None:
        if not stream.output:
            stream.first_token_at = self._context.now
        stream.output.extend(token.id for token in tokens)
        stream.binding.is_firm, stream.num_strikes = True, 0
        self._end_last_try(stream)
        self._context.emit(Deliver(stream.id, tokens, stream.num_cached, worker.version))

    def _describe(self, stream: Stream) -> Waiter:
        labels, attempt = stream.generation.labels, stream.attempt
        waits = (
            [("silence", attempt.worker.link)] if attempt else [("queue", stream), _RECONNECTION]
        )
        return Waiter(
            id=labels.response_id,
            client_id=labels.client_id,
            phase="placed" if attempt else "unplaced",
            age_s=self._context.now - stream.opened_at,
            waits_for=Wait.ANSWER if attempt else Wait.ANY_WORKER,
            waits_on=attempt.worker.id if attempt else None,
            next_deadline=self._context.next_deadline(*waits, ("request", stream)),
        )

    def _finished(self, stream: Stream, worker: Worker, message: Finished) -> None:
        match message.outcome.reason:
            case Reason.UNAVAILABLE if self._policy.resumes_elsewhere:
                stream.doomed |= {worker.boot_id}
                self._resume(stream)
                return
            case Reason.LENGTH if len(stream.output) + len(message.tokens) < stream.max_tokens:
                # The worker's KV pool was too small for the reply. A larger worker may finish it.
                self._deliver(stream, worker, message.tokens)
                self._resume(stream)
                return
            case Reason.OVERLOADED:
                stream.full_workers.add(worker.url)
                if self._place(stream):
                    return
        self.end(stream, message.outcome, message.tokens)

    def _resume(self, stream: Stream) -> None:
        self.num_resumes += 1
        stream.num_resumes += 1
        self._wait(stream)

    def _expects_decoder(self) -> bool:
        workers = self._workers.values()
        return any(own.is_expected or own.awaits_group_reload(workers) for own in self.decoders)

    def _wait(self, stream: Stream) -> None:
        self.unplaced[stream.id] = stream
        stream.full_workers.clear()
        queue_s = self._queue_s(stream)
        wait_s = self._timeouts.queue_s if queue_s is None else queue_s
        limit = f"the queue timeout ({self._timeouts.queue_s:g} s)"
        outcome = Outcome(Reason.DEADLINE, f"No decode worker became available within {limit}.")
        self._context.after(wait_s, ("queue", stream), lambda: self.end(stream, outcome))

    def _queue_s(self, stream: Stream) -> float | None:
        """What is left of the queue timeout. None once a worker has started the stream."""
        if stream.started_at is not None:
            return None
        return stream.opened_at + self._timeouts.queue_s - self._context.now

    def _place(self, stream: Stream) -> bool:
        """Submit the stream to a worker, or end it if it cannot fit. False if it has to wait."""
        # Requests that may have crashed a worker get their last retry one at a time.
        is_suspect = stream.num_strikes == MAX_STRIKES - 1
        if is_suspect and self._on_last_try:
            return False
        candidates = find_candidates(stream, self.decoders, self._workers.values())
        if not (candidates and self._length_limits()):
            return False
        if outcome := self._settle_length(stream):
            self.end(stream, outcome)
            return True
        # Choices for one prompt go to the same workers, so that the prompt is computed once.
        sibling = self.by_id.get(stream.sibling or 0)
        twin = sibling.attempt if sibling and sibling.attempt else None
        twin = twin if twin and twin.worker in candidates else None
        worker = twin.worker if twin else sort_by_cost(candidates, stream)[0]
        num_uncached = worker.count_uncached(stream)
        attempt = Attempt(self._context.mint_id(), stream, worker, num_uncached, self._context.now)
        if not is_suspect:  # A suspect could crash a prefill worker too.
            attempt.peers = twin.peers if twin else suggest_prefill(attempt, self._workers.values())
        worker.attempts[attempt.id] = stream.attempt = attempt
        stream.binding.attach(worker)
        worker.remember(stream)
        if is_suspect:
            self._on_last_try = stream
        self.unplaced.pop(stream.id, None)
        self._context.deadlines.clear(("queue", stream))
        submit = Submit(
            id=attempt.id,
            generation=replace(stream.generation, max_tokens=worker.max_tokens_for(stream)),
            output=list(stream.output),
            age_s=self._context.now - stream.opened_at,
            queue_s=self._queue_s(stream),
            peers=attempt.peers,
        )
        self._context.send(worker.url, submit)
        return True

    def _length_limits(self) -> tuple[int, int] | None:
        """The smallest context and decode pool in tokens. None until a worker reports them."""
        pools = [limits.pool_tokens for worker in self.decoders if (limits := worker.limits)]
        pools = pools or [limits.pool_tokens for w in self.stand_ins if (limits := w.limits)]
        return (self.max_model_len or 0, min(pools)) if pools else None

    def _refuse_oversize(self, stream: Stream) -> Outcome | None:
        generation, limits = stream.generation, self._length_limits()
        if limits is None:
            return None
        return outcomes.refuse_oversize(len(generation.prompt), generation.max_tokens, *limits)

    def _settle_length(self, stream: Stream) -> Outcome | None:
        """Set `stream.max_tokens`, or return how the stream ends because it does not fit.

        The value is fixed once there is output, so that a resumed stream ends at the same token.
        """
        generation, limits = stream.generation, self._length_limits()
        assert limits is not None
        if stream.output:
            return None
        max_tokens = generation.max_tokens
        if refusal := outcomes.refuse_oversize(len(generation.prompt), max_tokens, *limits):
            return refusal
        stream.max_tokens = (
            min(limits) - len(generation.prompt) if max_tokens is None else max_tokens
        )
        return (
            None
            if stream.max_tokens or generation.wants_prompt_logprobs
            else Outcome(Reason.LENGTH)
        )

    def _detach(self, attempt: Attempt, *, is_lost: bool = False) -> None:
        stream, now = attempt.stream, self._context.now
        del attempt.worker.attempts[attempt.id]
        stream.past_attempts = stream.describe_attempts(now, is_lost=is_lost)
        stream.attempt = None
        stream.binding.detach()
        stream.time_handoff(now, is_open=False)
        self._release_prefill(attempt)
        self._end_last_try(stream)

    def _release_prefill(self, attempt: Attempt) -> None:
        if attempt.prefill:
            del attempt.prefill.prefills[attempt.id]
            attempt.prefill = None

    def _end_last_try(self, stream: Stream) -> None:
        if self._on_last_try is stream:
            self._on_last_try = None
