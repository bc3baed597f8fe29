"""A model with a paged KV cache, on one rank or on several."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from typing import Generic, TypeVar

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray
from torch import Tensor

from baton.core.protocol.limits import Limits
from baton.core.protocol.step import Adapter
from baton.errors import SetupError
from baton.kernels.interface import Batch
from baton.model.adapters import AdapterFiles
from baton.model.decoder import Decoder
from baton.runner.pool import Pool
from baton.runner.ranks.group import Group
from baton.runner.ranks.messages import Allocate, PutAdapter, RunBatch
from baton.runner.ranks.pool import ShardedPool
from baton.runner.stage import BASE, Stage, Variant, never

_T = TypeVar("_T")


class Span(Struct, frozen=True):
    """One sequence's rows in a forward pass."""

    seat: int
    start: int
    tokens: list[int]
    logit_rows: range  # counted from its first
    variant: Variant = BASE


@dataclass(frozen=True)
class PendingStep(Generic[_T]):
    """Work that has left this rank. More may begin while it is in a pipeline's later stages."""

    finish: Callable[[], _T]  # on the step thread, after `wait`
    wait: Callable[[], None] = lambda: None  # on any one thread, in the order of the steps


class BlockTables:
    """Each seat's blocks, as the array that the kernels read. A draft model shares them."""

    def __init__(self, limits: Limits) -> None:
        self._blocks = np.zeros((limits.num_seats, limits.max_blocks_per_seat), np.int32)
        self._lengths = [0] * limits.num_seats

    @property
    def seat_buffers(self) -> dict[str, int]:
        return {"block tables": len(self._blocks), "block counts": len(self._lengths)}

    def update(self, seat: int, blocks: tuple[int, ...]) -> None:
        if (known := self._lengths[seat]) < len(blocks):
            self._blocks[seat, known : len(blocks)] = blocks[known:]
            self._lengths[seat] = len(blocks)

    def clear(self, seat: int) -> None:
        self._lengths[seat] = 0

    def gather(self, seats: list[int], width: int) -> NDArray[np.int32]:
        return np.ascontiguousarray(self._blocks[seats, :width])


class PagedModel:
    def __init__(
        self,
        decoder: Decoder,
        tables: BlockTables,
        limits: Limits,
        kv_dtype: str,
        num_blocks: int,
        group: Group | None = None,
    ) -> None:
        self.decoder = decoder
        self._tables = tables
        self._limits = limits
        self._group = group
        self._stage = Stage(decoder, limits, kv_dtype, num_blocks)
        self.own_pool = self._stage.pool  # this rank's
        self.pool: Pool = self._stage.pool
        if group:
            group.call_all(Allocate(limits, kv_dtype, num_blocks))
            self.pool = ShardedPool(self._stage.pool, group, decoder.spec, kv_dtype)

    def begin(
        self, spans: list[Span], is_abandoned: Callable[[], bool] = never
    ) -> PendingStep[Tensor]:
        """Run this rank's share of a forward pass. Its logits are valid until the next pass.

        An abandoned pass stops after its present layer, unless other ranks take part in it.
        """
        batch, variants = self._batch(spans), [span.variant for span in spans]
        if self._group is None:
            logits = self._stage.run_whole(batch, variants, is_abandoned)
            return PendingStep(lambda: logits)
        self._group.tell_all(RunBatch.of(batch, variants))
        x, forward = self._stage.run_share(batch, variants, self._group.peers)
        if self.decoder.shard.num_stages == 1:
            return PendingStep(partial(self.decoder.logits, x, forward))
        x = torch.empty_like(x)
        return PendingStep(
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
        lengths = [s.start + len(s.tokens) for s in spans]
        starts = [0, *accumulate(len(s.tokens) for s in spans)]
        rows = [at + row for s, at in zip(spans, starts, strict=False) for row in s.logit_rows]
        width = self._limits.blocks_for(max(lengths))
        return Batch(
            tokens=np.fromiter(chain.from_iterable(s.tokens for s in spans), np.int32),
            row_starts=np.array(starts, np.int32),
            lengths=np.array(lengths, np.int32),
            block_tables=self._tables.gather([s.seat for s in spans], width),
            logit_rows=np.array(rows, np.int32),
        )
