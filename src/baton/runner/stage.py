"""What one rank holds: its layers, and their paged KV cache."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from baton.cache_spec import CacheSpec
from baton.core.protocol.limits import Limits
from baton.kernels.steps import Batch, Graph, Outputs, PassPlan, StepShape
from baton.model.adapters import AdapterFiles
from baton.model.decoder import Decoder
from baton.model.parts.forward import DraftRows, Forward, never
from baton.runner.pool import KVPool
from baton.runner.ranks.collectives import Collectives
from baton.runner.ranks.exchange import ExpertExchange
from baton.runner.rollback import Drafted, Rollback


@dataclass(frozen=True)
class Pass:
    """All that a rank needs to run its share of a forward pass.

    In place of a token that the host has not read yet, the batch has `~seat`, which is negative.
    """

    batch: Batch
    drafted: list[Drafted] = field(default_factory=list)  # only with recurrent state
    is_draft: bool = False  # It runs only the layer of a trained drafter.


class Stage:
    def __init__(self, decoder: Decoder, spec: CacheSpec, limits: Limits, num_blocks: int) -> None:
        self._decoder, self._kernels, self._limits = decoder, decoder.kernels, limits
        self.pool = KVPool(self._kernels, spec, limits, num_blocks)
        self.exchange: ExpertExchange | None = None  # once its group has formed
        # For each seat, the token that rank 0 has sampled last.
        self.sampled = torch.zeros(limits.num_seats, dtype=torch.int64, device=self._kernels.device)
        self._state_memory = self.pool.memory if spec.state_bytes else None
        self._rollback = Rollback(self._kernels, self.pool.memory)
        self._peers: Collectives | None = None
        self._load_graph: Callable[[Batch], Graph | None] = lambda batch: None
        num_received = limits.max_num_batched_tokens if decoder.shard.stage else 0
        self._received = self._new_rows(num_received, decoder.spec.stream_width)

    def start(self, peers: Collectives | None) -> None:
        """Record any CUDA graphs. That runs collectives, so all ranks must call this together."""
        self._peers, limits = peers, self._limits
        if limits.num_members > 1:
            return  # The host must know how many rows go to each member in an expert exchange.
        largest = StepShape(
            num_rows=limits.max_num_batched_tokens,
            num_sequences=limits.max_running,
            num_tables=len(limits.windows),
            table_width=limits.max_blocks_per_seat,
            state_blocks=limits.state_blocks,
            num_adapters=limits.max_loras,
        )
        caches, memory = self.pool.caches, self._state_memory
        self._load_graph = self._kernels.record(self._compute, caches, memory, largest)

    def put_adapter(self, slot: int, files: AdapterFiles) -> None:
        self._decoder.put_adapter(slot, files.factors(self._decoder.spec))

    def run(self, work: Pass, is_abandoned: Callable[[], bool] = never) -> Outputs:
        """Run this rank's layers. In a pipeline, their output goes on to the next stage."""
        batch, peers = work.batch, self._peers
        graph = None if work.drafted else self._load_graph(batch)
        caches, memory = self.pool.caches, self._state_memory
        plan = graph.plan if graph else self._kernels.plan_pass(batch, caches, memory)
        if batch.tokens.min() < 0:
            self._fill_in(plan.rows.tokens)
        if peers:
            peers.receive(self._received[: len(batch.tokens)])
        if graph:
            outputs = graph.replay()
        elif work.drafted:  # Every layer must save its draft rows, so the pass cannot stop early.
            outputs = self._compute(plan, self._rollback.prepare(batch, work.drafted))
        else:
            outputs = self._compute(plan, is_abandoned=never if peers else is_abandoned)
        if peers and outputs.hidden is not None:
            peers.pass_on(outputs.hidden)
        return outputs

    def run_drafter(self, work: Pass, hidden: Tensor | None = None) -> Tensor:
        """Only rank 0 has the hidden states. Returns the layer's outputs for the logit rows."""
        decoder = self._decoder
        forward = self._forward(self._kernels.plan_pass(work.batch, self.pool.caches))
        if hidden is None:
            x = self._new_rows(len(work.batch.tokens), decoder.drafter.num_inputs)
        else:
            x = decoder.drafter_ends.prepare(hidden, forward)
        return decoder.drafter(self._share(x), forward)

    def _compute(
        self,
        plan: PassPlan,
        draft_rows: DraftRows | None = None,
        is_abandoned: Callable[[], bool] = never,
    ) -> Outputs:
        """The part of a pass that a CUDA graph can record."""
        decoder, shard, num_rows = self._decoder, self._decoder.shard, len(plan.rows.tokens)
        forward = self._forward(plan, draft_rows, is_abandoned)
        if shard.stage:
            x = self._received[:num_rows]
        elif shard.rank:
            x = self._share(self._new_rows(num_rows, decoder.spec.stream_width))
        else:
            x = self._share(decoder.embed(forward))
        x = decoder.run_layers(x, forward)
        if shard.num_stages > 1:
            return Outputs(hidden=x)
        if shard.rank:
            return Outputs()
        has_taps = decoder.spec.drafter and not is_abandoned()
        hidden = decoder.drafter_hidden(forward) if has_taps else None
        return Outputs(decoder.logits(x, plan.rows.logit_rows), hidden)

    def _forward(
        self,
        plan: PassPlan,
        draft_rows: DraftRows | None = None,
        is_abandoned: Callable[[], bool] = never,
    ) -> Forward:
        return Forward(
            **vars(plan),
            draft_rows=draft_rows,
            sum_shards=self._peers.sum_shards if self._peers else Forward.sum_shards,
            exchange=self.exchange,
            is_abandoned=is_abandoned,
        )

    def _fill_in(self, tokens: Tensor) -> None:
        """A failed sample counts as token 0 here. Its sequence ends when the host reads it."""
        sampled = self.sampled[(~tokens).clamp(min=0)].clamp(min=0)
        self._share(tokens.copy_(tokens.where(tokens >= 0, sampled)))

    def _share(self, x: Tensor) -> Tensor:
        """Give every tensor shard of the first stage the `x` of rank 0."""
        if self._peers:
            self._peers.broadcast(x)
        return x

    def _new_rows(self, num_rows: int, width: int) -> Tensor:
        return torch.empty(num_rows, width, dtype=self._kernels.dtype, device=self._kernels.device)
