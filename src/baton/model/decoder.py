"""The one decoder: Llama, Mistral, Qwen2 and Qwen3 differ only in their `ModelConfig`."""

import math
from collections.abc import Callable, Sequence
from typing import Generic

import torch
from torch import Tensor

from baton.kernels.interface import Kernels, Matrix, Norm, Plan
from baton.model.config import ModelConfig
from baton.model.layers import Loader, PackedAdapter, TensorSource
from baton.model.shards import WHOLE, Shard

Uses = Sequence[tuple[PackedAdapter[Matrix], Tensor]]
"""The adapters in a step, each with the rows that it is for."""

SumShards = Callable[[Tensor], Tensor]
"""Adds up one term from each tensor shard."""


class Decoder(Generic[Matrix, Plan]):
    def __init__(
        self,
        config: ModelConfig,
        kernels: Kernels[Matrix, Plan],
        take: TensorSource,
        weight_dtype: torch.dtype,
        shard: Shard = WHOLE,
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.shard = shard
        self.frequencies = _rotary_frequencies(config).to(kernels.device)
        load = Loader(config, kernels, take, weight_dtype, shard)
        if shard.rank == 0:
            self._embedding = load.table("model.embed_tokens")
            self._norm = load.norm("model.norm", config.hidden_size)
            self._head = self._embedding if config.tied_embeddings else load.table("lm_head")
        self._layers = [load.layer(index) for index in shard.layers(config)]

    def forward(self, plan: Plan, uses: Uses[Matrix] = ()) -> Tensor:
        """Write the step's KV to the cache, and return the logits of the rows that want them."""
        x = self.embed(plan)
        self.run_layers(x, plan, uses)
        return self.logits(x, plan)

    def embed(self, plan: Plan) -> Tensor:
        return self.kernels.embed(self._embedding, plan)

    def run_layers(
        self, x: Tensor, plan: Plan, uses: Uses[Matrix], sum_shards: SumShards | None = None
    ) -> None:
        """Take `x` through this rank's layers, in place."""
        kernels, adapt = self.kernels, self._adapt
        for index, layer in enumerate(self._layers):
            extra = adapt(x, layer.attention_norm, uses, (index, "qkv")) if uses else None
            qkv = kernels.norm_linear(x, layer.attention_norm, layer.qkv)
            if extra is not None:
                qkv += extra
            mixed = kernels.attend(qkv, layer.attention, index, plan)
            extra = adapt(mixed, None, uses, (index, "output")) if uses else None
            self._add(x, mixed, layer.output, extra, sum_shards)
            extra = adapt(x, layer.mlp_norm, uses, (index, "gate_up")) if uses else None
            gated = kernels.norm_gated(x, layer.mlp_norm, layer.gate_up, extra)
            extra = adapt(gated, None, uses, (index, "down")) if uses else None
            self._add(x, gated, layer.down, extra, sum_shards)

    def logits(self, x: Tensor, plan: Plan) -> Tensor:
        return self.kernels.logits(x, self._norm, self._head, plan)

    def _add(
        self,
        residual: Tensor,
        x: Tensor,
        matrix: Matrix,
        extra: Tensor | None,
        sum_shards: SumShards | None,
    ) -> None:
        """A tensor shard has some of the matrix's inputs, and so one term of the product."""
        total = residual if sum_shards is None else torch.zeros_like(residual)
        self.kernels.add_linear(total, x, matrix)
        if extra is not None:
            total += extra
        if sum_shards is not None:
            residual += sum_shards(total)

    def _adapt(
        self, x: Tensor, norm: Norm | None, uses: Uses[Matrix], site: tuple[int, str]
    ) -> Tensor | None:
        """What adapters add to a product. The kernels do it, so that company changes no bit."""
        kernels, extra = self.kernels, None
        for adapter, rows in uses:
            if (update := adapter.get(site)) is None:
                continue
            if norm is None:
                inner = x.new_zeros(len(rows), update.rank)
                kernels.add_linear(inner, x[rows], update.a)
            else:
                inner = kernels.norm_linear(x[rows], norm, update.a)
            outer = x.new_zeros(len(rows), update.num_outputs)
            kernels.add_linear(outer, inner, update.b)
            if extra is None:
                extra = x.new_zeros(len(x), update.num_outputs)
            extra[rows] = outer
        return extra


def _rotary_frequencies(config: ModelConfig) -> Tensor:
    exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float32) / config.head_dim
    frequencies: Tensor = 1.0 / config.rope_theta**exponents
    scaling = config.rope_scaling
    if scaling is None:
        return frequencies
    # Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between.
    turns = scaling.original_max_positions / (2 * math.pi / frequencies)
    band = scaling.high_freq_factor - scaling.low_freq_factor
    kept = ((turns - scaling.low_freq_factor) / band).clamp(0, 1)
    blended: Tensor = (1 - kept) * frequencies / scaling.factor + kept * frequencies
    return blended
