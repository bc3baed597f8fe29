"""Launches steps and takes their results, preempts, and ends requests.

There is no prefill phase and no decode phase. Each step advances every running request by some
rows, and a request samples when its rows reach its last token.

With lookahead, the next step is launched while one still runs, so the runner never waits for the
engine. The engine then schedules rows for tokens that it has not seen yet, as if every draft will
be accepted. When a result arrives, the rows that gave no token are taken back. The runner keeps its
own copy of each sequence, and always goes on from the true last token.

For example, a request has 10 tokens, and gets two drafts in each step:

    launch A: position 9 and two drafts         scheduled 12, computed 9
    launch B: position 12 and two drafts        scheduled 15, computed 9
    A accepts one draft, and gives 2 tokens     scheduled 14, computed 11, 12 tokens
    B runs at position 11, the last token       (the runner corrects the start)
    B accepts both drafts, and gives 3 tokens   scheduled 14, computed 14, 15 tokens

A request may end or be preempted while steps with its rows are in flight. Those steps hold its
memory until they return, and their results for it are dropped. A step that no request needs any
more is abandoned, so that it returns early.
"""

import math

from baton.core.engine.admission import Admission
from baton.core.engine.batching import Batcher
from baton.core.engine.in_flight import InFlight
from baton.core.engine.kv_cache import KVCache
from baton.core.engine.preparation import Preparation
from baton.core.engine.receiver import Receiver
from baton.core.engine.request import Request, RequestTable
from baton.core.protocol.context import Context
from baton.core.protocol.events import EngineEffect, StepDone
from baton.core.protocol.limits import Limits
from baton.core.protocol.messages import Finished, Outcome, Output, PromptLogprobs, Reason
from baton.core.protocol.outcomes import FAILURES
from baton.core.protocol.state import Counters, HandoffEnd, Phase
from baton.core.protocol.step import Result, Slice, Token

_WEIGHT_TOLERANCE = 0.05
_HANDOFF_ENDS = {
    Reason.STOP: HandoffEnd.COMPLETED,
    Reason.CANCELLED: HandoffEnd.CANCELLED,
    Reason.ABORT: HandoffEnd.CANCELLED,
}


class Scheduler:
    def __init__(
        self,
        context: Context[EngineEffect],
        limits: Limits,
        table: RequestTable,
        cache: KVCache,
        in_flight: InFlight,
        batcher: Batcher,
        receiver: Receiver,
        preparation: Preparation,
        counters: Counters,
    ) -> None:
        self.admission = Admission(context, limits, table, cache, receiver, preparation)
        self._context = context
        self._limits = limits
        self._table = table
        self._cache = cache
        self._in_flight = in_flight
        self._batcher = batcher
        self._receiver = receiver
        self._preparation = preparation
        self._counters = counters
        self._running = table.in_phase[Phase.RUNNING]

    def advance(self) -> None:
        """Admits requests and launches steps.

        This runs after every event, so no wake-up is missed.
        """
        self._admit()
        while len(self._in_flight.steps) < self._limits.steps_in_flight:
            preempted = self._grow_running()
            if slices := self._batcher.plan():
                self._in_flight.launch_step(slices, self._batcher.weigh(slices))
            elif not preempted:
                return
            self._admit()

    def end_step(self, done: StepDone) -> None:
        step, parts = self._in_flight.end_step(done.results)
        self._counters.steps += 1
        self._batcher.observe(step, done)
        for s, work, result in zip(step.slices, parts, done.results, strict=True):
            if work.is_current:
                self._take_result(work.request, s, result)

    def finish(self, request: Request, outcome: Outcome, tokens: tuple[Token, ...] = ()) -> None:
        """Every request ends here. Its memory returns once no step or copy holds it."""
        if request.phase is Phase.FINISHED:
            return  # One event can give a request two reasons to end.
        # After any other ending the memory is wanted at once, and an offload would hold it.
        self._vacate(request, offload=outcome.reason in (Reason.STOP, Reason.LENGTH))
        self._table.move(request, Phase.FINISHED)
        self._preparation.note_ending(request)
        self._context.deadlines.clear(("queue", request))
        self._context.deadlines.clear(("request", request))
        self._context.send(request.link, Finished(request.id, outcome, tokens))
        if request.is_fetch:
            self._in_flight.withdraw_offers(request)
            self._counters.handoffs[_HANDOFF_ENDS.get(outcome.reason, HandoffEnd.FAILED)] += 1

    def preempt(self, request: Request) -> None:
        """Take a request's memory, and put it back at its old place in the queue."""
        self.requeue(request)
        self._counters.preemptions += 1

    def count_repeats(self, most: int) -> int:
        """How often the running step could be repeated before there is anything to decide.

        That is so while every step in flight gives each running request one token, none of them
        reaches its length limit, the blocks last, and their claim to shared cores stays the same.
        """
        running, steps, limits = self._running, self._in_flight.steps, self._limits
        count = min((r.max_length - 1 - r.num_scheduled for r in running), default=0)
        if count <= 0 or len(steps) < limits.steps_in_flight or not limits.lookahead:
            return 0
        for step, parts in steps:
            requests = [work.request if work.is_current else None for work in parts]
            if requests != running or not all(s.samples and s.max_rows == 1 for s in step.slices):
                return 0
            weight = self._batcher.weigh(dict(zip(running, step.slices, strict=True)))
            if not math.isclose(step.core_weight, weight, rel_tol=_WEIGHT_TOLERANCE):
                return 0
        count = min(count, most)
        while count and not self._cache.can_extend({r: r.num_scheduled + count for r in running}):
            count //= 2
        return count

    def fast_forward(self, num_repeats: int) -> None:
        """Record repeats that `count_repeats` allowed. Their tokens come with the running step's.

        `baton plan` uses this to simulate hours of decoding in seconds.
        """
        for request in self._running:
            self._cache.extend(request, request.num_scheduled + num_repeats)
        self._in_flight.repeat_step(num_repeats)

    def requeue(self, request: Request) -> None:
        self._vacate(request, offload=True)
        self._table.move(request, Phase.WAITING)
        if request.prompt_logprobs is not None:
            request.prompt_logprobs = []  # The prompt is computed again from its start.
        if self._outgrew_short_context(request):
            request.is_long, request.hashes = True, []
        self.admission.note_queued(request)

    def _outgrew_short_context(self, request: Request) -> bool:
        return not request.is_long and self._limits.is_long(len(request.tokens))

    def _vacate(self, request: Request, *, offload: bool) -> None:
        if request.allocation is not None:
            self._receiver.cancel(request)
            self._cache.release(request, offload=offload)

    def _grow_running(self) -> bool:
        """Find blocks for each request's next token. True if that preempted a request."""
        preempted, cache = False, self._cache
        for request in self._running.copy():
            length = len(request.tokens)
            while request.allocation and cache.extend(request, length) <= request.num_computed:
                if cache.pool.has_returning:
                    return preempted  # Wait for that memory, or one shortage would preempt many.
                self.preempt(self._choose_victim())
                preempted = True
        return preempted

    def _choose_victim(self) -> Request:
        return self._table.holders[-1]

    def _admit(self) -> None:
        self.admission.admit()
        while self._has_time_for_a_prompt() and self._receiver.reclaim(self._batcher.slack()):
            self.admission.admit()

    def _has_time_for_a_prompt(self) -> bool:
        return (
            self._limits.target_step_s is not None
            and bool(self._receiver.handoffs)
            and len(self._running) < self._limits.max_running
            and not any(request.has_prompt_left for request in self._running)
        )

    def _take_result(self, request: Request, s: Slice, result: Result) -> None:
        if result.error:
            self.finish(request, FAILURES[result.error], result.tokens)
            return
        if request.prompt_logprobs is not None:
            request.prompt_logprobs += result.prompt_logprobs
            if s.end == len(request.tokens):
                self._context.send(
                    request.link, PromptLogprobs(request.id, (*request.prompt_logprobs,))
                )
                request.prompt_logprobs = None
        if result.is_deferred:
            self._cache.commit(request, len(request.tokens) - 1)
        elif result.tokens:
            self._append(request, result)
        else:
            self._end_chunk(request, s.end)

    def _end_chunk(self, request: Request, end: int) -> None:
        self._cache.commit(request, end)
        if end < len(request.tokens):
            return
        if request.is_fetch:
            self._table.move(request, Phase.SENDING)
        else:
            self.finish(request, Outcome(Reason.LENGTH))  # Its max_tokens is 0.

    def _append(self, request: Request, result: Result) -> None:
        tokens = result.tokens
        if self._limits.max_drafts:
            request.rate_drafts(result.num_drafted, len(tokens) - 1)
            self._counters.drafts_run += result.num_drafted
            self._counters.drafts_accepted += len(tokens) - 1
        for token in tokens:
            request.tokens.append(token.id)
        self._cache.commit(request, len(request.tokens) - 1)
        if tokens[-1].id in request.stop_ids:
            self.finish(request, Outcome(Reason.STOP), tokens)
        elif len(request.tokens) == request.max_length:
            self.finish(request, Outcome(Reason.LENGTH), tokens)
        else:
            self._context.send(request.link, Output(request.id, tokens))
            if self._outgrew_short_context(request):
                self.requeue(request)
