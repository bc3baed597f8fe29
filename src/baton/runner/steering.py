"""Edits logits before sampling: grammars, min_tokens, biases, penalties and min_p."""

import math
from collections import Counter
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray
from torch import Tensor

from baton.core.protocol.step import Sampling
from baton.kernels.interface import Backend
from baton.runner.sequence import Sequence


@dataclass(frozen=True)
class CompiledGrammar:
    matcher: LLMatcher  # Each sequence advances a copy of its own.
    first_mask: bytes


def compile_grammar(vocabulary: LLTokenizer, grammar: str) -> CompiledGrammar:
    """This can take seconds, so it must not run on the step thread. It releases the GIL.

    llguidance puts much of the work off until the first mask, and each copy would repeat it.
    """
    matcher = LLMatcher(vocabulary, grammar, log_level=0)
    return CompiledGrammar(matcher, matcher.compute_bitmask())


def is_steered(sampling: Sampling) -> bool:
    return bool(
        sampling.grammar
        or sampling.min_tokens
        or sampling.logit_bias
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty != 1
        or sampling.min_p
    )


@dataclass
class _State:
    """Saves reading a sequence again at each step."""

    matcher: LLMatcher | None
    seen: set[int]  # in the prompt or the output
    counts: Counter[int] = field(default_factory=Counter)  # in the output
    num_generated: int = 0

    def read(self, tokens: list[int]) -> None:
        self.num_generated += len(tokens)
        self.seen.update(tokens)
        self.counts.update(tokens)
        if self.matcher:
            self.matcher.consume_tokens(tokens)

    def fork(self) -> "_State":
        matcher = self.matcher and self.matcher.deep_copy()
        return _State(matcher, self.seen.copy(), self.counts.copy(), self.num_generated)


class Steering:
    def __init__(self, kernels: Backend) -> None:
        self.grammars: dict[str, CompiledGrammar] = {}  # by their text
        self._kernels = kernels
        self._states: WeakKeyDictionary[Sequence, _State] = WeakKeyDictionary()

    def apply(self, logits: Tensor, sequence: Sequence, drafts: list[int]) -> list[int]:
        """Edit the first row in place, and one more after each draft. Returns those that failed."""
        state = self._catch_up(sequence)
        failed = [] if self._edit(logits[0], state, sequence) else [0]
        if drafts:
            state = state.fork()
        for row, draft in enumerate(drafts, 1):
            state.read([draft])
            if not self._edit(logits[row], state, sequence):
                failed.append(row)
        return failed

    def count_allowed(self, sequence: Sequence, drafts: list[int]) -> int:
        """How many of the drafts the sequence's grammar could take."""
        matcher = self._catch_up(sequence).matcher
        assert matcher is not None
        return matcher.deep_copy().validate_tokens(drafts)  # An error must stay in the copy.

    def _edit(self, logits: Tensor, state: _State, sequence: Sequence) -> bool:
        """False if the grammar has failed."""
        sampling, upload = sequence.sampling, self._kernels.upload
        allowed = self._allowed(state, sequence, len(logits))
        if state.matcher and state.matcher.is_error():
            return False
        if allowed is not None:
            logits.masked_fill_(upload(~allowed), -math.inf)
        if sampling.logit_bias:
            ids, biases = zip(*sampling.logit_bias, strict=True)
            logits[upload(np.array(ids))] += upload(np.array(biases, np.float32))
        if (penalty := sampling.repetition_penalty) != 1:
            seen = upload(np.fromiter(state.seen, np.int64))
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if state.counts and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = np.fromiter(state.counts.values(), np.float32)
            penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
            logits[upload(np.fromiter(state.counts, np.int64))] -= upload(penalties)
        if sampling.min_p:
            floor = logits.max() + sampling.temperature * math.log(sampling.min_p)
            logits.masked_fill_(logits < floor, -math.inf)
        return True

    def _catch_up(self, sequence: Sequence) -> _State:
        num_prompt_tokens, state = sequence.history.num_prompt_tokens, self._states.get(sequence)
        if state is None:
            grammar = sequence.sampling.grammar
            matcher = self.grammars[grammar].matcher.deep_copy() if grammar else None
            seen = set(sequence.tokens[:num_prompt_tokens])
            state = self._states[sequence] = _State(matcher, seen)
        if new := sequence.tokens[num_prompt_tokens + state.num_generated :]:
            state.read(new)
        return state

    def _allowed(self, state: _State, sequence: Sequence, size: int) -> NDArray[np.bool_] | None:
        allowed, grammar = None, sequence.sampling.grammar
        if grammar and state.matcher:
            is_first = not state.num_generated
            mask = (
                self.grammars[grammar].first_mask if is_first else state.matcher.compute_bitmask()
            )
            bits = np.frombuffer(mask, np.uint8)
            allowed = np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)
        if state.num_generated < sequence.sampling.min_tokens:
            longer = np.ones(size, np.bool_) if allowed is None else allowed.copy()
            longer[list(sequence.history.stop_ids)] = False
            if longer.any():  # A grammar that is complete wins over min_tokens.
                return longer
        return allowed
