"""Edits logits before sampling: grammars, min_tokens, biases, penalties and min_p."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray
from torch import Tensor

from baton.core.step import History, Sampling, Slice
from baton.kernels.interface import Kernels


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
    """Saves reading a history again at each step. After a preemption or a resume it is rebuilt."""

    history: History
    num_read: int
    matcher: LLMatcher | None
    seen: set[int]  # in the prompt or the output
    counts: Counter[int] = field(default_factory=Counter)  # in the output


class Steering:
    def __init__(self, kernels: Kernels[Any, Any], num_seats: int) -> None:
        self.states: list[_State | None] = [None] * num_seats
        self.vocabulary: Callable[[], LLTokenizer] | None = None  # Grammars need it.
        self._kernels = kernels

    def apply(self, logits: Tensor, s: Slice) -> bool:
        """Edit one row in place. False if its grammar has failed."""
        assert s.sampling is not None
        sampling, state, upload = s.sampling, self._catch_up(s), self._kernels.upload
        allowed = _allowed(state, sampling, len(logits))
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

    def _catch_up(self, s: Slice) -> _State:
        assert s.history is not None and s.sampling is not None
        history, state = s.history, self.states[s.seat]
        if state is None or state.history is not history:
            matcher = None
            if s.sampling.grammar:
                assert self.vocabulary is not None
                matcher = LLMatcher(self.vocabulary(), s.sampling.grammar, log_level=0)
            prompt = history.tokens[: history.num_prompt_tokens]
            state = self.states[s.seat] = _State(history, len(prompt), matcher, set(prompt))
        if new := history.tokens[state.num_read : s.end]:
            state.num_read = s.end
            state.seen.update(new)
            state.counts.update(new)
            if state.matcher:
                state.matcher.consume_tokens(new)
        return state


def _allowed(state: _State, sampling: Sampling, vocab_size: int) -> NDArray[np.bool_] | None:
    allowed = None
    if state.matcher:
        bits = np.frombuffer(state.matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)
    if state.num_read - state.history.num_prompt_tokens < sampling.min_tokens:
        longer = np.ones(vocab_size, np.bool_) if allowed is None else allowed.copy()
        longer[list(state.history.stop_ids)] = False
        if longer.any():  # A grammar that is complete wins over min_tokens.
            return longer
    return allowed
