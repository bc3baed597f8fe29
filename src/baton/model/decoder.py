"""The one decoder. Families differ only in their `ModelSpec`, which says what parts it has."""

from typing import Any

import torch
from torch import Tensor

from baton.kernels.interface import Backend
from baton.model.adapters import Factors
from baton.model.parts.attention import Attention
from baton.model.parts.experts import Experts
from baton.model.parts.forward import Forward
from baton.model.parts.loader import Loader, TensorSource
from baton.model.parts.mlp import Mlp
from baton.model.parts.residual import Residual
from baton.model.shards import WHOLE, Shard
from baton.model.spec import AttentionSpec, ExpertsSpec, LayerSpec, MlpSpec, ModelSpec

_PARTS: dict[type, Any] = {AttentionSpec: Attention, MlpSpec: Mlp, ExpertsSpec: Experts}


class Layer:
    def __init__(self, spec: LayerSpec, load: Loader, *, is_last: bool) -> None:
        self._is_last = is_last
        self.mixer = _PARTS[type(spec.mixer)](spec.mixer, load)
        self.ffn = _PARTS[type(spec.ffn)](spec.ffn, load)
        self._mixer_norm, self._ffn_norm = load.norm(spec.mixer_norm), load.norm(spec.ffn_norm)
        self._mixer_post_norm, self._ffn_post_norm = (
            load.norm(norm) if norm else None for norm in (spec.mixer_post_norm, spec.ffn_post_norm)
        )

    def __call__(self, x: Residual, forward: Forward) -> None:
        x.add(self.mixer(x.normed(self._mixer_norm), forward), self._mixer_post_norm)
        if self._is_last and not len(forward.plans[0].logit_rows):
            return  # The cache is written, and nobody reads the result.
        x.add(self.ffn(x.normed(self._ffn_norm), forward), self._ffn_post_norm)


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
            self._head = self._embedding if spec.tied_embeddings else load.table("lm_head")
        self._layers = [
            Layer(spec.layers[i], load.for_layer(i), is_last=i == len(spec.layers) - 1)
            for i in shard.layers(spec)
        ]

    @property
    def waits_for_device(self) -> bool:
        """Whether a pass reads results on the host, which a CUDA graph cannot record."""
        return any(isinstance(layer.ffn, Experts) for layer in self._layers)

    def __call__(self, forward: Forward) -> Tensor:
        """Write the step's KV to the cache, and return the logits of the rows that want them."""
        return self.logits(self.run_layers(self.embed(forward), forward), forward)

    def embed(self, forward: Forward) -> Tensor:
        x = self.kernels.embed(self._embedding, forward.plans[0].tokens)
        return x if self.spec.embedding_scale == 1 else x.mul_(self.spec.embedding_scale)

    def run_layers(self, x: Tensor, forward: Forward) -> Tensor:
        """Take `x` through this rank's layers, in place."""
        residual = Residual(self.kernels, x, self.spec.residual_scale)
        for layer in self._layers:
            layer(residual, forward)
            if forward.is_abandoned():
                break
        return residual.total()

    def logits(self, x: Tensor, forward: Forward) -> Tensor:
        x = self.kernels.normalize(x.index_select(0, forward.plans[0].logit_rows), self._norm)
        logits = self.kernels.logits(x, self._head)
        return logits if self.spec.logit_divisor == 1 else logits.div_(self.spec.logit_divisor)

    def put_adapter(self, slot: int, factors: Factors) -> None:
        """Replace the adapter in a slot. Passes that do not use the slot may run meanwhile."""
        for layer in self._layers:
            for linear in (*layer.mixer.linears, *layer.ffn.linears):
                linear.put_adapter(slot, factors)
