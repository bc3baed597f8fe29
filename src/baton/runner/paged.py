"""A model with a paged KV cache, on one rank or on several."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from baton.core.protocol.limits import Limits
from baton.core.protocol.step import Adapter
from baton.errors import SetupError
from baton.kernels.interface import Batch
from baton.model.adapters import AdapterFiles
from baton.model.decoder import Decoder
from baton.runner.pool import Pool
from baton.runner.ranks.group import Group
from baton.runner.ranks.messages import Allocate, PutAdapter, Run
from baton.runner.ranks.pool import ShardedPool
from baton.runner.stage import BASE, Stage, Variant


class Span(Struct, frozen=True):
    """One sequence's rows in a pass."""

    seat: int
    blocks: tuple[int, ...]
    start: int
    tokens: list[int]
    logit_rows: range  # counted from its first
    variant: Variant = BASE


@dataclass(frozen=True)
class Pass:
    logits: Callable[[], Tensor]  # They last until the kernels' next pass.
    wait: Callable[[], None] = lambda: None  # for the later stages, before `logits`; on any thread


class PagedModel:
    def __init__(
        self,
        decoder: Decoder,
        limits: Limits,
        kv_dtype: str,
        num_blocks: int,
        group: Group | None = None,
    ) -> None:
        self.decoder = decoder
        self.tables = np.zeros((limits.num_seats, limits.max_blocks_per_seat), np.int32)
        self._table_sources: list[tuple[int, ...]] = [()] * limits.num_seats
        self._limits = limits
        self._group = group
        self._stage = Stage(decoder, limits, kv_dtype, num_blocks)
        self.planes = self._stage.pool.planes  # this rank's
        self.pool: Pool = self._stage.pool
        if group:
            group.call_all(Allocate(limits, kv_dtype, num_blocks))
            self.pool = ShardedPool(self._stage.pool, group, decoder.spec, kv_dtype)

    def begin(self, spans: list[Span]) -> Pass:
        """Run this rank's share. The spans' KV is written once the pass has been waited for."""
        batch, variants = self._batch(spans), [span.variant for span in spans]
        if self._group is None:
            logits = self._stage.run_whole(batch, variants)
            return Pass(lambda: logits)
        self._group.tell_all(Run.of(batch, variants))
        x, forward = self._stage.run_share(batch, variants, self._group.peers)
        if self.decoder.shard.num_stages == 1:
            return Pass(partial(self.decoder.logits, x, forward))
        x = torch.empty_like(x)
        return Pass(
            partial(self.decoder.logits, x, forward), partial(self._group.peers.take_back, x)
        )

    def load_adapter(self, slot: int, adapter: Adapter) -> None:
        """Read an adapter into a slot that no step uses. This runs beside the steps."""
        files = AdapterFiles.read(adapter.path)
        if files.digest != adapter.digest:
            raise SetupError(f"{adapter.path} has changed since it was loaded. Load it again.")
        self._stage.put_adapter(slot, files)
        if self._group:
            self._group.call_all(PutAdapter(slot, files))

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
