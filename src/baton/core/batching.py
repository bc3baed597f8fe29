"""Fills a step: a row for each running request, then prompts by rank, then draft tokens."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from baton.core.costs import Terms
from baton.core.ledger import Ledger
from baton.core.request import Phase, Request
from baton.core.step import Slice

_FIRST_CHUNK = 16  # under a target; from there, a step has at most twice the rows of any before
_AIM = 0.9  # of the target: steps vary, and aiming at it would have half of them miss
_LEAST_PROMPT_SHARE = 0.2  # of a step, when its streams alone miss the target
_DRAFT_ODDS = (0.2, 0.8)  # a draft less likely than the one is never run; than the other, always


@dataclass(slots=True)
class _Budget:
    """What is left of a step."""

    rows: int
    logit_rows: int
    seconds: float

    def afford(self, num_rows: int, row_s: float) -> int:
        if row_s == 0 or num_rows * row_s <= self.seconds:
            return num_rows
        return max(0, int(self.seconds / row_s))


class Batcher:
    def __init__(self, ledger: Ledger) -> None:
        self._limits = ledger.limits
        self._pool = ledger.pool
        self._costs = ledger.costs
        self._holders = ledger.table.holders
        self._running = ledger.table.in_phase[Phase.RUNNING]

    def plan(self) -> tuple[list[Request], list[Slice]]:
        """The next step, whose rows now count as scheduled. Empty if nothing can advance."""
        requests = [request for request in self._running if self._can_advance(request)]
        if not requests:
            return [], []
        if self._limits.steps_in_flight > 1 and not self._limits.lookahead:
            requests = self._micro_batch(requests)
        budget = _Budget(
            rows=self._limits.max_num_batched_tokens - len(requests),
            logit_rows=self._limits.max_logit_rows - len(requests),
            seconds=self._spare_seconds(requests),
        )
        if budget.seconds < math.inf:
            budget.rows = min(budget.rows, max(_FIRST_CHUNK, 2 * self._costs.most_rows))
        extras = {r: self._take_prompt(r, budget) for r in requests if r.has_prompt_left}
        drafts = self._take_drafts(requests, budget) if self._limits.max_drafts else {}
        return requests, [_schedule(r, 1 + extras.get(r, 0), drafts.get(r, 0)) for r in requests]

    def slack(self) -> float:
        """The share of a step at the target pace that the running requests leave to prompts."""
        assert self._limits.target_step_s is not None
        if not self._running:
            return 1.0
        return 1 - self._costs.predict(_one_row_each(self._running)) / self._limits.target_step_s

    def _micro_batch(self, requests: list[Request]) -> list[Request]:
        """Streams are spread over the steps in flight, or all but one stage would stand idle."""
        share = -(-len(self._running) // self._limits.steps_in_flight)
        later = set([request for request in requests if request.is_streaming][share:])
        return [request for request in requests if request not in later]

    def _can_advance(self, request: Request) -> bool:
        assert request.allocation is not None
        room = len(request.allocation.blocks) * self._limits.block_size
        if request.num_scheduled < len(request.tokens):
            return len(request.tokens) <= room
        # A step in flight will sample its next token, and the runner can go on from there.
        if not self._limits.lookahead or request.num_scheduled + 1 >= request.max_length:
            return False
        return request.num_scheduled < room or self._pool.grow(request.allocation)

    def _reserve(self, request: Request, num_drafts: int) -> int:
        """How many of so many drafts fit after the next row. None is worth a preemption."""
        allocation, block_size = request.allocation, self._limits.block_size
        assert allocation is not None
        end = min(request.num_scheduled + 1 + num_drafts, request.max_length - 1)
        while end > len(allocation.blocks) * block_size:
            is_scarce = self._pool.num_available <= len(self._holders)  # Each may need one next.
            if is_scarce or not self._pool.grow(allocation):
                end = len(allocation.blocks) * block_size
        return max(0, end - request.num_scheduled - 1)

    def _spare_seconds(self, requests: list[Request]) -> float:
        target_s = self._limits.target_step_s
        if target_s is None or not any(request.is_streaming for request in self._running):
            return math.inf
        base_s = self._costs.predict(_one_row_each(requests))
        return max(
            _AIM * target_s - base_s, base_s * _LEAST_PROMPT_SHARE / (1 - _LEAST_PROMPT_SHARE)
        )

    def _take_prompt(self, request: Request, budget: _Budget) -> int:
        """How many rows a prompt gets beyond its first."""
        is_scored, start = request.scores is not None, request.num_scheduled
        extra = min(request.num_unscheduled - 1, budget.rows)
        if is_scored:
            extra = min(extra, budget.logit_rows)
        if budget.seconds < math.inf:
            cheapest_s = self._row_seconds(start, is_scored)
            row_s = self._row_seconds(start + budget.afford(extra, cheapest_s) / 2, is_scored)
            extra = budget.afford(extra, row_s)
            budget.seconds -= extra * row_s
        budget.rows -= extra
        budget.logit_rows -= extra * is_scored
        return extra

    def _take_drafts(self, requests: list[Request], budget: _Budget) -> dict[Request, int]:
        """A draft is run while its chance of becoming a token exceeds its share of a step's cost.

        So drafts give way when they miss, and when the batch is large enough without them.
        """
        streams = [r for r in requests if r.is_streaming and r.scores is None]
        if not streams:
            return {}
        base = _one_row_each(streams)
        base_s = self._costs.predict(base)
        round_s = self._costs.predict(base._replace(context=0, draft_rounds=1, steps=0))
        odds = min(max(round_s / base_s if base_s else 0, _DRAFT_ODDS[0]), _DRAFT_ODDS[1])
        drafts = {}
        for request in streams:
            wanted = min(self._limits.max_drafts, budget.rows, budget.logit_rows)
            wanted = budget.afford(wanted, round_s / len(streams))
            while request.hit_rate**wanted < odds:
                wanted -= 1
            count = drafts[request] = self._reserve(request, wanted)
            budget.rows -= count
            budget.logit_rows -= count
            budget.seconds -= count * round_s / len(streams)
        return drafts

    def _row_seconds(self, position: float, has_logits: bool) -> float:
        row = Terms(rows=1, pairs=position, context=1, logit_rows=has_logits, steps=0)
        return self._costs.predict(row)


def _one_row_each(requests: list[Request]) -> Terms:
    context = sum(request.num_scheduled + 1 for request in requests)
    return Terms(len(requests), context, context, len(requests))


def _schedule(request: Request, num_rows: int, num_drafts: int) -> Slice:
    allocation, tokens, start = request.allocation, request.tokens, request.num_scheduled
    assert allocation is not None
    end = start + num_rows
    request.num_scheduled = end + num_drafts
    sampling = request.sampling if len(tokens) <= end < request.max_length else None
    s = Slice(
        allocation.seat,
        allocation.blocks,
        start,
        tokens[start:end],
        sampling,
        request.history,
        num_drafts,
    )
    if request.adapter is not None:
        s = replace(s, adapter=(allocation.adapter_slot, request.adapter))
    if request.scores is not None and request.sampling is not None:
        scored, num_top = tuple(tokens[start + 1 : end + 1]), request.sampling.logprobs or 0
        s = replace(s, scored=scored, num_top=num_top)
    return s
