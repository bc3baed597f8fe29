"""Edits logits before sampling: grammar masks, min_tokens, biases, penalties and min_p.

Each sequence lists its edits on the host. One `Edits` collects them for the whole step, and applies
each kind to all rows at once, so the number of launches does not grow with the batch.
"""

import math
from array import array
from collections.abc import Iterable
from copy import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.core.protocol.step import NewSeat, Sampling
from baton.kernels.interface import Backend
from baton.runner.grammars import Mask

_Bits = NDArray[np.uint8]  # one for each token, as in a `Mask`
_Entries = list[tuple[NDArray[Any], ...]]


def edits_logits(sampling: Sampling) -> bool:
    return bool(
        sampling.grammar
        or sampling.min_tokens
        or sampling.logit_bias
        or sampling.allowed_ids
        or _has_penalty(sampling)
        or sampling.min_p
    )


class Edits:
    """Each list has a tuple of arrays for each edited row. A place is an index into all logits."""

    def __init__(self) -> None:
        self.masks: _Entries = []  # the row, and the bits of the tokens that it allows
        self.biases: _Entries = []  # places, and what is added there
        self.penalties: _Entries = []  # places, their repetition penalty, and what is subtracted
        self.floors: _Entries = []  # the row, and how far below its peak min_p cuts

    def apply(self, kernels: Backend, logits: Tensor) -> None:
        def upload(entries: _Entries) -> list[Tensor]:
            return [kernels.upload(np.concatenate(arrays)) for arrays in zip(*entries, strict=True)]

        flat = logits.view(-1)
        if self.masks:
            rows, bits = upload(self.masks)
            each_bit = kernels.upload(1 << np.arange(8, dtype=np.uint8))
            is_banned = (bits[:, :, None] & each_bit).logical_not().flatten(1)[:, : logits.shape[1]]
            logits[rows] = logits[rows].masked_fill_(is_banned, -math.inf)
        if self.biases:
            places, biases = upload(self.biases)
            flat[places] += biases
        if self.penalties:
            places, factors, costs = upload(self.penalties)
            values = flat[places]
            flat[places] = torch.where(values > 0, values / factors, values * factors) - costs
        if self.floors:
            rows, depths = upload(self.floors)
            own = logits[rows]
            logits[rows] = own.masked_fill_(own < own.amax(1, keepdim=True) + depths, -math.inf)


class _Counts:
    """How often each token has occurred in the output. The prompt's tokens start at zero."""

    def __init__(self, prompt: Iterable[int]) -> None:
        self.ids = array("q", set(prompt))
        self.counts = array("f", [0]) * len(self.ids)
        self._places = dict(zip(self.ids, range(len(self.ids)), strict=True))

    def add(self, token: int) -> None:
        if (place := self._places.setdefault(token, len(self.ids))) == len(self.ids):
            self.ids.append(token)
            self.counts.append(0)
        self.counts[place] += 1

    def fork(self) -> "_Counts":
        fork = copy(self)
        fork.ids, fork.counts, fork._places = self.ids[:], self.counts[:], self._places.copy()
        return fork


class LogitsProcessor:
    """Serves one sequence, and keeps counts of its tokens so as to read each only once."""

    def __init__(self, new: NewSeat, vocab_size: int) -> None:
        assert new.sampling is not None
        self._sampling = sampling = new.sampling
        self._vocab_size = vocab_size
        self._num_prompt_tokens = self._num_read = new.num_prompt_tokens
        self._allowed = self._to_bits(sampling.allowed_ids) if sampling.allowed_ids else None
        self._not_stops = self._to_bits(new.stop_ids, False) if sampling.min_tokens else None
        self._bias_ids = np.array([id for id, _ in sampling.logit_bias], np.int64)
        self._biases = np.array([bias for _, bias in sampling.logit_bias], np.float32)
        counts_prompt = sampling.repetition_penalty != 1
        self._counts = _Counts(new.tokens[: new.num_prompt_tokens] if counts_prompt else ())

    def list_edits(
        self, edits: Edits, row: int, tokens: list[int], drafts: list[int], masks: list[Mask]
    ) -> None:
        """Edit `row`, for the token after `tokens`, and one more row for each draft.

        A sequence with a grammar has a mask for each of these rows. Others have none.
        """
        for nth in range(1 + len(drafts)):
            num_generated = len(tokens) + nth - self._num_prompt_tokens
            allowed = self._find_allowed(masks[nth] if masks else None, num_generated)
            self._list_row(edits, row + nth, allowed)
        if _has_penalty(self._sampling):
            for token in tokens[self._num_read :]:
                self._counts.add(token)
            self._num_read = len(tokens)
            self._list_penalties(edits, row, self._counts)
            counts = self._counts.fork() if drafts else self._counts
            for nth, draft in enumerate(drafts, 1):
                counts.add(draft)
                self._list_penalties(edits, row + nth, counts)

    def _list_penalties(self, edits: Edits, row: int, counts: _Counts) -> None:
        if not counts.ids:
            return
        sampling, times = self._sampling, np.array(counts.counts, np.float32)
        costs = (sampling.presence_penalty + sampling.frequency_penalty * times) * (times > 0)
        places = row * self._vocab_size + np.array(counts.ids, np.int64)
        edits.penalties.append((places, np.full_like(times, sampling.repetition_penalty), costs))

    def _list_row(self, edits: Edits, row: int, allowed: _Bits | None) -> None:
        sampling, start = self._sampling, row * self._vocab_size
        if allowed is not None:
            edits.masks.append((np.array([row]), allowed[None]))
        if len(self._biases):
            edits.biases.append((start + self._bias_ids, self._biases))
        if sampling.min_p:
            depth = sampling.temperature * math.log(sampling.min_p)
            edits.floors.append((np.array([row]), np.array([[depth]], np.float32)))

    def _find_allowed(self, mask: Mask | None, num_generated: int) -> _Bits | None:
        allowed = self._allowed
        if mask is not None:  # It is shorter than the logits if the model pads its vocabulary.
            size = -(-self._vocab_size // 8)
            allowed = np.frombuffer(mask[:size].ljust(size, b"\0"), np.uint8)
        if self._not_stops is not None and num_generated < self._sampling.min_tokens:
            longer = self._not_stops if allowed is None else allowed & self._not_stops
            if longer.any():  # A grammar that is complete wins over min_tokens.
                return longer
        return allowed

    def _to_bits(self, ids: Iterable[int], bit: bool = True) -> _Bits:
        """These tokens get `bit`, and all others the opposite."""
        bits = np.full(self._vocab_size, not bit)
        bits[list(ids)] = bit
        return np.packbits(bits, bitorder="little")


def _has_penalty(sampling: Sampling) -> bool:
    return bool(
        sampling.presence_penalty or sampling.frequency_penalty or sampling.repetition_penalty != 1
    )
