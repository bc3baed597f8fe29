"""Runs the engine's steps on the model.

On a GPU the runner *runs ahead*: it launches a step before it has read the tokens of the one
before. Those tokens stay on the device, where the new step finds them. Penalties and grammars do
need them on the host, but only for sampling. So the runner first launches the forward pass, and
reads the tokens and lists its edits while the device is busy with that. If such a token ends its
sequence, the new step has computed one row too many, whose result is dropped.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import takewhile

import numpy as np
import torch
from torch import Tensor

from baton.core.protocol.limits import Limits
from baton.core.protocol.step import (
    NO_TOKEN,
    Blocks,
    Failure,
    NewSeat,
    Result,
    Sampling,
    Slice,
    Step,
    Token,
)
from baton.model.decoder import Decoder
from baton.model.parts.forward import never
from baton.runner.batches import BlockTables, Span
from baton.runner.drafts import Drafter, ModelDrafter, NgramDrafter
from baton.runner.grammars import Grammars, Mask
from baton.runner.logits import Edits
from baton.runner.paged import PagedModel, PendingStep
from baton.runner.ranks.group import Group
from baton.runner.sampler import Sampled, sample
from baton.runner.seats import SeatState
from baton.runner.trained_drafts import TrainedDrafter


@dataclass(slots=True)
class _Rows:
    """A slice, with what only the runner knows: its true start, its tokens, and its drafts."""

    slice: Slice
    state: SeatState
    start: int
    tokens: list[int]
    samples: bool
    is_deferred: bool = False
    error: Failure | None = None
    drafts: list[int] = field(default_factory=list)
    masks: list[Mask] = field(default_factory=list)  # under a grammar, one for each sampled row
    first_logit_row: int = 0

    def plan_span(self) -> Span:
        """Rows with prompt logprobs lead a slice. If it also samples, they run up to that row."""
        tokens, num_logprobs = self.tokens + self.drafts, self.slice.num_prompt_logprobs
        first = 0 if num_logprobs else len(self.tokens) - 1
        logit_rows = range(first, len(tokens) if self.samples else num_logprobs)
        use, end = None, self.start + len(self.tokens)
        if self.slice.blocks.state:
            use = self.state.use_state(self.slice, self.start, end, len(self.drafts))
        return Span(self.state.seat, self.start, tokens, logit_rows, self.state.variant, use)

    @property
    def gives_token(self) -> bool:
        return self.samples and not (self.is_deferred or self.error)


@dataclass(slots=True)
class _Begun:
    """A step whose sampling has been launched."""

    parts: list[_Rows]
    passed: list[tuple[SeatState, Span]]
    sampled: Sampled
    is_abandoned: Callable[[], bool]
    results: list[Result] | None = None  # once the host has read the tokens


class Runner:
    """Steps begin on one thread, in the order of their launch, and finish in that order."""

    def __init__(
        self,
        decoder: Decoder,
        limits: Limits,
        kv_dtype: str,
        num_blocks: int | None = None,
        draft_decoder: Decoder | None = None,
        group: Group | None = None,
    ) -> None:
        """Give `num_blocks` only for a trial runner, whose small pool is enough to warm up."""
        self.decoder = decoder
        self.limits = limits
        self.grammars = Grammars()
        num_blocks = num_blocks or limits.num_blocks
        self._seats: dict[int, SeatState] = {}
        self._unread: deque[_Begun] = deque()
        # The members of an expert group serve each other at the end of each step.
        self.runs_ahead = (
            decoder.kernels.is_asynchronous and limits.lookahead and limits.num_members == 1
        )
        self._tables = BlockTables(limits)
        self._model = PagedModel(decoder, self._tables, limits, kv_dtype, num_blocks, group)
        self.pool = self._model.pool
        self.cache_spec = decoder.spec.cache(kv_dtype)  # of the whole model
        # A table that has fewer layers than the others takes as much memory.
        self.kv_bytes_per_token = self.cache_spec.block_bytes(1) * len(limits.windows)
        self.load_adapter = self._model.load_adapter
        self.join_exchange = self._model.join_exchange
        self._drafter: Drafter = NgramDrafter()
        if decoder.spec.drafter:
            self._drafter = TrainedDrafter(self._model, limits)
        elif draft_decoder is not None:
            draft_model = PagedModel(
                draft_decoder, self._tables, limits, kv_dtype, num_blocks, is_draft=True
            )
            self._drafter = ModelDrafter(draft_model, limits)

    @property
    def seat_buffers(self) -> dict[str, int]:
        """The length of each array that is indexed by seat, for the check at start-up.

        All other state of a seat is made when a sequence takes it, and has no size to get wrong.
        """
        own = {"sampled tokens": len(self._model.sampled)}
        return own | self._tables.seat_buffers | self._drafter.seat_buffers

    def run(self, step: Step) -> list[Result]:
        """On return, the step's KV is written."""
        pending = self.begin(step)
        pending.wait()
        return pending.finish()

    @torch.no_grad()
    def begin(
        self, step: Step, is_abandoned: Callable[[], bool] = never
    ) -> PendingStep[list[Result]]:
        """Once the step is abandoned, its results and the KV of its rows mean nothing."""
        self.decoder.kernels.claim_cores(step.core_weight)
        for seat in (*step.released, *(new.seat for new in step.admitted)):
            self._release(seat)
        for new in step.admitted:
            self._seats[new.seat] = SeatState(new, self.grammars, self.decoder.spec.vocab_size)
        if is_abandoned():
            return PendingStep(lambda: [Result()] * len(step.slices))
        self._read_steps(keep=int(self.may_run_ahead(step)))
        self.grammars.begin_step()
        parts = [self._resolve(s) for s in step.slices]
        live = [part for part in parts if part.tokens]
        if not live:
            self.grammars.await_any([part.state.grammar for part in parts if part.state.grammar])
            results = [_accept(part, []) for part in parts]
            return PendingStep(lambda: results)
        self._draft(live)
        passed = [(part.state, part.plan_span()) for part in live]
        forward = self._model.begin([span for _, span in passed], is_abandoned)

        @torch.no_grad()
        def begin_sampling() -> _Begun:
            begun = _Begun(parts, passed, self._sample(forward.finish(), live), is_abandoned)
            self._unread.append(begun)
            return begun

        if self.limits.pipeline_parallel_size > 1:  # The logits come after the last stage.
            return PendingStep(lambda: self._finish(begin_sampling()), forward.wait)
        begun = begin_sampling()
        return PendingStep(lambda: self._finish(begun), begun.sampled.wait)

    def may_run_ahead(self, step: Step) -> bool:
        """Whether the step can begin before the host has the last step's tokens."""
        if not (self.runs_ahead and self._unread) or self.decoder.spec.drafter:
            return False
        if any(s.num_drafts for s in step.slices) or any(p.drafts for p in self._unread[-1].parts):
            return False
        # A row whose mask comes too late is run again, which would spoil recurrent state.
        return not any(p.slice.blocks.state and p.state.grammar for p in self._unread[-1].parts)

    @torch.no_grad()
    def end_step(self) -> float:
        """Call this after a step's `finish`. Returns the seconds that went to other workers."""
        return self._model.end_step() + self.decoder.kernels.withheld_seconds()

    def warm_up(self) -> None:
        """Compile every kernel and take the memory of the largest step. It overwrites block 0."""
        limits = self.limits
        longest = min(limits.max_model_len, limits.pool_tokens)
        table = (0,) * limits.max_blocks_per_seat
        blocks = Blocks((table,) * len(limits.windows), (0,) * limits.state_blocks)
        sampling = Sampling(temperature=1.0, logprobs=20)

        def run(slices: list[Slice], adapter_slot: int | None = None) -> None:
            seats = (
                NewSeat(
                    seat=s.seat,
                    tokens=[0] * (s.end + 1),
                    num_prompt_tokens=s.end,
                    sampling=sampling,
                    adapter_slot=adapter_slot,
                )
                for s in slices
            )
            self.run(Step(admitted=tuple(seats), slices=tuple(slices)))

        def rehearse(num_sequences: int, num_tokens: int) -> None:
            shares = [(num_tokens + seat) // num_sequences for seat in range(num_sequences)]
            lengths = [min(share, longest) for share in shares]
            run([Slice(seat, blocks, 0, n, samples=True) for seat, n in enumerate(lengths)])
            self._drafter.warm_up([(self._seats[seat], n) for seat, n in enumerate(lengths)])

        num_tokens = limits.max_num_batched_tokens
        rehearse(limits.max_running, num_tokens)
        num_rows = min(limits.max_logit_rows, longest)
        run([Slice(0, blocks, 0, num_rows, num_prompt_logprobs=num_rows)])
        run([Slice(0, blocks, 0, min(num_tokens, longest), samples=True)], adapter_slot=0)
        while num_tokens:  # Products of other sizes take other kernels.
            rehearse(1, num_tokens)
            if 1 < num_tokens < limits.max_running:
                rehearse(num_tokens, num_tokens)
            num_tokens //= 2
        self.run(Step(released=tuple(self._seats)))

    def _release(self, seat: int) -> None:
        if (state := self._seats.pop(seat, None)) and state.grammar:
            state.grammar.cancel()
        self._tables.clear(seat)
        self._drafter.release(seat)

    def _read_steps(self, keep: int = 0) -> None:
        """Wait for the tokens of all begun steps but the `keep` newest."""
        while len(self._unread) > keep:
            self._finish(self._unread[0])

    @torch.no_grad()
    def _finish(self, begun: _Begun) -> list[Result]:
        if begun.results is None:
            oldest = self._unread.popleft()
            assert oldest is begun, "steps finish in order"
            tokens = begun.sampled.read()
            for part in begun.parts:
                part.state.num_unread -= part.gives_token
            begun.results = [_accept(part, tokens) for part in begun.parts]
            if not begun.is_abandoned():
                self._drafter.observe(begun.passed)
        return begun.results

    def _resolve(self, s: Slice) -> _Rows:
        state = self._seats[s.seat]
        if state.has_ended:
            return _Rows(s, state, s.start, [], samples=False)
        self._tables.update(s.seat, s.blocks.tables)
        state.state_blocks = s.blocks.state
        if state.num_unread:
            return _Rows(s, state, len(state.tokens), [~s.seat], s.samples)
        start = min(s.start, len(state.tokens) - 1)
        part = _Rows(s, state, start, state.tokens[start : start + s.num_tokens], s.samples)
        if s.samples and not self._find_mask(part):
            part.samples = False
            part.tokens.pop()
        return part

    def _find_mask(self, part: _Rows) -> bool:
        """False if the sequence has a grammar, and its next mask is not ready or has failed."""
        if (grammar := part.state.grammar) and not part.masks:
            if mask := self.grammars.next_mask(grammar, part.state.tokens):
                part.masks = [mask]
            else:
                part.is_deferred = mask is None
                part.error = None if part.is_deferred else Failure.GRAMMAR
        return not (part.is_deferred or part.error)

    def _draft(self, parts: list[_Rows]) -> None:
        if not (parts := [part for part in parts if part.samples and part.slice.num_drafts]):
            return
        guesses = self._drafter.propose([(part.state, part.slice.num_drafts) for part in parts])
        for part, drafts in zip(parts, guesses, strict=True):
            part.drafts = self._usable(drafts, part.state)
            if part.state.grammar:
                part.masks += self.grammars.draft_masks(part.state.grammar, part.drafts)
                del part.drafts[len(part.masks) - 1 :]

    def _usable(self, drafts: list[int], state: SeatState) -> list[int]:
        """The drafts before any stop token, which needs no row because nothing follows it."""
        vocab_size, stop_ids = self.decoder.spec.vocab_size, state.stop_ids
        return list(takewhile(lambda id: 0 <= id < vocab_size and id not in stop_ids, drafts))

    def _sample(self, logits: Tensor, parts: list[_Rows]) -> Sampled:
        """A token for each row of logits. A draft's row is sampled as if the draft were true."""
        kernels = self.decoder.kernels
        rows: list[tuple[Sampling, int]] = []
        given: dict[int, int] = {}
        edits, keeps_raw, last_rows = Edits(), False, {}
        if any(part.state.processor and part.state.num_unread for part in parts):
            self._read_steps()
        for part in parts:
            state, part.first_logit_row = part.state, len(rows)
            first = part.start + 1
            for token in state.tokens[first : first + part.slice.num_prompt_logprobs]:
                given[len(rows)] = token
                rows.append((Sampling(logprobs=state.sampling.logprobs or 0), 0))
            if part.samples:
                if state.processor and not state.has_ended and self._find_mask(part):
                    state.processor.list_edits(
                        edits, len(rows), state.tokens, part.drafts, part.masks
                    )
                    keeps_raw |= state.sampling.logprobs is not None
                if part.gives_token:
                    state.num_unread += 1
                    last_rows[state.seat] = len(rows)
                end = part.start + len(part.tokens)
                rows += [(state.sampling, at) for at in range(end, end + 1 + len(part.drafts))]
        if not rows:  # Without tokens to wait for, the step waits for its KV.
            no_ids = logits.new_empty(0)
            return Sampled(no_ids, kernels.download([no_ids]), {})
        edited = logits.clone() if keeps_raw else logits
        edits.apply(kernels, edited)
        sampled = sample(kernels, edited, rows, raw=logits, given=given)
        if self.runs_ahead and last_rows:
            seats, own = kernels.upload(np.array([[*last_rows], [*last_rows.values()]]))
            self._model.sampled[seats] = sampled.ids[own]
        return sampled


def _accept(part: _Rows, tokens: list[Token]) -> Result:
    """A draft's row counts only if the drafts before it were what the model sampled."""
    if part.state.has_ended:
        return Result()
    first = last = part.first_logit_row + part.slice.num_prompt_logprobs
    prompt_logprobs = tuple(tokens[part.first_logit_row : first])
    for draft in part.drafts:
        if tokens[last].id != draft:
            break
        last += 1
    sampled, error = tuple(tokens[first : last + part.gives_token]), part.error
    if any(token.id == NO_TOKEN for token in (*prompt_logprobs, *sampled[-1:])):
        sampled, error = sampled[:-1], Failure.NOT_FINITE
    result = Result(sampled, len(part.drafts), prompt_logprobs, error, part.is_deferred)
    part.state.extend(result)
    return result
