"""Runs the engine's steps on the model."""

from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch

from baton.core.limits import Limits
from baton.core.step import Slice, Step, Token
from baton.kernels.interface import Batch
from baton.model.decoder import Decoder
from baton.runner.pool import KVPool
from baton.runner.sampler import sample


class Runner:
    """Steps run one at a time, on one thread, in the order of their launch."""

    def __init__(self, decoder: Decoder[Any, Any], limits: Limits, kv_dtype: torch.dtype) -> None:
        self.decoder = decoder
        self.limits = limits
        c = decoder.config
        shape = (c.num_layers, limits.num_blocks, limits.block_size, c.num_kv_heads, c.head_dim)
        self.pool = KVPool(decoder.kernels.new_cache(shape, kv_dtype))
        self._tables = np.zeros((limits.num_seats, limits.max_blocks_per_seat), np.int32)
        self._table_sources: list[tuple[int, ...]] = [()] * limits.num_seats

    @property
    def seat_buffers(self) -> dict[str, int]:
        """The length of each buffer that is indexed by seat, for the check at start-up."""
        return {"block tables": len(self._tables)}

    @torch.no_grad()
    def run(self, step: Step) -> list[Token]:
        """One token for each slice that samples. On return, the step's KV is written."""
        decoder, kernels = self.decoder, self.decoder.kernels
        plan = kernels.plan(self._batch(step.slices), self.pool.cache, decoder.frequencies)
        logits = decoder.forward(plan)
        rows = [(s.sampling, s.end) for s in step.slices if s.sampling is not None]
        return sample(kernels, logits, rows) if rows else []

    def _batch(self, slices: list[Slice]) -> Batch:
        for s in slices:
            if self._table_sources[s.seat] is not s.blocks:  # Most steps add no block.
                self._table_sources[s.seat] = s.blocks
                self._tables[s.seat, : len(s.blocks)] = s.blocks
        lengths = [s.end for s in slices]
        row_ends = list(accumulate(len(s.tokens) for s in slices))
        logit_rows = [end - 1 for s, end in zip(slices, row_ends, strict=True) if s.sampling]
        width = self.limits.blocks_for(max(lengths))
        return Batch(
            tokens=np.fromiter(chain.from_iterable(s.tokens for s in slices), np.int32),
            row_starts=np.array([0, *row_ends], np.int32),
            lengths=np.array(lengths, np.int32),
            block_tables=np.ascontiguousarray(self._tables[[s.seat for s in slices], :width]),
            logit_rows=np.array(logit_rows, np.int32),
        )
