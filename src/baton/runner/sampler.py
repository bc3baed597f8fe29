"""Turns logits into tokens and log-probabilities."""

import struct
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from baton.core.step import NO_TOKEN, Sampling, Token
from baton.kernels.interface import Draws, Kernels

_MIN_TEMPERATURE = 1e-5  # Below this, sampling is greedy.
_MIN_TOP_P = 1e-30  # Smaller values would round to zero in float32.


def sample(
    kernels: Kernels[Any, Any], logits: Tensor, rows: list[tuple[Sampling, int]]
) -> list[Token]:
    """One token for each row of `logits`, given how to draw it and the position it will have."""
    vocab_size = logits.shape[1]
    keys = [0 if _is_greedy(s) else _key(s, position) for s, position in rows]
    draws = Draws(
        temperature=np.array([0 if _is_greedy(s) else s.temperature for s, _ in rows], np.float32),
        top_k=np.array([min(s.top_k or vocab_size, vocab_size) for s, _ in rows], np.int32),
        top_p=np.array([max(s.top_p, _MIN_TOP_P) for s, _ in rows], np.float32),
        keys=np.array(keys, np.uint64).view(np.uint32).reshape(-1, 2),
    )
    ids = kernels.sample(logits, draws).tolist()
    return [
        Token(token)
        if sampling.logprobs is None or token == NO_TOKEN
        else _with_logprobs(token, logits[row], sampling.logprobs)
        for row, (token, (sampling, _)) in enumerate(zip(ids, rows, strict=True))
    ]


def _is_greedy(sampling: Sampling) -> bool:
    return sampling.temperature < _MIN_TEMPERATURE or sampling.top_k == 1


def _key(sampling: Sampling, position: int) -> int:
    return xxhash.xxh3_64_intdigest(struct.pack("<qqq", sampling.seed, sampling.choice, position))


def _with_logprobs(token: int, logits: Tensor, num_top: int) -> Token:
    # Row by row, so that torch sums in the same order whatever else is in the batch.
    logprobs = logits.log_softmax(dim=0)
    top = logprobs.topk(min(num_top, len(logprobs)))
    alternatives = tuple(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    return Token(token, logprobs[token].item(), alternatives)
