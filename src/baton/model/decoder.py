"""The one decoder: Llama, Mistral, Qwen2 and Qwen3 differ only in their `ModelConfig`."""

import math
from dataclasses import dataclass
from typing import Generic, Protocol

import torch
from torch import Tensor

from baton.kernels.interface import Attention, Kernels, Matrix, Norm, Plan
from baton.model.config import ModelConfig


class TensorSource(Protocol):
    def __call__(self, name: str, *shape: int) -> Tensor: ...


@dataclass(frozen=True)
class Layer(Generic[Matrix]):
    attention_norm: Norm
    qkv: Matrix
    attention: Attention
    output: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


class Decoder(Generic[Matrix, Plan]):
    def __init__(
        self,
        config: ModelConfig,
        kernels: Kernels[Matrix, Plan],
        take: TensorSource,
        weight_dtype: torch.dtype,
    ) -> None:
        self.config = config
        self.kernels = kernels
        self.frequencies = _rotary_frequencies(config).to(kernels.device)
        load = _Loader(config, kernels, take, weight_dtype)
        table = (config.vocab_size, config.hidden_size)
        self._embedding = load.linear("model.embed_tokens", *table)
        self._layers = [load.layer(index) for index in range(config.num_layers)]
        self._norm = load.norm("model.norm", config.hidden_size)
        self._head = self._embedding if config.tied_embeddings else load.linear("lm_head", *table)

    def forward(self, plan: Plan) -> Tensor:
        """Write the step's KV to the cache, and return the logits of the rows that want them."""
        kernels = self.kernels
        x = kernels.embed(self._embedding, plan)
        for index, layer in enumerate(self._layers):
            qkv = kernels.norm_linear(x, layer.attention_norm, layer.qkv)
            kernels.add_linear(x, kernels.attend(qkv, layer.attention, index, plan), layer.output)
            kernels.add_linear(x, kernels.norm_gated(x, layer.mlp_norm, layer.gate_up), layer.down)
        return kernels.logits(x, self._norm, self._head, plan)


@dataclass(frozen=True)
class _Loader(Generic[Matrix, Plan]):
    """Maps the checkpoint's tensor names to packed layers."""

    config: ModelConfig
    kernels: Kernels[Matrix, Plan]
    take: TensorSource
    dtype: torch.dtype

    def layer(self, index: int) -> Layer[Matrix]:
        c = self.config
        layer = f"model.layers.{index}"
        attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        q_size, kv_size = c.num_heads * c.head_dim, c.num_kv_heads * c.head_dim
        qkv = {f"{attn}.q_proj": q_size, f"{attn}.k_proj": kv_size, f"{attn}.v_proj": kv_size}
        gate_up = dict.fromkeys([f"{mlp}.gate_proj", f"{mlp}.up_proj"], c.intermediate_size)
        gate, up = self._weights(gate_up, c.hidden_size)
        return Layer(
            attention_norm=self.norm(f"{layer}.input_layernorm", c.hidden_size),
            qkv=self.kernels.pack(
                torch.cat(self._weights(qkv, c.hidden_size)), self._bias(qkv, c.qkv_bias)
            ),
            attention=Attention(
                num_heads=c.num_heads,
                num_kv_heads=c.num_kv_heads,
                head_dim=c.head_dim,
                window=c.windows[index],
                q_norm=self.norm(f"{attn}.q_norm", c.head_dim) if c.qk_norm else None,
                k_norm=self.norm(f"{attn}.k_norm", c.head_dim) if c.qk_norm else None,
            ),
            output=self.linear(f"{attn}.o_proj", c.hidden_size, q_size, c.output_bias),
            mlp_norm=self.norm(f"{layer}.post_attention_layernorm", c.hidden_size),
            gate_up=self.kernels.pack_gated(gate, up, self._bias(gate_up, c.mlp_bias)),
            down=self.linear(f"{mlp}.down_proj", c.hidden_size, c.intermediate_size, c.mlp_bias),
        )

    def linear(self, name: str, outputs: int, inputs: int, has_bias: bool = False) -> Matrix:
        (weight,) = self._weights({name: outputs}, inputs)
        return self.kernels.pack(weight, self._bias({name: outputs}, has_bias))

    def norm(self, name: str, width: int) -> Norm:
        weight = self.take(f"{name}.weight", width)
        weight = weight.to(self.kernels.device, self.kernels.dtype, copy=True)
        return Norm(weight, self.config.norm_eps)

    def _weights(self, outputs: dict[str, int], inputs: int) -> list[Tensor]:
        return [
            self.take(f"{name}.weight", n, inputs).to(self.dtype) for name, n in outputs.items()
        ]

    def _bias(self, outputs: dict[str, int], present: bool) -> Tensor | None:
        if not present:
            return None
        return torch.cat([self.take(f"{name}.bias", n) for name, n in outputs.items()])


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
