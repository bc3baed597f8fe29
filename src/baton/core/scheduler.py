"""Admits requests, plans steps, preempts, and ends requests."""

import math

from baton.core.blocks import OWNER
from baton.core.events import Log
from baton.core.ledger import Ledger
from baton.core.messages import Finished, Outcome, Output, Reason, Started
from baton.core.receiver import Receiver
from baton.core.request import Phase, Request
from baton.core.step import NO_TOKEN, Slice, Token

_BACKPRESSURE_LOG_INTERVAL_S = 2.0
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
        self._waiting = ledger.table.in_phase[Phase.WAITING]
        self._backpressure_logged_at = -math.inf

    def advance(self) -> None:
        """Do all that has become possible. Every event ends here, so no wake-up can be missed."""
        self._admit()
        while len(self._ledger.steps) < self._limits.steps_in_flight:
            preempted = self._grow_running()
            if not (self._launch_step() or preempted):
                return
            self._admit()

    def end_step(self, tokens: list[Token]) -> None:
        step, parts = self._ledger.end_step()
        sampled = iter(tokens)
        for slice_, work in zip(step.slices, parts, strict=True):
            request, token = work.request, next(sampled) if slice_.sampling else None
            if not work.is_current:
                continue
            if token is not None:
                self._append(request, token)
            elif request.num_computed == len(request.tokens):
                self._table.move(request, Phase.SENDING)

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

    # Admission

    def _admit(self) -> None:
        ready = self._table.in_phase[Phase.READY]
        while ready and len(self._running) < self._limits.max_running:
            self._run(ready[0])  # It holds memory, so it goes before all that wait.
        while self._waiting:
            has_load_slot = len(self._table.loads) < self._limits.max_inflight_loads
            queue = self._waiting if has_load_slot else self._table.waiting_local
            if not queue or not self._try_admit(queue[0]):
                self._log_backpressure()
                return

    def _try_admit(self, request: Request) -> bool:
        """Reserve a seat, the prompt's blocks and room to advance: all of it or nothing."""
        limits, length = self._limits, len(request.tokens)
        can_run = self._has_room_to_run(request)
        if not (can_run or (request.may_hand_off and request.peers)):
            return False
        num_reusable = length if request.is_fetch else length - 1  # Sampling needs a row.
        hashes = self._ledger.hashes_of(request)[: num_reusable // limits.block_size]
        prefix = self._pool.match(hashes)
        start = len(prefix) * limits.block_size
        peers = request.peers if request.may_hand_off else ()
        peer = self._receiver.choose_peer(request, start, peers)
        if not (can_run or peer):
            return False
        request.allocation = self._pool.allocate(
            prefix,
            limits.blocks_for(min(length + 1, request.max_length)),
            num_spare=sum(not holder.is_fetch for holder in self._table.holders),
        )
        if request.allocation is None:
            return False
        self._context.deadlines.clear(("queue", request))
        request.num_scheduled = request.num_computed = start
        if peer:
            self._table.move(request, Phase.RECEIVING)
            self._receiver.open(request, peer, peers)
            return True
        request.cap_cached(start)
        if start == length:
            self._table.move(request, Phase.SENDING)
        else:
            self._run(request)
        return True

    def _has_room_to_run(self, request: Request) -> bool:
        """Memory is not reserved for a request that the next step could not reach."""
        if len(self._running) >= self._limits.max_running:
            return False
        ahead = sum(r.num_unscheduled for r in self._running if r.rank < request.rank)
        return ahead < self._limits.max_num_batched_tokens

    def _run(self, request: Request) -> None:
        self._table.move(request, Phase.RUNNING)
        if not (request.is_fetch or request.has_started):
            request.has_started = True
            self._context.send(request.link, Started(request.id, request.num_cached))

    def _log_backpressure(self) -> None:
        now, limits = self._context.now, self._limits
        if now - self._backpressure_logged_at < _BACKPRESSURE_LOG_INTERVAL_S:
            return
        if now - self._waiting[0].born_at < _BACKPRESSURE_LOG_INTERVAL_S:
            return  # A short wait is how batching works.
        self._backpressure_logged_at = now
        text = (
            f"Backpressure: {len(self._waiting)} waiting, "
            f"{len(self._running)}/{limits.max_running} running, "
            f"{len(self._table.loads)}/{limits.max_inflight_loads} loads, "
            f"{len(self._pool.held)}/{limits.num_blocks} blocks held."
        )
        self._context.emit(Log(text))

    # Steps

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
        slices = []
        for request in requests:
            assert request.allocation is not None
            start, length = request.num_scheduled, len(request.tokens)
            end = request.num_scheduled = min(length, start + 1 + spare)
            spare -= end - start - 1
            sampling = request.sampling if end == length else None
            seat, blocks = request.allocation.seat, request.allocation.blocks
            slices.append(Slice(seat, blocks, start, request.tokens[start:end], sampling))
        if slices:
            self._ledger.launch_step(requests, slices)
        return bool(slices)

    def _append(self, request: Request, token: Token) -> None:
        if token.id == NO_TOKEN:
            problem = "The model's logits were not finite; a wider --kv-cache-dtype may help."
            self.finish(request, Outcome(Reason.ERROR, problem))
            return
        request.tokens.append(token.id)
        if token.id in request.stop_ids:
            self.finish(request, Outcome(Reason.STOP), (token,))
        elif len(request.tokens) == request.max_length:
            self.finish(request, Outcome(Reason.LENGTH), (token,))
        else:
            self._context.send(request.link, Output(request.id, (token,)))
