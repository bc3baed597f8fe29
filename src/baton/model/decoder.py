"""The one decoder. Families differ only in their `ModelSpec`, which says what parts it has."""

import torch
from torch import Tensor

from baton.kernels.interface import Backend
from baton.model.adapters import Factors
from baton.model.drafter import DrafterEnds, DrafterLayer
from baton.model.part_specs import MixerSpec
from baton.model.parts.blocks import Block
from baton.model.parts.experts import ExpertShare
from baton.model.parts.forward import Forward
from baton.model.parts.layer_inputs import LayerInputs
from baton.model.parts.loader import Loader, TensorSource
from baton.model.parts.residual import Residual
from baton.model.parts.streams import Streams
from baton.model.shards import WHOLE, Shard
from baton.model.spec import ModelSpec


class Decoder:
    """One rank's share of a model."""

    def __init__(
        self,
        spec: ModelSpec,
        kernels: Backend,
        tensors: TensorSource,
        weight_dtype: torch.dtype,
        shard: Shard = WHOLE,
    ) -> None:
        self.spec = spec
        self.kernels = kernels
        self.shard = shard
        load = Loader(spec, kernels, tensors, weight_dtype, shard)
        if shard.rank == 0:
            self._embedding = load.table("model.embed_tokens")
            self._norm = load.norm(spec.final_norm)
            self._streams = spec.streams and Streams(spec.streams, load)
            self._head = self._embedding if spec.tied_embeddings else load.table("lm_head")
        self._layer_inputs = spec.layer_inputs and LayerInputs(spec.layer_inputs, load)
        layers = [index for index in shard.layers(spec) if index < len(spec.layers)]
        own = [(i, block) for i in layers for block in spec.layers[i].blocks]
        self._blocks = [Block(block, load.for_layer(i)) for i, block in own]
        self._taps: list[int] = []  # the number of blocks before each layer that a drafter reads
        if spec.drafter:
            load_drafter = load.for_layer(len(spec.layers))
            self.drafter = DrafterLayer(spec.drafter, load_drafter)
            if shard.rank == 0:
                self.drafter_ends = DrafterEnds(spec, load_drafter, self._embedding, self._head)
                taps = spec.drafter.taps or [len(spec.layers)]
                self._taps = [sum(i < tap for i, _ in own) for tap in taps]
        self._linears = load.linears
        self.expert_shares: dict[int, ExpertShare] = load.expert_shares  # by layer
        # If no row wants logits, a pass ends with the last block that writes to the cache.
        last = max(group.layers[-1] for group in spec.cache("float32").groups)
        self._num_writing = sum(
            i < last or (i == last and isinstance(block.part, MixerSpec)) for i, block in own
        )

    def __call__(self, forward: Forward) -> Tensor:
        """Write the step's KV to the cache, and return the logits of the rows that want them."""
        return self.logits(self.run_layers(self.embed(forward), forward), forward.rows.logit_rows)

    def embed(self, forward: Forward) -> Tensor:
        x = self.kernels.embed(self._embedding, forward.rows.tokens)
        x = x.repeat(1, self.spec.streams.count) if self.spec.streams else x
        return x if self.spec.embedding_scale == 1 else x.mul_(self.spec.embedding_scale)

    def run_layers(self, x: Tensor, forward: Forward) -> Tensor:
        """Take `x` through this rank's layers. It may be overwritten."""
        if self._layer_inputs:
            x = self._layer_inputs.prepare(x, forward)
        residual = Residual(self.kernels, x, self.spec.residual_scale)
        blocks = self._blocks[: None if len(forward.rows.logit_rows) else self._num_writing]
        for index, block in enumerate(blocks):
            if index in self._taps:
                forward.taps[index] = residual.total().clone()
            block.add_to(residual, forward)
            if forward.is_abandoned():
                break
        if len(blocks) in self._taps:
            forward.taps[len(blocks)] = residual.total().clone()
        return residual.total()

    def drafter_hidden(self, forward: Forward) -> Tensor:
        """For each row of a pass that has run to its end, the hidden state that a drafter takes."""
        assert self.spec.drafter is not None
        taps = torch.cat([forward.taps[index] for index in self._taps], dim=1)
        if not self.spec.drafter.taps:
            return self.kernels.normalize(taps, self._norm).clone()
        return self.drafter_ends.merge(taps, forward)

    def logits(self, x: Tensor, logit_rows: Tensor) -> Tensor:
        x = x.index_select(0, logit_rows)
        x = self.kernels.normalize(self._streams.collapse(x) if self._streams else x, self._norm)
        logits = self.kernels.logits(x, self._head)
        if cap := self.spec.logit_cap:  # tanh(z) equals 2 * sigmoid(2z) - 1.
            logits = self.kernels.sigmoid(logits.mul_(2 / cap)).mul_(2 * cap).sub_(cap)
        return logits if self.spec.logit_divisor == 1 else logits.div_(self.spec.logit_divisor)

    def put_adapter(self, slot: int, factors: Factors) -> None:
        """Replace the adapter in a slot. Passes that do not use the slot may run meanwhile."""
        for linear in self._linears:
            linear.put_adapter(slot, factors)
