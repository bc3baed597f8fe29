"""Guesses a sequence's next tokens. A guess can change how fast output comes, never what it is."""

from dataclasses import dataclass, field
from itertools import count, cycle, islice
from typing import Protocol
from weakref import WeakKeyDictionary

from msgspec.structs import replace

from baton.core.protocol.limits import Limits
from baton.core.protocol.step import Slice
from baton.runner.paged import PagedModel, Span
from baton.runner.sampler import sample
from baton.runner.sequence import Sequence

_NGRAM_SIZES = (8, 3)  # The longest that matches wins. Shorter ones miss too often to pay.
_CATCH_UP_SHARE = 8  # A draft model reads at most this fraction of a full step's rows in one.

Wants = list[tuple[Slice, Sequence]]


class Drafter(Protocol):
    def propose(self, wants: Wants) -> list[list[int]]:
        """For each sequence, up to its slice's `num_drafts` tokens."""


@dataclass
class _Index:
    # By an n-gram's hash, where its last use ends. A collision costs only a missed draft.
    ends: dict[int, int] = field(default_factory=dict)
    num_read: int = 0


class NgramDrafter:
    """Guesses that the last few tokens go on as they did the last time."""

    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Sequence, _Index] = WeakKeyDictionary()

    def propose(self, wants: Wants) -> list[list[int]]:
        return [self._look_up(sequence, s.num_drafts) for s, sequence in wants]

    def _look_up(self, sequence: Sequence, num_drafts: int) -> list[int]:
        index, tokens = self._indexes.setdefault(sequence, _Index()), sequence.tokens
        for size in _NGRAM_SIZES:
            first = max(0, index.num_read - size + 1)
            new = tokens[first:-1]
            ngrams = zip(*(new[offset:] for offset in range(size)), strict=False)
            index.ends.update(zip(map(hash, ngrams), count(first + size)))
        index.num_read = len(tokens) - 1
        for size in _NGRAM_SIZES:
            if end := index.ends.get(hash(tuple(tokens[-size:]))):
                # Running into the present means that the text repeats with that period.
                return list(islice(cycle(tokens[end : end + num_drafts]), num_drafts))
        return []


class ModelDrafter:
    """Samples from a smaller model, with the random numbers that the real one will use.

    Its cache has the real one's blocks, so the engine's holds cover both. Nothing else fills it,
    neither a cache hit nor a handoff: it reads each sequence from the start, a part in each step.
    """

    def __init__(self, model: PagedModel, limits: Limits) -> None:
        self.model = model
        self._max_rows = limits.max_num_batched_tokens
        # How many true tokens have KV here, and the guesses that have it after those.
        self._read: WeakKeyDictionary[Sequence, tuple[int, list[int]]] = WeakKeyDictionary()

    def propose(self, wants: Wants) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in wants]
        spans = self._catch_up(wants)
        while spans:
            logits = self.model.begin(list(spans.values())).logits()
            ends = {i: s.start + len(s.tokens) for i, s in spans.items() if s.logit_rows}
            if not ends:
                self.model.decoder.kernels.download([])
                break
            rows = [(replace(wants[i][1].sampling, logprobs=None), ends[i]) for i in ends]
            spans = {}
            for i, token in zip(
                ends, sample(self.model.decoder.kernels, logits, rows), strict=True
            ):
                s, sequence = wants[i]
                self._read[sequence] = (len(sequence.tokens), drafts[i].copy())
                drafts[i].append(token.id)
                if token.id >= 0 and len(drafts[i]) < s.num_drafts:
                    spans[i] = Span(s.seat, s.blocks, ends[i], [token.id], range(1))
        return drafts

    def _catch_up(self, wants: Wants) -> dict[int, Span]:
        """A sequence that keeps up lacks one token, or two if all its drafts hit."""
        spare = min(self._max_rows // _CATCH_UP_SHARE, self._max_rows - 2 * len(wants))
        last_id = self.model.decoder.spec.vocab_size - 1  # Models pad vocabularies differently.
        spans = {}
        for i, (s, sequence) in enumerate(wants):
            start, guesses = self._read.get(sequence, (0, []))
            for guess, token in zip(guesses, sequence.tokens[start:-1], strict=False):
                if guess != token:
                    break
                start += 1
            tokens = [min(token, last_id) for token in sequence.tokens[start : start + 2 + spare]]
            spare -= max(0, len(tokens) - 2)
            self._read[sequence] = (start + len(tokens), [])
            is_level = start + len(tokens) == len(sequence.tokens)
            logit_rows = range(len(tokens) - is_level, len(tokens))
            spans[i] = Span(s.seat, s.blocks, start, tokens, logit_rows)
        return spans
