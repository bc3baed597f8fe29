"""What one rank holds: its layers, and their paged KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from baton.cache_spec import CacheSpec
from baton.core.protocol.limits import Limits
from baton.kernels.steps import Batch, Plan, StepShape
from baton.model.adapters import AdapterFiles
from baton.model.decoder import Decoder
from baton.model.parts.forward import Forward
from baton.runner.pool import KVPool
from baton.runner.ranks.collectives import Collectives
from baton.runner.ranks.exchange import ExpertExchange
from baton.runner.rollback import Drafted, Rollback


class Variant(Struct, frozen=True, array_like=True):
    """The variant of the model that a sequence runs on."""

    adapter_slot: int | None = None
    is_long: bool = False  # The sequence is beyond the model's `short_context`.


BASE = Variant()


def never() -> bool:
    return False


@dataclass(frozen=True)
class Pass:
    """All that a rank needs to run its share of a forward pass."""

    batch: Batch
    variants: list[Variant]  # for each sequence
    drafted: list[Drafted] = field(default_factory=list)  # only with recurrent state
    is_draft: bool = False  # It runs only the layer of a trained drafter.


class Stage:
    def __init__(self, decoder: Decoder, spec: CacheSpec, limits: Limits, num_blocks: int) -> None:
        self._decoder, self._kernels = decoder, decoder.kernels
        self.pool = KVPool(self._kernels, spec, limits, num_blocks)
        self.exchange: ExpertExchange | None = None  # once its group has formed
        self._has_state = spec.state_bytes > 0
        self._rollback = Rollback(self._kernels, self.pool.memory)
        self._is_abandoned: Callable[[], bool] = never  # of the pass that is running
        self.newest: Forward | None = None  # the model's last pass, if a drafter needs its taps
        self._bound = None  # It runs steps without adapters; on a GPU it replays CUDA graphs.
        if decoder.shard.num_ranks == 1 and decoder.spec.has_fixed_launches:
            largest = StepShape(
                limits.max_num_batched_tokens,
                limits.max_running,
                limits.max_blocks_per_seat,
                decoder.spec.vocab_size,
            )
            self._bound = self._kernels.bind(self._run_plans, self.pool.caches, largest)

    def put_adapter(self, slot: int, files: AdapterFiles) -> None:
        self._decoder.put_adapter(slot, files.factors(self._decoder.spec))

    def run_whole(self, work: Pass, is_abandoned: Callable[[], bool] = never) -> Tensor:
        """Run a model that is not sharded, and return the logits."""
        # Stopping early would leave the drafts of some layers unkept.
        self._is_abandoned = never if work.drafted else is_abandoned
        if self._bound and all(variant == BASE for variant in work.variants):
            return self._bound(work.batch)
        return self._decoder(self._plan(work))

    def run_share(self, work: Pass, peers: Collectives) -> tuple[Tensor, Forward]:
        """Run this rank's layers on the previous stage's activations, and pass the result on."""
        decoder, forward = self._decoder, self._plan(work)
        if decoder.shard.tensor_size > 1:
            forward = replace(forward, sum_shards=peers.sum_shards)
        if decoder.shard.rank == 0:
            x = decoder.embed(forward)
        else:
            x = self._new_rows(work, decoder.spec.stream_width)
        peers.take_input(x)
        peers.pass_on(x := decoder.run_layers(x, forward))
        return x, forward

    def run_drafter(
        self, work: Pass, peers: Collectives | None, hidden: Tensor | None = None
    ) -> Tensor:
        """Only rank 0 has the hidden states. Returns the layer's outputs for the logit rows."""
        decoder, forward = self._decoder, self._plan(work)
        if hidden is None:
            x = self._new_rows(work, decoder.drafter.num_inputs)
        else:
            x = decoder.drafter_ends.prepare(hidden, forward)
        if peers:
            forward = replace(forward, sum_shards=peers.sum_shards)
            peers.take_input(x)
        return decoder.drafter(x, forward)

    def _new_rows(self, work: Pass, width: int) -> Tensor:
        kernels = self._kernels
        return torch.empty(
            len(work.batch.tokens), width, dtype=kernels.dtype, device=kernels.device
        )

    def _run_plans(self, plans: Sequence[Plan]) -> Tensor:
        return self._decoder(Forward(plans, is_abandoned=self._is_abandoned))

    def _plan(self, work: Pass) -> Forward:
        batch, variants, memory = work.batch, work.variants, self.pool.memory

        def rows_of(chosen: list[bool]) -> Tensor:
            return self._kernels.upload(
                np.flatnonzero(np.repeat(chosen, np.diff(batch.row_starts)))
            )

        slots = sorted({v.adapter_slot for v in variants if v.adapter_slot is not None})
        are_long = [variant.is_long for variant in variants]
        has_state = self._has_state and not work.is_draft
        has_drafts = has_state and work.drafted
        forward = Forward(
            plans=self._kernels.plan_all(batch, self.pool.caches),
            state=self._kernels.plan_state(batch, memory) if has_state else None,
            draft_rows=self._rollback.prepare(batch, work.drafted) if has_drafts else None,
            adapter_rows=[(s, rows_of([v.adapter_slot == s for v in variants])) for s in slots],
            exchange=self.exchange,
            is_abandoned=self._is_abandoned,
            long_rows=rows_of(are_long) if any(are_long) else None,
        )
        if self._decoder.spec.drafter and not work.is_draft:
            self.newest = forward
        return forward
