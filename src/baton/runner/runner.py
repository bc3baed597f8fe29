"""Runs the engine's steps on the model."""

from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch

from baton.core.limits import Limits
from baton.core.step import GRAMMAR_FAILED, Sampling, Slice, Step, Token
from baton.kernels.interface import Batch, StepShape
from baton.model.decoder import Decoder
from baton.runner.pool import KVPool
from baton.runner.sampler import sample
from baton.runner.steering import Steering, is_steered


class Runner:
    """Steps run one at a time, on one thread, in the order of their launch."""

    def __init__(
        self,
        decoder: Decoder[Any, Any],
        limits: Limits,
        kv_dtype: torch.dtype,
        num_blocks: int | None = None,
    ) -> None:
        """A smaller `num_blocks` than the limits' makes a runner that is fit only to warm up."""
        self.decoder = decoder
        self.limits = limits
        c, kernels = decoder.config, decoder.kernels
        num_blocks = num_blocks or limits.num_blocks
        shape = (c.num_layers, num_blocks, limits.block_size, c.num_kv_heads, c.head_dim)
        cache = kernels.new_cache(shape, kv_dtype)
        self.pool = KVPool(cache)
        largest = StepShape(
            limits.max_num_batched_tokens,
            limits.max_running,
            limits.max_blocks_per_seat,
            c.vocab_size,
        )
        self._forward = kernels.bind(decoder.forward, cache, decoder.frequencies, largest)
        self.steering = Steering(kernels, limits.num_seats)
        self._tables = np.zeros((limits.num_seats, limits.max_blocks_per_seat), np.int32)
        self._table_sources: list[tuple[int, ...]] = [()] * limits.num_seats

    @property
    def seat_buffers(self) -> dict[str, int]:
        """The length of each buffer that is indexed by seat, for the check at start-up."""
        return {"block tables": len(self._tables), "grammar states": len(self.steering.states)}

    @torch.no_grad()
    def run(self, step: Step) -> list[Token]:
        """The scored and the sampled tokens. On return, the step's KV is written."""
        logits = self._forward(self._batch(step.slices))
        rows: list[tuple[Sampling, int]] = []
        given: dict[int, int] = {}
        steered: dict[int, Slice] = {}
        for s in step.slices:
            for token in s.scored:
                given[len(rows)] = token
                rows.append((Sampling(logprobs=s.num_top), 0))
            if s.sampling is not None:
                if is_steered(s.sampling):
                    steered[len(rows)] = s
                rows.append((s.sampling, s.end))
        if not rows:
            self.decoder.kernels.download([])  # Without tokens to wait for, wait for the KV.
            return []
        keeps_raw = any(rows[row][0].logprobs is not None for row in steered)
        edited = logits.clone() if keeps_raw else logits
        failed = [row for row, s in steered.items() if not self.steering.apply(edited[row], s)]
        tokens = sample(self.decoder.kernels, edited, rows, raw=logits, given=given)
        for row in failed:
            tokens[row] = Token(GRAMMAR_FAILED)
        return tokens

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

        num_tokens = limits.max_num_batched_tokens
        rehearse(limits.max_running, num_tokens)
        row = [0] * min(limits.max_logit_rows, longest)
        self.run(Step(0, [Slice(0, blocks, 0, row, None, scored=tuple(row), num_top=20)]))
        while num_tokens:  # cuBLAS loads other kernels for other sizes.
            rehearse(1, num_tokens)
            num_tokens //= 2
        self.pool.write(blocks, 0, 1, self.pool.read(blocks, 0, 1))

    def _batch(self, slices: list[Slice]) -> Batch:
        for s in slices:
            if self._table_sources[s.seat] is not s.blocks:  # Most steps add no block.
                self._table_sources[s.seat] = s.blocks
                self._tables[s.seat, : len(s.blocks)] = s.blocks
        lengths = [s.end for s in slices]
        row_ends = list(accumulate(len(s.tokens) for s in slices))
        logit_rows = [
            row
            for s, end in zip(slices, row_ends, strict=True)
            for row in _logit_rows(s, end - len(s.tokens), end)
        ]
        width = self.limits.blocks_for(max(lengths))
        return Batch(
            tokens=np.fromiter(chain.from_iterable(s.tokens for s in slices), np.int32),
            row_starts=np.array([0, *row_ends], np.int32),
            lengths=np.array(lengths, np.int32),
            block_tables=np.ascontiguousarray(self._tables[[s.seat for s in slices], :width]),
            logit_rows=np.array(logit_rows, np.int32),
        )


def _logit_rows(s: Slice, first: int, end: int) -> range:
    """Scored rows lead a slice. Where it also samples, they run up to the row that does."""
    return range(first if s.scored else end - 1, end if s.sampling else first + len(s.scored))
