"""Plans steps, preempts, and ends requests."""

from baton.core.admission import Admission
from baton.core.blocks import OWNER
from baton.core.ledger import Ledger
from baton.core.messages import Finished, Outcome, Output, Reason, Scored
from baton.core.receiver import Receiver
from baton.core.request import Phase, Request
from baton.core.step import FAILURES, Slice, Token

_HANDOFF_RESULTS = {
    Reason.STOP: "completed",
    Reason.CANCELLED: "cancelled",
    Reason.ABORT: "cancelled",
}


class Scheduler:
    def __init__(self, ledger: Ledger, receiver: Receiver) -> None:
        self._ledger = ledger
        self._receiver = receiver
        self._context = ledger.context
        self._limits = ledger.limits
        self._table = ledger.table
        self._pool = ledger.pool
        self._running = ledger.table.in_phase[Phase.RUNNING]
        self.admission = Admission(ledger, receiver)

    def advance(self) -> None:
        """Do all that has become possible. Every event ends here, so no wake-up can be missed."""
        self.admission.admit()
        while len(self._ledger.steps) < self._limits.steps_in_flight:
            preempted = self._grow_running()
            if not (self._launch_step() or preempted):
                return
            self.admission.admit()

    def end_step(self, tokens: list[Token]) -> None:
        step, parts = self._ledger.end_step()
        results = iter(tokens)
        for slice_, work in zip(step.slices, parts, strict=True):
            scores = [next(results) for _ in slice_.scored]
            token = next(results) if slice_.sampling else None
            if work.is_current:
                self._take_results(work.request, scores, token)

    def finish(self, request: Request, outcome: Outcome, tokens: tuple[Token, ...] = ()) -> None:
        """The one ending. Memory follows once no step or copy holds it."""
        if request.phase is Phase.FINISHED:
            return  # An abort can cross the copy that ends a fetch.
        self._vacate(request)
        self._table.move(request, Phase.FINISHED)
        self._context.deadlines.clear(("queue", request))
        self._context.deadlines.clear(("request", request))
        self._context.send(request.link, Finished(request.id, outcome, tokens))
        if request.is_fetch:
            self._ledger.counts[f"handoffs {_HANDOFF_RESULTS.get(outcome.reason, 'failed')}"] += 1

    def preempt(self, request: Request) -> None:
        """Take a request's memory and queue it again, at its old rank."""
        self._vacate(request)
        self._table.move(request, Phase.WAITING)
        self._ledger.counts["preemptions"] += 1

    def _vacate(self, request: Request) -> None:
        if request.allocation is not None:
            self._receiver.cancel(request)
            self._pool.drop_hold(request.allocation, OWNER)
            request.allocation = None
            request.num_scheduled = request.num_computed = 0
            request.scores = request.scores and []

    def _grow_running(self) -> bool:
        """Find a block for each new token that needs one. True if that preempted a request."""
        preempted = False
        for request in [r for r in self._running if not self._has_blocks(r)]:
            while request.allocation and not self._pool.grow(request.allocation):
                if self._pool.has_returning:
                    return preempted  # One shortage must not take victim after victim.
                self.preempt(self._table.holders[-1])
                preempted = True
        return preempted

    def _has_blocks(self, request: Request) -> bool:
        assert request.allocation is not None
        return len(request.tokens) <= len(request.allocation.blocks) * self._limits.block_size

    def _launch_step(self) -> bool:
        requests = [r for r in self._running if r.num_unscheduled and self._has_blocks(r)]
        # Each gets one token, so that streams never wait for prompts; the rest goes by rank.
        spare = self._limits.max_num_batched_tokens - len(requests)
        spare_scores = self._limits.max_logit_rows - len(requests)
        slices = []
        for request in requests:
            extra = min(request.num_unscheduled - 1, spare)
            if request.scores is not None:
                extra = min(extra, spare_scores)
                spare_scores -= extra
            spare -= extra
            slices.append(_schedule(request, 1 + extra))
        if slices:
            self._ledger.launch_step(requests, slices)
        return bool(slices)

    def _take_results(self, request: Request, scores: list[Token], token: Token | None) -> None:
        for result in (*scores, token) if token else scores:
            if result.id in FAILURES:
                self.finish(request, Outcome(Reason.ERROR, FAILURES[result.id]))
                return
        is_computed = request.num_computed == len(request.tokens)
        if request.scores is not None:
            request.scores += scores
            if is_computed:
                self._context.send(request.link, Scored(request.id, tuple(request.scores)))
                request.scores = None
        if token:
            self._append(request, token)
        elif is_computed and request.is_fetch:
            self._table.move(request, Phase.SENDING)
        elif is_computed:
            self.finish(request, Outcome(Reason.LENGTH))  # It wanted scores alone.

    def _append(self, request: Request, token: Token) -> None:
        assert request.history is not None
        request.tokens.append(token.id)
        if token.id in request.history.stop_ids:
            self.finish(request, Outcome(Reason.STOP), (token,))
        elif len(request.tokens) == request.max_length:
            self.finish(request, Outcome(Reason.LENGTH), (token,))
        else:
            self._context.send(request.link, Output(request.id, (token,)))


def _schedule(request: Request, num_tokens: int) -> Slice:
    assert request.allocation is not None
    seat, blocks, tokens = request.allocation.seat, request.allocation.blocks, request.tokens
    start = request.num_scheduled
    end = request.num_scheduled = start + num_tokens
    sampling = request.sampling if len(tokens) == end < request.max_length else None
    if request.scores is None or request.sampling is None:
        return Slice(seat, blocks, start, tokens[start:end], sampling, request.history)
    scored, num_top = tuple(tokens[start + 1 : end + 1]), request.sampling.logprobs or 0
    return Slice(seat, blocks, start, tokens[start:end], sampling, request.history, scored, num_top)
