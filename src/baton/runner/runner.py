"""Runs the engine's steps on the model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from baton.core.protocol.limits import Limits
from baton.core.protocol.step import GRAMMAR_FAILED, Result, Sampling, Slice, Step, Token
from baton.model.decoder import Decoder
from baton.runner.drafts import Drafter, ModelDrafter, NgramDrafter
from baton.runner.paged import PagedModel, Pass, Span
from baton.runner.ranks.group import Group
from baton.runner.sampler import sample
from baton.runner.sequence import Sequence
from baton.runner.stage import Variant
from baton.runner.steering import Steering, is_steered


@dataclass(slots=True)
class _Part:
    """A slice, with what only the runner could know: a follow-on's token, and the drafts."""

    slice: Slice
    sequence: Sequence | None
    start: int
    tokens: list[int]  # none if the sequence has ended
    drafts: list[int] = field(default_factory=list)
    first_row: int = 0  # of its logits

    @property
    def span(self) -> Span:
        """Scored rows lead a slice. Where it also samples, they run up to the row that does."""
        s, tokens = self.slice, self.tokens + self.drafts
        first = 0 if s.scored else len(self.tokens) - 1
        logit_rows = range(first, len(tokens) if s.sampling else len(s.scored))
        return Span(
            s.seat, s.blocks, self.start, tokens, logit_rows, Variant(s.adapter_slot, s.is_long)
        )


@dataclass(frozen=True)
class Flight:
    """A step that has left this rank. Others may begin while it is in a pipeline's later stages."""

    wait: Callable[[], None]  # on any one thread, in the order of the steps
    finish: Callable[[], list[Result]]  # after that, on the steps' thread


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
        """A smaller `num_blocks` than the limits' makes a runner that is fit only to warm up."""
        self.decoder = decoder
        self.limits = limits
        num_blocks = num_blocks or limits.num_blocks
        self._model = PagedModel(decoder, limits, kv_dtype, num_blocks, group)
        self.pool, self.planes = self._model.pool, self._model.planes
        self.load_adapter = self._model.load_adapter
        self.steering = Steering(decoder.kernels)
        self._sequences: list[Sequence | None] = [None] * limits.num_seats
        self._drafter: Drafter = NgramDrafter()
        if draft_decoder is not None:
            draft_model = PagedModel(draft_decoder, limits, kv_dtype, num_blocks)
            self._drafter = ModelDrafter(draft_model, limits)

    @property
    def seat_buffers(self) -> dict[str, int]:
        """The length of each buffer that is indexed by seat, for the check at start-up."""
        return {"block tables": len(self._model.tables), "sequences": len(self._sequences)}

    def run(self, step: Step) -> list[Result]:
        """On return, the step's KV is written."""
        flight = self.begin(step)
        flight.wait()
        return flight.finish()

    @torch.no_grad()
    def begin(self, step: Step) -> Flight:
        parts = [self._resolve(s) for s in step.slices]
        live = [part for part in parts if part.tokens]
        if not live:
            return Flight(lambda: None, lambda: [Result()] * len(parts))
        self._draft(live)
        begun = self._model.begin([part.span for part in live])
        return Flight(begun.wait, partial(self._finish, begun, parts))

    @torch.no_grad()
    def _finish(self, begun: Pass, parts: list[_Part]) -> list[Result]:
        tokens = self._sample(begun.logits(), [part for part in parts if part.tokens])
        return [_accept(part, tokens) if part.tokens else Result() for part in parts]

    def warm_up(self) -> None:
        """Compile every kernel and take the memory of the largest step. It overwrites block 0."""
        limits = self.limits
        longest = min(limits.max_model_len, limits.pool_tokens)
        blocks = (0,) * limits.max_blocks_per_seat
        sampling = Sampling(temperature=1.0, logprobs=20)

        def rehearse(num_sequences: int, num_tokens: int) -> None:
            shares = [(num_tokens + seat) // num_sequences for seat in range(num_sequences)]
            prompts = [[0] * min(share, longest) for share in shares]
            self.run(Step(0, [Slice(i, blocks, 0, p, sampling) for i, p in enumerate(prompts)]))
            if isinstance(self._drafter, ModelDrafter):
                spans = [Span(i, blocks, 0, p, range(1)) for i, p in enumerate(prompts)]
                logits = self._drafter.model.begin(spans).logits()
                sample(self.decoder.kernels, logits, [(sampling, 0)] * len(spans))

        num_tokens = limits.max_num_batched_tokens
        rehearse(limits.max_running, num_tokens)
        row = [0] * min(limits.max_logit_rows, longest)
        self.run(Step(0, [Slice(0, blocks, 0, row, None, scored=tuple(row), num_top=20)]))
        while num_tokens:  # cuBLAS loads other kernels for other sizes.
            rehearse(1, num_tokens)
            num_tokens //= 2
        self.pool.write(blocks, 0, 1, self.pool.read(blocks, 0, 1))

    def _resolve(self, s: Slice) -> _Part:
        if s.sampling is None or s.history is None:
            return _Part(s, None, s.start, s.tokens)
        sequence = self._sequences[s.seat]
        if sequence is None or sequence.history is not s.history:
            assert s.tokens, "a follow-on comes after a slice that sampled"
            sequence = Sequence(s.history, s.sampling, s.history.tokens[: s.end])
            self._sequences[s.seat] = sequence
        if s.tokens:
            return _Part(s, sequence, s.start, s.tokens)
        tokens = [] if sequence.has_ended else sequence.tokens[-1:]
        return _Part(s, sequence, len(sequence.tokens) - 1, tokens)

    def _draft(self, parts: list[_Part]) -> None:
        wanting = [(p, p.sequence) for p in parts if p.slice.num_drafts and p.sequence]
        if not wanting:
            return
        guesses = self._drafter.propose([(part.slice, sequence) for part, sequence in wanting])
        for (part, sequence), drafts in zip(wanting, guesses, strict=True):
            part.drafts = self._usable(drafts, sequence)

    def _usable(self, drafts: list[int], sequence: Sequence) -> list[int]:
        """A stop token needs no row: the row before it samples it, and nothing follows."""
        vocab_size, stop_ids = self.decoder.spec.vocab_size, sequence.history.stop_ids
        drafts = list(takewhile(lambda id: 0 <= id < vocab_size and id not in stop_ids, drafts))
        if drafts and sequence.sampling.grammar:
            return drafts[: self.steering.count_allowed(sequence, drafts)]
        return drafts

    def _sample(self, logits: Tensor, parts: list[_Part]) -> list[Token]:
        """A token for each row of logits. A draft's row is sampled as if the draft were true."""
        rows: list[tuple[Sampling, int]] = []
        given: dict[int, int] = {}
        steered: list[tuple[int, Sequence, list[int]]] = []
        for part in parts:
            s, part.first_row = part.slice, len(rows)
            for token in s.scored:
                given[len(rows)] = token
                rows.append((Sampling(logprobs=s.num_top), 0))
            if s.sampling is not None:
                if part.sequence and is_steered(s.sampling):
                    steered.append((len(rows), part.sequence, part.drafts))
                end = part.start + len(part.tokens)
                rows += [(s.sampling, at) for at in range(end, end + 1 + len(part.drafts))]
        if not rows:
            self.decoder.kernels.download([])  # Without tokens to wait for, wait for the KV.
            return []
        keeps_raw = any(sequence.sampling.logprobs is not None for _, sequence, _ in steered)
        edited = logits.clone() if keeps_raw else logits
        failed = [
            row + offset
            for row, sequence, drafts in steered
            for offset in self.steering.apply(edited[row:], sequence, drafts)
        ]
        tokens = sample(self.decoder.kernels, edited, rows, raw=logits, given=given)
        for row in failed:
            tokens[row] = Token(GRAMMAR_FAILED)
        return tokens


def _accept(part: _Part, tokens: list[Token]) -> Result:
    """A row counts only if the drafts before it were what the model sampled."""
    first = last = part.first_row + len(part.slice.scored)
    scores = tuple(tokens[part.first_row : first])
    if part.slice.sampling is None:
        return Result(scores=scores)
    for draft in part.drafts:
        if tokens[last].id != draft:
            break
        last += 1
    sampled = tuple(tokens[first : last + 1])
    if part.sequence:
        part.sequence.extend(sampled)
    return Result(sampled, len(part.drafts), scores)
