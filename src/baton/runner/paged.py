"""A decoder with a paged KV cache of its own."""

from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from baton.core.limits import Limits
from baton.kernels.interface import Batch, StepShape
from baton.model.decoder import Decoder


class Span(Struct, frozen=True):
    """One sequence's rows in a pass."""

    seat: int
    blocks: tuple[int, ...]
    start: int
    tokens: list[int]
    logit_rows: range  # counted from its first


class PagedModel:
    def __init__(
        self, decoder: Decoder[Any, Any], limits: Limits, kv_dtype: torch.dtype, num_blocks: int
    ) -> None:
        self.decoder = decoder
        self._limits = limits
        c, kernels = decoder.config, decoder.kernels
        shape = (c.num_layers, num_blocks, limits.block_size, c.num_kv_heads, c.head_dim)
        self.cache = kernels.new_cache(shape, kv_dtype)
        largest = StepShape(
            limits.max_num_batched_tokens,
            limits.max_running,
            limits.max_blocks_per_seat,
            c.vocab_size,
        )
        self._forward = kernels.bind(decoder.forward, self.cache, decoder.frequencies, largest)
        self.tables = np.zeros((limits.num_seats, limits.max_blocks_per_seat), np.int32)
        self._table_sources: list[tuple[int, ...]] = [()] * limits.num_seats

    def forward(self, spans: list[Span]) -> Tensor:
        """Write the spans' KV and return their logits, which last until the kernels' next pass."""
        return self._forward(self._batch(spans))

    def _batch(self, spans: list[Span]) -> Batch:
        for s in spans:
            if self._table_sources[s.seat] is not s.blocks:  # Most steps add no block.
                self._table_sources[s.seat] = s.blocks
                self.tables[s.seat, : len(s.blocks)] = s.blocks
        lengths = [s.start + len(s.tokens) for s in spans]
        starts = [0, *accumulate(len(s.tokens) for s in spans)]
        rows = [at + row for s, at in zip(spans, starts, strict=False) for row in s.logit_rows]
        width = self._limits.blocks_for(max(lengths))
        return Batch(
            tokens=np.fromiter(chain.from_iterable(s.tokens for s in spans), np.int32),
            row_starts=np.array(starts, np.int32),
            lengths=np.array(lengths, np.int32),
            block_tables=np.ascontiguousarray(self.tables[[s.seat for s in spans], :width]),
            logit_rows=np.array(rows, np.int32),
        )
