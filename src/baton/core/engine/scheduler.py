"""Launches steps and takes their results, preempts, and ends requests."""

from msgspec.structs import replace

from baton.core.engine.admission import Admission
from baton.core.engine.batching import Batcher
from baton.core.engine.blocks import OWNER
from baton.core.engine.costs import terms_of
from baton.core.engine.ledger import Ledger
from baton.core.engine.preparation import Preparation
from baton.core.engine.receiver import Receiver
from baton.core.engine.request import Phase, Request
from baton.core.protocol.messages import Finished, Outcome, Output, Reason, Scored
from baton.core.protocol.step import FAILURES, Result, Slice, Token

_HANDOFF_RESULTS = {
    Reason.STOP: "completed",
    Reason.CANCELLED: "cancelled",
    Reason.ABORT: "cancelled",
}


class Scheduler:
    def __init__(self, ledger: Ledger, receiver: Receiver, preparation: Preparation) -> None:
        self._ledger = ledger
        self._receiver = receiver
        self._preparation = preparation
        self._context = ledger.context
        self._limits = ledger.limits
        self._table = ledger.table
        self._pool = ledger.pool
        self._running = ledger.table.in_phase[Phase.RUNNING]
        self._batcher = Batcher(ledger)
        self.admission = Admission(ledger, receiver, preparation)

    def advance(self) -> None:
        """Do all that has become possible. Every event ends here, so no wake-up can be missed."""
        self._admit()
        while len(self._ledger.steps) < self._limits.steps_in_flight:
            preempted = self._grow_running()
            requests, slices = self._batcher.plan()
            if slices:
                self._ledger.launch_step(requests, slices)
            elif not preempted:
                return
            self._admit()

    def end_step(self, results: list[Result], duration_s: float) -> None:
        step, parts = self._ledger.end_step()
        self._ledger.costs.observe(terms_of(step.slices, results), duration_s)
        for s, work, result in zip(step.slices, parts, results, strict=True):
            if work.is_current:
                self._take_result(work.request, s, result)

    def finish(self, request: Request, outcome: Outcome, tokens: tuple[Token, ...] = ()) -> None:
        """The one ending. Memory follows once no step or copy holds it."""
        if request.phase is Phase.FINISHED:
            return  # An abort can cross the copy that ends a fetch.
        if outcome.reason in (Reason.STOP, Reason.LENGTH):  # Else its memory is wanted at once.
            self._ledger.store(request)
        self._vacate(request)
        self._table.move(request, Phase.FINISHED)
        self._preparation.note_ending(request)
        self._context.deadlines.clear(("queue", request))
        self._context.deadlines.clear(("request", request))
        self._context.send(request.link, Finished(request.id, outcome, tokens))
        if request.is_fetch:
            self._ledger.counts[f"handoffs {_HANDOFF_RESULTS.get(outcome.reason, 'failed')}"] += 1

    def preempt(self, request: Request) -> None:
        """Take a request's memory and queue it again, at its old rank."""
        self._requeue(request)
        self._ledger.counts["preemptions"] += 1

    def _requeue(self, request: Request) -> None:
        self._ledger.store(request)
        self._vacate(request)
        self._table.move(request, Phase.WAITING)
        if self._outgrew_short_context(request):
            request.is_long, request.hashes = True, []
        self.admission.note_queued(request)

    def _outgrew_short_context(self, request: Request) -> bool:
        return not request.is_long and self._limits.is_long(len(request.tokens))

    def _vacate(self, request: Request) -> None:
        if request.allocation is not None:
            self._receiver.cancel(request)
            self._pool.drop_hold(request.allocation, OWNER)
            request.allocation = None
            request.num_scheduled = request.num_computed = 0
            request.scores = request.scores and []
            request.history = request.history and replace(request.history)

    def _grow_running(self) -> bool:
        """Find a block for each new token that needs one. True if that preempted a request."""
        preempted = False
        for request in [r for r in self._running if self._ledger.lacks_block(r)]:
            while request.allocation and not self._pool.grow(request.allocation):
                if self._pool.has_returning:
                    return preempted  # One shortage must not take victim after victim.
                self.preempt(self._table.holders[-1])
                preempted = True
        return preempted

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
        tokens = result.tokens
        for token in (*result.scores, *tokens[-1:]) if result.scores else tokens[-1:]:
            if token.id in FAILURES:
                self.finish(request, Outcome(Reason.ERROR, FAILURES[token.id]), tokens[:-1])
                return
        if request.scores is not None:
            request.scores += result.scores
            if s.end == len(request.tokens):
                self._context.send(request.link, Scored(request.id, tuple(request.scores)))
                request.scores = None
        if self._limits.max_drafts and tokens:
            self._count_drafts(request, s, result)
        if tokens:
            self._append(request, tokens)
            return
        self._ledger.mark_computed(request, s.end)
        if s.end < len(request.tokens):
            return
        if request.is_fetch:
            self._table.move(request, Phase.SENDING)
        else:
            self.finish(request, Outcome(Reason.LENGTH))  # It wanted scores alone.

    def _count_drafts(self, request: Request, s: Slice, result: Result) -> None:
        num_hit = len(result.tokens) - 1
        request.num_scheduled -= s.num_drafts - num_hit
        request.rate_drafts(result.num_drafted, num_hit)
        self._ledger.counts["drafts run"] += result.num_drafted
        self._ledger.counts["drafts accepted"] += num_hit

    def _append(self, request: Request, tokens: tuple[Token, ...]) -> None:
        assert request.history is not None
        for token in tokens:
            request.tokens.append(token.id)
        self._ledger.mark_computed(request, len(request.tokens) - 1)
        if tokens[-1].id in request.history.stop_ids:
            self.finish(request, Outcome(Reason.STOP), tokens)
        elif len(request.tokens) == request.max_length:
            self.finish(request, Outcome(Reason.LENGTH), tokens)
        else:
            self._context.send(request.link, Output(request.id, tokens))
            if self._outgrew_short_context(request):
                self._requeue(request)
