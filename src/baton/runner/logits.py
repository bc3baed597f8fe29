"""Edits logits before sampling: grammar masks, min_tokens, biases, penalties and min_p."""

import math
from collections import Counter
from copy import copy

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.core.protocol.step import NewSeat, Sampling
from baton.kernels.interface import Backend
from baton.runner.grammars import Mask


def edits_logits(sampling: Sampling) -> bool:
    return bool(
        sampling.grammar
        or sampling.min_tokens
        or sampling.logit_bias
        or sampling.allowed_ids
        or sampling.presence_penalty
        or sampling.frequency_penalty
        or sampling.repetition_penalty != 1
        or sampling.min_p
    )


class LogitsProcessor:
    """Serves one sequence, and keeps counts of its tokens so as to read each only once."""

    def __init__(self, new: NewSeat) -> None:
        assert new.sampling is not None
        self._sampling = new.sampling
        self._stop_ids = new.stop_ids
        self._allowed_ids = np.array(new.sampling.allowed_ids, np.int64)
        self._num_prompt_tokens = new.num_prompt_tokens
        self._seen = set(new.tokens[: new.num_prompt_tokens])  # in the prompt or the output
        self._counts: Counter[int] = Counter()  # in the output
        self._num_generated = 0

    def apply(
        self,
        kernels: Backend,
        logits: Tensor,
        tokens: list[int],
        drafts: list[int],
        masks: list[Mask],
    ) -> None:
        """Edit the first row in place, for the token after `tokens`, and one more for each draft.

        A sequence with a grammar has a mask for each of these rows. Others have none.
        """
        self._read(tokens[self._num_prompt_tokens + self._num_generated :])
        self._edit(kernels, logits[0], masks[0] if masks else None)
        if not drafts:
            return
        fork = copy(self)
        fork._seen, fork._counts = self._seen.copy(), self._counts.copy()
        for row, draft in enumerate(drafts, 1):
            fork._read([draft])
            fork._edit(kernels, logits[row], masks[row] if masks else None)

    def _read(self, tokens: list[int]) -> None:
        self._num_generated += len(tokens)
        self._seen.update(tokens)
        self._counts.update(tokens)

    def _edit(self, kernels: Backend, logits: Tensor, mask: Mask | None) -> None:
        sampling, upload = self._sampling, kernels.upload
        if (allowed := self._allowed(mask, len(logits))) is not None:
            logits.masked_fill_(upload(~allowed), -math.inf)
        if sampling.logit_bias:
            ids, biases = zip(*sampling.logit_bias, strict=True)
            logits[upload(np.array(ids))] += upload(np.array(biases, np.float32))
        if (penalty := sampling.repetition_penalty) != 1:
            seen = upload(np.fromiter(self._seen, np.int64))
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / penalty, values * penalty)
        if self._counts and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = np.fromiter(self._counts.values(), np.float32)
            penalties = sampling.presence_penalty + sampling.frequency_penalty * counts
            logits[upload(np.fromiter(self._counts, np.int64))] -= upload(penalties)
        if sampling.min_p:
            floor = logits.max() + sampling.temperature * math.log(sampling.min_p)
            logits.masked_fill_(logits < floor, -math.inf)

    def _allowed(self, mask: Mask | None, size: int) -> NDArray[np.bool_] | None:
        allowed = None
        if mask is not None:
            bits = np.frombuffer(mask, np.uint8)
            allowed = np.unpackbits(bits, count=size, bitorder="little").view(np.bool_)
        elif len(self._allowed_ids):
            allowed = np.zeros(size, np.bool_)
            allowed[self._allowed_ids] = True
        if self._num_generated < self._sampling.min_tokens:
            longer = np.ones(size, np.bool_) if allowed is None else allowed.copy()
            longer[list(self._stop_ids)] = False
            if longer.any():  # A grammar that is complete wins over min_tokens.
                return longer
        return allowed
