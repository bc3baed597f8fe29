"""Guesses a sequence's next tokens. A guess can change how fast output comes, never what it is."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from itertools import count, cycle, islice

from msgspec.structs import replace

from baton.core.protocol.limits import Limits
from baton.core.protocol.step import Snapshot
from baton.runner.batches import Span, StateUse
from baton.runner.paged import PagedModel
from baton.runner.sampler import sample
from baton.runner.seats import SeatState

_NGRAM_SIZES = (8, 3)  # The longest that matches wins. Shorter ones miss too often to pay.
_CATCH_UP_SHARE = 8  # A draft model reads at most this fraction of a full step's rows in one.

Wants = list[tuple[SeatState, int]]
"""Sequences, each with the number of drafts that it may get."""


class Drafter(ABC):
    @property
    def seat_buffers(self) -> dict[str, int]:
        """The length of each of its arrays that is indexed by seat."""
        return {}

    @abstractmethod
    def propose(self, wants: Wants) -> list[list[int]]:
        """The drafts for each sequence."""

    @abstractmethod
    def release(self, seat: int) -> None:
        """Forget the sequence that was in this seat."""

    def observe(self, passed: list[tuple[SeatState, Span]]) -> None:  # noqa: B027
        """Called after the model has run these spans, and their seats have the sampled tokens."""

    def warm_up(self, lengths: list[tuple[SeatState, int]]) -> None:  # noqa: B027
        """Take the memory that drafting for sequences of these lengths needs."""


@dataclass
class _Index:
    # Maps an n-gram's hash to the end of its last use. A collision costs only a missed draft.
    ends: dict[int, int] = field(default_factory=dict)
    num_read: int = 0


class NgramDrafter(Drafter):
    """Guesses that the last few tokens go on as they did the last time."""

    def __init__(self) -> None:
        self._indexes: dict[int, _Index] = {}  # by seat

    def propose(self, wants: Wants) -> list[list[int]]:
        return [self._look_up(state, num_drafts) for state, num_drafts in wants]

    def release(self, seat: int) -> None:
        self._indexes.pop(seat, None)

    def _look_up(self, state: SeatState, num_drafts: int) -> list[int]:
        index, tokens = self._indexes.setdefault(state.seat, _Index()), state.tokens
        for size in _NGRAM_SIZES:
            first = max(0, index.num_read - size + 1)
            new = tokens[first:-1]
            ngrams = zip(*(new[offset:] for offset in range(size)), strict=False)
            index.ends.update(zip(map(hash, ngrams), count(first + size)))
        index.num_read = len(tokens) - 1
        for size in _NGRAM_SIZES:
            if end := index.ends.get(hash(tuple(tokens[-size:]))):
                # A match that runs past the end of the text repeats, so the drafts wrap around.
                return list(islice(cycle(tokens[end : end + num_drafts]), num_drafts))
        return []


class ModelDrafter(Drafter):
    """Samples from a smaller model, with the random numbers that the real one will use.

    Its KV cache uses the block numbers of the real model's first table, so the engine's holds cover
    both. If that table has a window, the draft model sees wrong KV before it, and guesses worse.
    Neither a cache hit nor a handoff fills it, so the draft model reads each sequence from its
    start, a part in each step.

    Any recurrent state uses the numbers of the real model's state blocks, and holds only true
    tokens. Each pass for a further guess therefore runs all the guesses so far.
    """

    def __init__(self, model: PagedModel, limits: Limits) -> None:
        self.model = model
        self._has_state = model.pool.spec.state_bytes > 0
        self._max_rows = limits.max_num_batched_tokens
        # By seat: how many true tokens have KV here, and the drafts that have KV after those.
        self._read: dict[int, tuple[int, list[int]]] = {}

    def propose(self, wants: Wants) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in wants]
        spans = self._catch_up(wants)
        while spans:
            logits = self.model.begin(list(spans.values())).finish()
            ends = {i: s.start + len(s.tokens) for i, s in spans.items() if s.logit_rows}
            if not ends:
                self.model.decoder.kernels.download([])()
                break
            rows = [(replace(wants[i][0].sampling, logprobs=None), ends[i]) for i in ends]
            spans = {}
            tokens = sample(self.model.decoder.kernels, logits, rows).read()
            for i, token in zip(ends, tokens, strict=True):
                state, num_drafts = wants[i]
                kept = [] if self._has_state else drafts[i].copy()
                self._read[state.seat] = (len(state.tokens), kept)
                drafts[i].append(token.id)
                if token.id >= 0 and len(drafts[i]) < num_drafts:
                    spans[i] = self._span(
                        state, len(state.tokens) + len(kept), drafts[i][len(kept) :], True
                    )
        return drafts

    def release(self, seat: int) -> None:
        self._read.pop(seat, None)

    def warm_up(self, lengths: list[tuple[SeatState, int]]) -> None:
        spans = [self._span(state, 0, [0] * length, True) for state, length in lengths]
        rows = [(state.sampling, 0) for state, _ in lengths]
        sample(self.model.decoder.kernels, self.model.begin(spans).finish(), rows).read()

    def _catch_up(self, wants: Wants) -> dict[int, Span]:
        """A sequence that keeps up lacks one token, or two if all its drafts hit."""
        spare = min(self._max_rows // _CATCH_UP_SHARE, self._max_rows - 2 * len(wants))
        last_id = self.model.decoder.spec.vocab_size - 1  # Models pad vocabularies differently.
        spans = {}
        for i, (state, _) in enumerate(wants):
            start, guesses = self._read.get(state.seat, (0, []))
            for guess, token in zip(guesses, state.tokens[start:-1], strict=False):
                if guess != token:
                    break
                start += 1
            tokens = [min(token, last_id) for token in state.tokens[start : start + 2 + spare]]
            spare -= max(0, len(tokens) - 2)
            self._read[state.seat] = (start + len(tokens), [])
            is_level = start + len(tokens) == len(state.tokens)
            spans[i] = self._span(state, start, tokens, is_level)
        return spans

    def _span(self, state: SeatState, start: int, tokens: list[int], samples: bool) -> Span:
        use, end = None, start + len(tokens)
        if self._has_state:
            saves = [Snapshot(end, state.state_blocks)] if end <= len(state.tokens) else []
            use = StateUse(state.state_blocks, 0, 0, saves)
        return Span(state.seat, start, tokens, range(len(tokens) - samples, len(tokens)), state=use)
