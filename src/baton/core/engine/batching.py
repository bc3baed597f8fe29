"""Fills a step: a row for each running request, then prompts in order, then draft tokens.

Three limits bound a step, and the smallest wins.

1. The buffers: `max_num_batched_tokens` rows, of which `max_logit_rows` have logits.
2. The step timeout. The last step's duration says how large the next may be and still end well
   before the watchdog fires, however slow the model is.
3. The pace of the streams. While a request is streaming, prompts get only as many rows as the cost
   model predicts to fit into the time between two of its tokens.

For example, three requests stream and a fourth has 500 prompt tokens left. The cost model predicts
30 ms for a step with one row for each, and 1 ms for each further row. Without a target, prompts may
double a step's time, so the fourth request gets 31 rows. Drafts get what is left, here nothing.
"""

import math
from dataclasses import dataclass
from operator import attrgetter

from baton.core.engine.costs import FIRST_ROWS, StepCosts, Terms, expect_terms, terms_of
from baton.core.engine.kv_cache import KVCache
from baton.core.engine.lockstep import Lockstep
from baton.core.engine.request import Request, RequestTable
from baton.core.engine.sharing import MAX_STRETCH, MAX_WEIGHT, share_of, weigh_streams
from baton.core.protocol.context import Context
from baton.core.protocol.events import EngineEffect, StepDone
from baton.core.protocol.limits import Limits, Timeouts
from baton.core.protocol.state import Phase
from baton.core.protocol.step import Slice, Step

_TIMEOUT_SHARE = 1 / 3  # The rest of the step timeout is for a machine that suddenly slows down.
_AIM = 0.9  # Steps vary, so aiming at the whole target would have half of them miss it.
_LEAST_PROMPT_SHARE = 0.2  # Prompts get this share of a step even if streams miss the target.
_DEFAULT_STRETCH = 2.0  # Without a target, prompts may make a step this many times as long,
_DEFAULT_STEP_S = 0.05  # or this long if that is more.
_LEAST_DRAFT_ODDS = 0.2  # A draft with a lower chance of being accepted is never run.
_SURE_DRAFT_ODDS = 0.8  # A draft with a higher chance is run whatever it costs.


@dataclass(slots=True)
class _Budget:
    """What is left of a step."""

    rows: int
    logit_rows: int
    pairs: float
    seconds: float

    def afford(self, num_rows: int, row_s: float) -> int:
        if row_s == 0 or num_rows * row_s <= self.seconds:
            return num_rows
        return max(0, int(self.seconds / row_s))

    def attend(self, num_rows: int, start: int) -> int:
        """How many of these rows fit the budget of attention pairs, after `start` tokens."""
        if _count_pairs(num_rows, start) <= self.pairs:
            return num_rows
        return int(math.sqrt((start + 0.5) ** 2 + 2 * max(0, self.pairs)) - (start + 0.5))


class Batcher:
    def __init__(
        self,
        context: Context[EngineEffect],
        limits: Limits,
        timeouts: Timeouts,
        table: RequestTable,
        cache: KVCache,
        costs: StepCosts,
        lockstep: Lockstep,
    ) -> None:
        self._context = context
        self._limits = limits
        self._cache = cache
        self._costs = costs
        self._lockstep = lockstep
        # Costs are in seconds on all cores, and other workers may leave a step only some of those.
        # A group's step may take as long as those of all its members together.
        least_share = share_of(limits, 1, others_weight=MAX_WEIGHT) / limits.num_members
        self._longest_step_s = min(_TIMEOUT_SHARE, least_share / 2) * timeouts.step_s
        self._holders = table.holders
        self._running = table.in_phase[Phase.RUNNING]
        self._receiving = table.in_phase[Phase.RECEIVING]

    @property
    def has_streams(self) -> bool:
        return any(request.awaits_tokens for request in self._running)

    def plan(self) -> dict[Request, Slice]:
        """The slices of the next step, with blocks for their rows. Empty if nothing can advance."""
        requests = [request for request in self._running if self._reserve_row(request)]
        if not requests:
            return {}
        if self._limits.steps_in_flight > 1 and not self._limits.lookahead:
            requests = self._micro_batch(requests)
        largest = self._costs.largest_step_within(self._longest_step_s)
        requests = _take_turns(requests, largest)
        base = _one_row_each(requests)
        max_rows = math.ceil(min(self._limits.max_num_batched_tokens, largest.rows))
        budget = _Budget(
            rows=max_rows - len(requests),
            logit_rows=self._limits.max_logit_rows - len(requests),
            pairs=largest.pairs - base.pairs,
            seconds=self._spare_seconds(requests, base),
        )
        if budget.seconds < math.inf:
            # The cost model cannot be trusted for a step much larger than those it has seen.
            budget.rows = min(budget.rows, max(FIRST_ROWS, 2 * self._costs.most_rows))
        extras = {r: self._take_prompt(r, budget) for r in requests if r.has_prompt_left}
        drafts = self._take_drafts(requests, budget) if self._limits.max_drafts else {}
        for request in requests:
            request.scheduled_at = self._context.now
        return {r: self._slice(r, 1 + extras.get(r, 0), drafts.get(r, 0)) for r in requests}

    def weigh(self, slices: dict[Request, Slice]) -> float:
        """The claim of a planned step to shared cores. See `sharing.py`."""
        limits, predict = self._limits, self._costs.predict
        if limits.num_sharing == 1 or not (num_streams := sum(r.is_streaming for r in slices)):
            return 1.0
        if not self._costs.is_known:
            return MAX_WEIGHT  # On few cores, a step of unknown cost could outlast its timeout.
        if limits.target_step_s:
            streams_per_prompt, gap_s = 0.0, _AIM * limits.target_step_s
        else:
            streams_per_prompt = num_streams / len(self._receiving) if self._receiving else math.inf
            gap_s = MAX_STRETCH * predict(Terms(1, 1, 1, 1))
        step_s = predict(expect_terms(slices.values(), with_drafts=True))
        return weigh_streams(limits, streams_per_prompt, step_s, min(gap_s, self._longest_step_s))

    def observe(self, step: Step, done: StepDone) -> None:
        self._costs.observe(terms_of(step.slices, done.results), done.duration_s, done.core_share)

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

    def _reserve_row(self, request: Request) -> bool:
        """Whether the request has a next row, and a block for it. This never preempts."""
        if request.num_scheduled < len(request.tokens):
            return request.num_scheduled < self._cache.capacity(request)
        # A step in flight will sample its next token, and the runner can go on from there.
        end = request.num_scheduled + 1
        if not self._limits.lookahead or end >= self._horizon(request):
            return False
        return self._cache.extend(request, end) == end

    def _horizon(self, request: Request) -> int:
        """The length at which the request ends, or becomes long and has to be computed again."""
        if self._limits.short_context is None or request.is_long:
            return request.max_length
        return min(request.max_length, self._limits.short_context + 1)

    def _reserve_drafts(self, request: Request, num_drafts: int) -> int:
        """How many of these drafts get blocks. Each request keeps a block spare for its output."""
        first = request.num_scheduled + 1
        end = min(first + num_drafts, self._horizon(request) - 1)
        num_spare = len(self._holders) * len(self._limits.windows)
        return max(0, self._cache.extend(request, end, num_spare) - first)

    def _spare_seconds(self, requests: list[Request], base: Terms) -> float:
        """The time that prompts and drafts may add to a step that has the terms `base` so far."""
        target_s = self._limits.target_step_s
        if target_s is None and not any(request.has_prompt_left for request in requests):
            return math.inf
        if not (self.has_streams or self._lockstep.others_stream):
            return math.inf
        base_s = self._costs.predict(base)
        if target_s is None:
            return max(_DEFAULT_STRETCH * base_s, _DEFAULT_STEP_S) - base_s
        if self._receiving:  # Prefill is busy, and keeps a part of any cores that are shared.
            target_s *= share_of(self._limits, MAX_WEIGHT, others_weight=1)
        return max(
            _AIM * target_s - base_s, base_s * _LEAST_PROMPT_SHARE / (1 - _LEAST_PROMPT_SHARE)
        )

    def _take_prompt(self, request: Request, budget: _Budget) -> int:
        """How many rows a prompt gets beyond its first."""
        has_logits, start = request.prompt_logprobs is not None, request.num_scheduled
        end = min(len(request.tokens), self._cache.capacity(request))
        extra = budget.attend(min(end - start - 1, budget.rows), start + 1)
        if has_logits:
            extra = min(extra, budget.logit_rows)
        if budget.seconds < math.inf:
            cheapest_s = self._row_seconds(start, has_logits)
            row_s = self._row_seconds(start + budget.afford(extra, cheapest_s) / 2, has_logits)
            extra = budget.afford(extra, row_s)
            budget.seconds -= extra * row_s
        budget.rows -= extra
        budget.logit_rows -= extra * has_logits
        budget.pairs -= _count_pairs(extra, start + 1)
        return extra

    def _take_drafts(self, requests: list[Request], budget: _Budget) -> dict[Request, int]:
        """A draft is run while its chance of becoming a token exceeds its share of a step's cost.

        A request therefore gets fewer drafts when they are rejected, or when the batch is large.
        """
        streams = [r for r in requests if r.is_streaming and r.prompt_logprobs is None]
        if not streams:
            return {}
        base = _one_row_each(streams)
        base_s = self._costs.predict(base)
        round_s = self._costs.predict(base._replace(context=0, draft_rounds=1, steps=0))
        odds = min(max(round_s / base_s if base_s else 0, _LEAST_DRAFT_ODDS), _SURE_DRAFT_ODDS)
        drafts = {}
        for request in streams:
            wanted = min(self._limits.max_drafts, budget.rows, budget.logit_rows)
            wanted = budget.afford(wanted, round_s / len(streams))
            while request.acceptance_rate**wanted < odds:
                wanted -= 1
            count = drafts[request] = self._reserve_drafts(request, wanted)
            budget.rows -= count
            budget.logit_rows -= count
            budget.seconds -= count * round_s / len(streams)
        return drafts

    def _slice(self, request: Request, num_rows: int, num_drafts: int) -> Slice:
        allocation, length, start = request.allocation, len(request.tokens), request.num_scheduled
        assert allocation is not None
        end, has_logits = start + num_rows, request.prompt_logprobs is not None
        has_state = bool(allocation.blocks.state)
        return Slice(
            allocation.seat,
            allocation.blocks,
            start,
            num_rows,
            length <= end < request.max_length,
            num_drafts,
            max(0, min(end, length - 1) - start) if has_logits else 0,
            self._cache.snapshots.plan(request, num_rows + num_drafts) if has_state else (),
        )

    def _row_seconds(self, position: float, has_logits: bool) -> float:
        row = Terms(rows=1, pairs=position, context=1, logit_rows=has_logits, steps=0)
        return self._costs.predict(row)


def _take_turns(requests: list[Request], largest: Terms) -> list[Request]:
    """If even one row for each request is too much, choose those that have waited longest."""
    base = _one_row_each(requests)
    rows, context = largest.rows, min(largest.pairs, largest.context)
    if base.rows <= rows and base.context <= context:
        return requests
    chosen: set[Request] = set()
    for request in sorted(requests, key=attrgetter("scheduled_at")):
        rows, context = rows - 1, context - request.num_scheduled - 1
        if chosen and min(rows, context) < 0:
            break
        chosen.add(request)
    return [request for request in requests if request in chosen]


def _count_pairs(num_rows: int, start: int) -> float:
    """Each row attends to itself and to all positions before it."""
    return num_rows * (start + (num_rows + 1) / 2)


def _one_row_each(requests: list[Request]) -> Terms:
    context = sum(request.num_scheduled + 1 for request in requests)
    return Terms(len(requests), context, context, len(requests))
