"""What one rank holds: its layers, their paged KV cache, and its part of each adapter."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.core.limits import Limits
from baton.kernels.interface import Batch, StepShape
from baton.model.adapters import AdapterFiles
from baton.model.decoder import Decoder, Uses
from baton.model.layers import PackedAdapter, pack_adapter
from baton.runner.pool import KVPool
from baton.runner.ranks.collectives import Collectives

Slots = list[int | None]
"""The adapter slot of each sequence in a batch."""


class Stage:
    def __init__(
        self, decoder: Decoder[Any, Any], limits: Limits, kv_dtype: torch.dtype, num_blocks: int
    ) -> None:
        self._decoder = decoder
        c, kernels = decoder.shard.narrow(decoder.config), decoder.kernels
        shape = (c.num_layers, num_blocks, limits.block_size, c.num_kv_heads, c.head_dim)
        self.pool = KVPool(kernels.new_cache(shape, kv_dtype))
        self._adapters: dict[int, PackedAdapter[Any]] = {}
        if decoder.shard.num_ranks == 1:
            largest = StepShape(
                limits.max_num_batched_tokens,
                limits.max_running,
                limits.max_blocks_per_seat,
                c.vocab_size,
            )
            self._bound = kernels.bind(
                decoder.forward, self.pool.cache, decoder.frequencies, largest
            )

    def put_adapter(self, slot: int, files: AdapterFiles) -> None:
        decoder = self._decoder
        self._adapters.pop(slot, None)  # First, so that the two never take memory together.
        factors = files.factors(decoder.config)
        self._adapters[slot] = pack_adapter(factors, decoder.config, decoder.kernels, decoder.shard)

    def run_whole(self, batch: Batch, slots: Slots) -> Tensor:
        """The logits, where this is the only rank."""
        if uses := self._uses(batch, slots):
            return self._decoder.forward(self._plan(batch), uses)
        return self._bound(batch)

    def run_share(self, batch: Batch, slots: Slots, peers: Collectives) -> tuple[Tensor, Any]:
        """Take the activations from the stage before, and pass them to the one after."""
        decoder, plan = self._decoder, self._plan(batch)
        if decoder.shard.rank == 0:
            x = decoder.embed(plan)
        else:
            shape = (len(batch.tokens), decoder.config.hidden_size)
            x = torch.empty(shape, dtype=decoder.kernels.dtype, device=decoder.kernels.device)
        peers.take_input(x)
        sum_shards = peers.sum_shards if decoder.shard.tensor_size > 1 else None
        decoder.run_layers(x, plan, self._uses(batch, slots), sum_shards)
        peers.pass_on(x)
        return x, plan

    def _plan(self, batch: Batch) -> Any:
        return self._decoder.kernels.plan(batch, self.pool.cache, self._decoder.frequencies)

    def _uses(self, batch: Batch, slots: Slots) -> Uses[Any]:
        used = {slot for slot in slots if slot is not None}
        if not used:
            return ()
        by_row = np.repeat([-1 if s is None else s for s in slots], np.diff(batch.row_starts))
        upload = self._decoder.kernels.upload
        return [(self._adapters[slot], upload(np.flatnonzero(by_row == slot))) for slot in used]
